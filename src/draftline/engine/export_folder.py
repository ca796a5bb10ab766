"""The folder in memory through which vLLM hands over hidden states. It is removed however this process ends."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline.errors import InputError

MEMORY_FILE_SYSTEM = Path("/dev/shm")

_USABLE_SHARE = 0.8  # NCCL and vLLM's own queues live there too
_GIB = 2**30
# It waits for a pipe from this process to close. The pause is for the engine, which is killed at the same moment.
_JANITOR = "trap '' HUP INT TERM; read _; sleep 1; rm -rf -- \"$0\""


def room_for_files(min_bytes: int) -> int:
    """Return how many bytes of files may be in flight on this node. Refuses if that is less than `min_bytes`."""
    if not MEMORY_FILE_SYSTEM.is_dir():
        raise InputError(f"Features from vLLM pass through {MEMORY_FILE_SYSTEM}, which this machine lacks.")
    free = shutil.disk_usage(MEMORY_FILE_SYSTEM).free
    if _USABLE_SHARE * free < min_bytes:
        raise InputError(
            f"Features from vLLM pass through {MEMORY_FILE_SYSTEM}, which has {free / _GIB:.2f} GiB free and needs "
            f"{min_bytes / _USABLE_SHARE / _GIB:.2f} for one batch of each rank. Enlarge it (in Docker, with "
            "--shm-size or --ipc=host), or lower --token-budget."
        )
    return int(_USABLE_SHARE * free)


@contextmanager
def export_folder() -> Iterator[Path]:
    """A new folder that only this user can read. Stop the engines that write to it before the block ends."""
    folder = tempfile.mkdtemp(prefix="draftline-", dir=MEMORY_FILE_SYSTEM)
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,  # so that it outlives a kill of ours
    )
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # our own threads may still be removing files
        janitor.kill()
        janitor.communicate()
