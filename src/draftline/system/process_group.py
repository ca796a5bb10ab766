"""A group of processes that ends with this one, however this one ends.

PR_SET_PDEATHSIG reaches only a direct child, and an engine's GPUs are held by its grandchildren. So the group's first
member is a shell that waits for a pipe from this process to close, which the kernel sees to, and then kills the group.
"""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

_SENTINEL = "trap '' HUP INT TERM; read _; kill -s KILL 0"
_SECONDS_TO_VANISH = 60  # a killed process keeps its GPU until the driver has torn its context down


class ProcessGroup:
    """One command and everything that it starts. Ctrl-C in the terminal does not reach them."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], output: IO[bytes]) -> None:
        """Start `command`, with its standard output and error going to `output`."""
        self._sentinel = subprocess.Popen(
            ["/bin/sh", "-c", _SENTINEL],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._sentinel.pid,
            )
        except BaseException:
            self._sentinel.communicate()
            raise

    def terminate(self) -> None:
        """Ask the command to end, without waiting."""
        self.process.terminate()

    def stop(self, grace_seconds: float) -> None:
        """Give the command time to end after `terminate`, kill what is left, and wait until all of it has gone."""
        if self._sentinel.returncode is not None:
            return
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_seconds)
        finally:
            # The sentinel has not been waited for, so the group's number cannot belong to anyone else yet.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._sentinel.pid, signal.SIGKILL)
        self.process.wait()
        deadline = time.monotonic() + _SECONDS_TO_VANISH
        while self._has_living_member() and time.monotonic() < deadline:
            time.sleep(0.05)
        self._sentinel.communicate()

    def _has_living_member(self) -> bool:
        """Zombies do not count, since in a container nobody may collect them. One that still has threads does."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != self._sentinel.pid:
                    continue
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    return True
        return False
