"""Share stores of documents between runs, through the user's cache folder. Nothing here may fail a run.

An entry shares its bytes with the runs' stores by hard links, so damage to one is damage to all. That is why an entry
is verified whenever it is restored, and why a store is mended by replacing its files, never by writing into them.
"""

import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftline.data import store
from draftline.errors import InputError
from draftline.system.files import new_folder
from draftline.system.progress import log

_MIN_RECORDS = 10_000  # fewer are tokenised in seconds
_MAX_UNUSED_SECONDS = 14 * 86400
_ENTRY_NAME = re.compile(r"[0-9a-f]{24}")
_DRAFT_NAME = re.compile(r"[0-9a-f]{24}\.\w+\.partial")  # what a kill in `keep` leaves
_CACHE_FAULTS = (OSError, RuntimeError, InputError)  # RuntimeError: there is no home folder


def restore(folder: Path) -> dict[str, Any] | None:
    """Make the store `folder` from the cached one of the same name, and return its index. None if that fails."""
    with suppress(*_CACHE_FAULTS):
        entry = _root() / folder.name
        if not entry.is_dir():
            return None
        try:
            index = store.verify(entry)
        except store.DamagedStore as damage:
            log.warning(f"The cached documents in {entry} are damaged ({damage}), so they are not used.")
            _remove(entry)
            return None
        with new_folder(folder) as draft:
            _link_files(entry, draft)
        os.utime(entry)
        return index
    return None


def keep(folder: Path, num_records: int) -> None:
    """Add a new store to the cache if it is large enough, and remove the entries that have long been unused."""
    if num_records < _MIN_RECORDS:
        return
    with suppress(*_CACHE_FAULTS):
        root = _root()
        root.mkdir(parents=True, exist_ok=True)
        _remove_unused(root)
        _remove(root / folder.name)
        # The draft has a name of its own, because other runs may be adding the same entry.
        with tempfile.TemporaryDirectory(
            prefix=f"{folder.name}.", suffix=".partial", dir=root, ignore_cleanup_errors=True
        ) as draft:
            _link_files(folder, Path(draft))
            Path(draft).rename(root / folder.name)


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftline" / "documents"


def _remove_unused(root: Path) -> None:
    """Remove old entries and drafts. They are known by their name and their files; all else is the user's."""
    for entry in root.iterdir():
        with suppress(OSError):
            is_store = _ENTRY_NAME.fullmatch(entry.name) and set(os.listdir(entry)) == store.FILE_NAMES
            is_unused = time.time() - entry.stat().st_mtime > _MAX_UNUSED_SECONDS
            if is_unused and (is_store or _DRAFT_NAME.fullmatch(entry.name)):
                _remove(entry)


def _remove(entry: Path) -> None:
    """Remove a folder of our naming, unless it is a link or holds anything but a store's files."""
    with suppress(OSError):
        paths = list(entry.iterdir())
        if entry.is_symlink() or not all(path.name in store.FILE_NAMES and path.is_file() for path in paths):
            return
        for path in paths:
            path.unlink()
        entry.rmdir()


def _link_files(source: Path, destination: Path) -> None:
    """Link a store's files into another folder, or copy them if that is on another file system."""
    for name in store.FILE_NAMES:
        try:
            os.link(source / name, destination / name)
        except OSError:
            shutil.copyfile(source / name, destination / name)
