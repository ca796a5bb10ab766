"""Start a process for each rank on this machine, pass their records on, and stop them all when one fails."""

import ctypes
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from draftline.distributed.rank import PEER_LOST
from draftline.distributed.stopping import StopRequest
from draftline.errors import InputError, RunError, Stopped
from draftline.run.job import Job
from draftline.system.hardware import count_cores
from draftline.system.progress import Progress, log
from draftline.train.loop import Listener

_SECONDS_OF_GRACE = 5  # for the other ranks to write their stacks and exit by themselves
_PR_SET_PDEATHSIG = 1


class _Child:
    def __init__(self, job: Job, rank: int, meeting_place: str, lock: int, listen: Listener) -> None:
        self.name, self.log_path = job.layout.name(rank), job.folder.log_of(rank)
        self.listen = listen
        self.failure: str | None = None
        self.stopped_by = 0
        self._unread = b""
        size = str(job.layout.size)
        environment = {"OMP_NUM_THREADS": str(max(1, count_cores() // job.layout.size)), **os.environ}
        environment.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        self.pipe, writer = os.pipe()
        with self.log_path.open("a") as output:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-Puc",
                    "from draftline.distributed.rank import main; main()",
                    meeting_place,
                    str(writer),
                ],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(writer, lock),
                process_group=0,  # Ctrl-C reaches the launcher alone, which passes it on
                # The kernel kills the rank when the launcher dies. Elsewhere than on Linux, the rank's watchdog does.
                preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
            )
        os.close(writer)

    def receive(self) -> bool:
        """Handle what the rank has sent. False once it has closed the pipe."""
        piece = os.read(self.pipe, 1 << 16)
        *lines, self._unread = (self._unread + piece).split(b"\n")
        for message in map(json.loads, lines):
            if "progress" in message:
                log.info(Progress(**message["progress"]))
            elif "row" in message:
                self.listen(message["row"], message["is_saved"])
            elif "text" in message:
                log.log(message["level"], message["text"])
            self.failure = message.get("failure", self.failure)
            self.stopped_by = message.get("stopped", self.stopped_by)
        return bool(piece)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with the compile workers that it has started
        self.process.wait()
        os.close(self.pipe)


def launch(job: Job, lock: int, listen: Listener) -> None:
    """Run the job to its end, resuming it after a failure as often as allowed. `lock` is the run folder's."""
    allowed = job.config.max_restarts
    for attempt in range(allowed + 1):
        try:
            return _attempt(job, lock, listen)
        except RunError as error:
            if attempt == allowed:
                raise
            log.warning(f"{error}\nRestart {attempt + 1} of {allowed}.")


def _attempt(job: Job, lock: int, listen: Listener) -> None:
    children: list[_Child] = []
    stop = StopRequest()
    # The ranks find each other through a file, so nothing listens for strangers.
    with tempfile.TemporaryDirectory(prefix="draftline-") as meeting_place, stop.listening():
        Path(meeting_place, "job.json").write_text(job.to_json())
        try:
            for rank in range(job.layout.size):
                children.append(_Child(job, rank, meeting_place, lock, listen))
            failed = _supervise(children, stop)
            cause = _root_cause(failed, children) if failed else None
        finally:
            for child in children:
                child.kill()
    stopped_by = max(child.stopped_by for child in children)
    # A rank that is still loading dies of the signal, before there is anything to save.
    was_loading = any(child.process.returncode == -signal.SIGTERM for child in failed)
    if cause and not (stop.signal_number and was_loading):
        raise cause
    if cause or stopped_by:
        raise Stopped(stop.signal_number or stopped_by)


def _supervise(children: list[_Child], stop: StopRequest) -> list[_Child]:
    """Until all ranks have exited, or a little after the first failure. Returns those that failed, earliest first."""
    failed: list[_Child] = []
    deadline, was_passed_on = float("inf"), False
    with selectors.DefaultSelector() as selector:
        for child in children:
            selector.register(child.pipe, selectors.EVENT_READ, child)
        while time.monotonic() < deadline:
            statuses = [child.process.poll() for child in children]
            ready = selector.select(0.05)
            for key, _ in ready:
                if not key.data.receive():
                    selector.unregister(key.fd)
            failed += [
                child for child, status in zip(children, statuses, strict=True) if status and child not in failed
            ]
            if None not in statuses and not ready:
                break
            if failed:
                deadline = min(deadline, time.monotonic() + _SECONDS_OF_GRACE)
            if stop.signal_number and not was_passed_on:
                log.info("Stopping at the end of this step. Press Ctrl-C again to stop without saving.")
                was_passed_on = True
                for child in children:
                    child.process.send_signal(signal.SIGTERM)
    return failed


def _root_cause(failed: list[_Child], children: list[_Child]) -> Exception:
    """The first rank with a failure of its own or, if the others only lost contact, one that has not even exited."""
    child = next((child for child in failed if child.process.returncode != PEER_LOST), None)
    frozen = [child for child in children if child.process.poll() is None]
    if child is None and frozen:
        for signal_number in (signal.SIGUSR1, signal.SIGCONT):
            frozen[0].process.send_signal(signal_number)
        time.sleep(0.5)
        return RunError(
            f"{frozen[0].name} stalled, and the other ranks timed out waiting for it. "
            f"The stack dumps of all ranks are in {frozen[0].log_path.parent}."
        )
    child = child or next((child for child in failed if "timed out" in (child.failure or "")), failed[0])
    status = child.process.returncode
    if status == 2 and child.failure:
        return InputError(f"{child.name}: {child.failure}")
    if status < 0:
        hint = " (if nobody did that, the machine ran out of memory)" if status == -signal.SIGKILL else ""
        what = f"was killed by {signal.Signals(-status).name}{hint}"
    else:
        what = f"failed: {child.failure}" if child.failure else f"exited with status {status}"
    return RunError(f"{child.name} {what}\nIts log is {child.log_path}.")
