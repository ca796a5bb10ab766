"""Start a process for each rank on this machine, pass their messages on, and stop them all when one fails."""

import json
import math
import os
import selectors
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.distributed.child import PAYLOAD_FILE
from draftline.distributed.layout import Layout
from draftline.distributed.rank import PEER_LOST
from draftline.distributed.stopping import STOP_SIGNALS, StopRequest
from draftline.errors import InputError, RunError, Stopped
from draftline.system.hardware import count_cores
from draftline.system.processes import kill_group, python_path, start_child
from draftline.system.progress import Progress, log

_SECONDS_OF_GRACE = 5  # for the other ranks to write their stacks and exit by themselves
_SECONDS_BETWEEN_POLLS = 0.05
_INPUT_ERROR = 2  # an exit status


@dataclass(frozen=True)
class LaunchSpec:
    """What the launcher runs."""

    layout: Layout
    entry_module: str  # run with `python -m` in each rank; it builds a `LaunchedProcess`
    payload: str  # every rank gets it
    log_paths: Sequence[Path]  # by rank
    on_event: Callable[[Any], None]  # takes what a rank passes to `send_event`
    inherited_fds: Sequence[int] = ()  # stay open in every rank, for example to hold a lock
    max_restarts: int = 0


class _Child:
    """The launcher's handle on one rank's process, and what that rank has reported."""

    def __init__(self, spec: LaunchSpec, rank: int, folder: str) -> None:
        self.name = spec.layout.name(rank)
        self.log_path = spec.log_paths[rank]
        self.failure = ""
        self.absent_ranks: list[int] = []  # those that it waited for in vain
        self.stopped_by = 0  # a signal's number
        self._on_event = spec.on_event
        self._partial_line = b""

        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        self.pipe, childs_end = os.pipe()
        command = [sys.executable, "-Pum", spec.entry_module, folder, str(childs_end)]
        environment = _environment(rank, spec.layout.size)
        self.process = start_child(command, environment, self.log_path, pass_fds=(childs_end, *spec.inherited_fds))
        os.close(childs_end)

    def receive(self) -> bool:
        """Handle what the rank has sent. Returns False once it has closed the pipe."""
        chunk = os.read(self.pipe, 1 << 16)
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in lines:
            self._handle(json.loads(line))
        return bool(chunk)

    def _handle(self, message: dict[str, Any]) -> None:
        match message["kind"]:
            case "progress":
                log.info(Progress(**message["progress"]))
            case "log":
                log.log(message["level"], message["text"])
            case "event":
                self._on_event(message["event"])
            case "failure":
                self.failure = message["text"]
                self.absent_ranks = message["absent_ranks"]
            case "stopped":
                self.stopped_by = message["signal_number"]

    def kill(self) -> None:
        """Kill the rank, with the compile workers that it has started."""
        kill_group(self.process)
        os.close(self.pipe)


def _environment(rank: int, world_size: int) -> dict[str, str]:
    """Return a rank's environment: ours, with the variables that torchrun would set."""
    environment = dict(os.environ)
    environment.setdefault("OMP_NUM_THREADS", str(max(1, count_cores() // world_size)))
    environment["RANK"] = str(rank)
    environment["LOCAL_RANK"] = str(rank)
    environment["WORLD_SIZE"] = str(world_size)
    environment["LOCAL_WORLD_SIZE"] = str(world_size)
    environment["PYTHONPATH"] = python_path()
    return environment


def launch(spec: LaunchSpec) -> None:
    """Run the ranks to their end. After a failure, start them again as often as allowed, unless told to stop."""
    stop = StopRequest()
    for attempt in range(spec.max_restarts + 1):
        try:
            _run_attempt(spec, stop)
            return
        except RunError as error:
            if attempt == spec.max_restarts or stop.signal_number:
                raise
            log.warning(f"{error}\nRestart {attempt + 1} of {spec.max_restarts}.")


def _run_attempt(spec: LaunchSpec, stop: StopRequest) -> None:
    """Start the ranks once, and raise what ended them early, if anything did."""
    children: list[_Child] = []

    def pass_signal_on() -> None:
        for child in children:
            child.process.send_signal(signal.SIGTERM)

    # The ranks find each other through a file, so nothing listens for strangers. Signals are passed on straight from
    # the handler, because this thread may be busy with a rank's event.
    with tempfile.TemporaryDirectory(prefix="draftline-") as folder, stop.listening(pass_signal_on):
        Path(folder, PAYLOAD_FILE).write_text(spec.payload, encoding="utf-8")
        cause = None
        try:
            for rank in range(spec.layout.size):
                children.append(_Child(spec, rank, folder))
            if stop.signal_number:  # it came before all had started
                pass_signal_on()
            failed = _supervise(children, stop)
            if failed:
                cause = _root_cause(failed, children)
        finally:
            for child in children:
                child.kill()

    # A rank that is still loading dies of the signal, before there is anything to save.
    was_loading = any(-child.process.returncode in STOP_SIGNALS for child in failed)
    if stop.signal_number and was_loading:
        raise Stopped(stop.signal_number)
    if cause:
        raise cause
    stopped_by = max(child.stopped_by for child in children)
    if stopped_by:
        raise Stopped(stop.signal_number or stopped_by)


def _supervise(children: list[_Child], stop: StopRequest) -> list[_Child]:
    """Relay messages until all ranks have exited, or until a little after the first failure.

    Returns the ranks that failed, earliest first.
    """
    failed: list[_Child] = []
    deadline = math.inf
    has_announced_stop = False
    with selectors.DefaultSelector() as selector:
        for child in children:
            selector.register(child.pipe, selectors.EVENT_READ, child)
        while time.monotonic() < deadline:
            # Polled before reading, so that nothing that a rank sent before it exited is missed.
            exited = [child for child in children if child.process.poll() is not None]
            readable = selector.select(_SECONDS_BETWEEN_POLLS)
            for key, _ in readable:
                if not key.data.receive():
                    selector.unregister(key.fd)
            for child in exited:
                if child.process.returncode != 0 and child not in failed:
                    failed.append(child)
                    deadline = min(deadline, time.monotonic() + _SECONDS_OF_GRACE)
            if len(exited) == len(children) and not readable:
                break
            if stop.signal_number and not has_announced_stop:
                log.info("Stopping at the end of this step. Press Ctrl-C again to stop without saving.")
                has_announced_stop = True
    return failed


def _root_cause(failed: list[_Child], children: list[_Child]) -> Exception:
    """Return the error that names the rank at fault, rather than one that only lost contact with it."""
    for child in failed:
        if child.process.returncode != PEER_LOST:
            return _exit_error(child)
    for child in failed:
        if child.absent_ranks:
            return _stall_error([children[rank] for rank in child.absent_ranks])
    # No roll was called, as before the ranks have met. The one at fault has not even exited.
    still_running = [child for child in children if child.process.poll() is None]
    if still_running:
        return _stall_error(still_running)
    for child in failed:
        if "timed out" in child.failure:
            return _exit_error(child)
    return _exit_error(failed[0])


def _stall_error(stalled: list[_Child]) -> RunError:
    """Have the stalled ranks write their stacks to their logs, and return the error that names them."""
    for child in stalled:
        child.process.send_signal(signal.SIGUSR1)
        child.process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    names = ", ".join(child.name for child in stalled)
    return RunError(
        f"{names} stalled, and the other ranks timed out waiting. "
        f"The stack dumps of all ranks are in {stalled[0].log_path.parent}."
    )


def _exit_error(child: _Child) -> Exception:
    """Return the error that says how a rank ended."""
    status = child.process.returncode
    if status == _INPUT_ERROR and child.failure:
        return InputError(f"{child.name}: {child.failure}")
    if status == -signal.SIGKILL:
        outcome = "was killed by SIGKILL (if nobody did that, the machine ran out of memory)"
    elif status < 0:
        outcome = f"was killed by {signal.Signals(-status).name}"
    elif child.failure:
        outcome = f"failed: {child.failure}"
    else:
        outcome = f"exited with status {status}"
    return RunError(f"{child.name} {outcome}\nIts log is {child.log_path}.")
