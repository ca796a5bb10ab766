"""Find vLLM, and run its server as a child on loopback. It is never imported, so its pins cannot collide with ours."""

import os
import secrets
import shlex
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from draftline.engine import vllm_log
from draftline.errors import InputError, RunError
from draftline.system.process_group import ProcessGroup
from draftline.system.progress import advance, log

INSTALL_ADVICE = "Install it with `pip install '.[vllm]'`, or name its executable with --vllm PATH."

_TASK = "Starting vLLM"
_SECONDS_TO_EXIT = 5  # after SIGTERM; nothing of ours is lost by killing it
_SECONDS_TO_EXPLAIN = 8  # a server whose engine has died logs the cause, and exits within about 5 s
_START_UP_FACTOR = 3  # compiling is silent, and may take this many timeouts
_LOG_TAIL_BYTES = 1 << 20
_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
# With these, the engine would try to join the process group of the torchrun that started us.
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class EngineFailed(RunError):
    """Our own engine did not start, or has died. The message quotes the cause and names the log."""


def find_vllm(given: str | None) -> Path | None:
    """Return the executable that --vllm names, or else the one beside our Python or on PATH, if there is one."""
    if given is None:
        found = shutil.which("vllm", path=str(Path(sys.executable).parent)) or shutil.which("vllm")
        return Path(found).absolute() if found else None
    path = os.path.expanduser(given)
    found = shutil.which(path) or shutil.which(os.path.join(path, "bin", "vllm"))
    if found is None:
        raise InputError(
            f"--vllm {given} is not an executable. Give the `vllm` of an environment, or that environment."
        )
    return Path(found).absolute()


@dataclass(eq=False)
class VllmEndpoint:
    """A running server, as any process of this machine can know it."""

    url: str
    key: str = field(repr=False)
    log_path: Path
    log_start: int  # where this launch's output begins in the log

    @property
    def exit_status(self) -> int | None:
        """None while it runs, and always in a process that did not start it."""
        return None

    @property
    def has_exited(self) -> bool:
        return self.exit_status is not None

    def detached(self) -> "VllmEndpoint":
        """What can be sent to another process of this machine, for it to use the server too."""
        return VllmEndpoint(self.url, self.key, self.log_path, self.log_start)

    def is_healthy(self) -> bool:
        """Whether it answers, and its engine is alive. Nothing answers before the weights are loaded and compiled."""
        try:
            return httpx.get(f"{self.url}/health", timeout=5, trust_env=False, verify=False).is_success
        except httpx.HTTPError:
            return False

    def read_log(self) -> str:
        """Return the end of what this process has written."""
        with self.log_path.open("rb") as file:
            file.seek(max(self.log_start, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")

    def failure(self, what: str) -> EngineFailed:
        """Make the error for "vLLM `what`", with the cause that its log or its exit status shows."""
        text = self.read_log()
        status = self.exit_status
        cause = vllm_log.root_cause(text)
        if status is not None and status < 0:
            cause = f"it was killed by {signal.Signals(-status).name}"
        elif cause is None:
            cause = f"its last line is {vllm_log.last_line(text)!r}"
        return EngineFailed(f"vLLM {what}: {cause.rstrip('.')}. Its log is {self.log_path}.")

    def death(self, what: str) -> EngineFailed:
        """`failure` for a server that has stopped answering, once it has had time to say why."""
        deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
        while not self.has_exited and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.failure(what)


class VllmServer(VllmEndpoint):
    """One `vllm serve` process with its children."""

    def __init__(
        self,
        executable: Path,
        arguments: Sequence[str],
        gpus: Sequence[str] | None,
        log_path: Path,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Start it on the GPUs of these CUDA_VISIBLE_DEVICES names, or on all. `arguments` are those after `serve`."""
        port = _free_port()
        key = secrets.token_hex(16)  # other users of this machine can reach loopback too
        command = [str(executable), "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)]
        environment = _environment(executable, gpus, key)
        environment.update(variables or {})
        try:
            log_path.parent.mkdir(parents=True, exist_ok=True)
            with log_path.open("ab", buffering=0) as output:
                output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
                super().__init__(f"http://127.0.0.1:{port}", key, log_path, log_start=output.tell())
                self._group = ProcessGroup(command, environment, output)
        except OSError as error:
            raise EngineFailed(f"Cannot start {executable}: {error}.") from error

    @property
    def exit_status(self) -> int | None:
        return self._group.process.poll()

    def terminate(self) -> None:
        """Ask it to end, without waiting."""
        self._group.terminate()

    def stop(self) -> None:
        """After `terminate`, wait until no process of it holds a GPU."""
        self._group.stop(_SECONDS_TO_EXIT)


@contextmanager
def running_vllm(
    executable: Path,
    arguments: Sequence[str],
    gpu_sets: Sequence[Sequence[str] | None],
    log_paths: Sequence[Path],
    timeout: float,
    variables: Mapping[str, str] | None = None,
) -> Iterator[list[VllmServer]]:
    """Run a copy of the server on each set of GPUs. They are ready within the block, and gone after it.

    `variables` are added to their environment.
    """
    servers: list[VllmServer] = []
    with ExitStack() as stack:
        try:
            for gpus, log_path in zip(gpu_sets, log_paths, strict=True):
                servers.append(VllmServer(executable, arguments, gpus, log_path, variables))
                stack.callback(servers[-1].stop)
            _wait_until_ready(servers, _START_UP_FACTOR * timeout)
            yield servers
        finally:
            for server in servers:
                server.terminate()


def _wait_until_ready(servers: list[VllmServer], max_silence: float) -> None:
    began = time.monotonic()
    log.info(f"Starting vLLM. Its log is {servers[0].log_path}.")
    for num_ready, server in enumerate(servers):
        last_text = ""
        last_change = time.monotonic()
        while not server.is_healthy():
            for other in servers:
                if other.has_exited:
                    raise other.failure("did not start")
            if (text := server.read_log()) != last_text:
                last_text = text
                last_change = time.monotonic()
                advance(_TASK, num_ready, len(servers), vllm_log.last_line(text[-4096:])[:80])
            if time.monotonic() - last_change > max_silence:
                raise server.failure(f"was silent for {max_silence:.0f} s while starting (--timeout allows more)")
            time.sleep(0.2)
    advance(_TASK, len(servers), len(servers), f"ready after {time.monotonic() - began:.0f} s")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _environment(executable: Path, gpus: Sequence[str] | None, key: str) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _TORCHRUN_VARIABLES and not name.startswith("TORCHELASTIC_")
    }
    environment.update(_ENVIRONMENT, VLLM_API_KEY=key)
    if sys.platform == "linux":  # a copy never spans nodes
        environment.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # vLLM runs tools of its own environment, such as ninja.
    environment["PATH"] = os.pathsep.join([str(executable.parent), os.environ.get("PATH", os.defpath)])
    if gpus is not None:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment
