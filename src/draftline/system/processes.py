"""Start child processes that cannot outlive this one, and kill them together with whatever they have started."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def python_path() -> str:
    """Return the PYTHONPATH with which a child `python -P` imports the same modules as this process."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)


def start_child(
    command: Sequence[str], environment: Mapping[str, str], log_path: Path, pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start `command` in a process group of its own, and append its output to `log_path`.

    The separate group keeps a terminal's Ctrl-C away from the child, so the parent decides how it stops.
    On Linux the kernel kills the child when the calling *thread* ends, so call this from a thread that outlives the
    child. That does not reach the child's own children; `kill_group` does.
    """
    with log_path.open("ab") as output:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
            process_group=0,
            preexec_fn=_die_with_parent_hook(),
        )


def kill_group(child: subprocess.Popen[bytes]) -> None:
    """Kill a child of `start_child` and the rest of its process group, and wait for the child."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _die_with_parent_hook() -> Callable[[], None] | None:
    """Return what a child runs between fork and exec to be killed with its parent. Only Linux offers that."""
    if sys.platform != "linux":
        return None
    _find_prctl()  # now, because loading a library after a fork can deadlock
    return partial(_die_with_parent, os.getpid())


def _die_with_parent(parent: int) -> None:
    prctl = _find_prctl()
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the request was made
        os._exit(1)


@cache
def _find_prctl() -> Callable[[int, int], int]:
    return ctypes.CDLL(None).prctl
