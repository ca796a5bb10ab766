"""Share stores of documents between runs, through the user's cache folder. Nothing here may fail a run."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from draftline.data import store
from draftline.system.files import new_folder

_LEAST_RECORDS = 10_000  # fewer are tokenised in seconds
_DAYS_KEPT = 14


def restore(folder: Path) -> None:
    """Make the store `folder` from the cached one of the same name, if there is one."""
    with suppress(OSError, RuntimeError):
        cached = _root() / folder.name
        if store.read_index(cached) is not None:
            with new_folder(folder) as draft:
                _link_files(cached, draft)
            os.utime(cached)


def keep(folder: Path, num_records: int) -> None:
    if num_records < _LEAST_RECORDS:
        return
    with suppress(OSError, RuntimeError):
        root = _root()
        root.mkdir(parents=True, exist_ok=True)
        for entry in root.iterdir():
            if entry.name == folder.name or time.time() - entry.stat().st_mtime > _DAYS_KEPT * 86400:
                shutil.rmtree(entry, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as draft:  # other runs may do the same
            _link_files(folder, Path(draft))
            Path(draft).rename(root / folder.name)


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftline" / "documents"


def _link_files(source: Path, destination: Path) -> None:
    """A store never changes, so on one file system both places can share its bytes."""
    for path in source.iterdir():
        try:
            os.link(path, destination / path.name)
        except OSError:
            shutil.copyfile(path, destination / path.name)
