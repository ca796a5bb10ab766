"""Writing so that a crash or a full disk leaves the old version or the new one, and reading versioned files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftline.errors import InputError

# The program's name in the suffix shows that such a path is ours, so it may be removed without a look inside.
SCRATCH_SUFFIX = ".draftline.partial"


def flush_to_disk(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def scratch(path: Path) -> Path:
    """Where `path` is assembled before it takes its name. What a crash leaves there is thrown away."""
    return path.with_name(path.name + SCRATCH_SUFFIX)


def unfinished(path: Path) -> Path:
    """Where `path` grows over several launches. What is found there must be checked: it may be a user's."""
    return path.with_name(path.name + ".partial")


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there. A link is removed, and not followed."""
    if is_plain_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """Remove what crashes have left half written in `folder`."""
    for path in folder.glob(f"*{SCRATCH_SUFFIX}"):
        remove(path)


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def write_scratch(path: Path, text: str) -> Path:
    """Write the next version of `path` beside it, and return where."""
    draft = scratch(path)
    remove(draft)
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    return draft


def write_text(path: Path, text: str) -> None:
    write_scratch(path, text).replace(path)


def json_text(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json_text(value))


def publish_folder(folder: Path) -> None:
    """Give the files in `scratch(folder)` their final names, once they are on the disk.

    A new folder appears whole. In one that exists, each file is replaced in one rename and other files stay. Swapping
    the two folders would take two renames, with no folder at all between them.
    """
    draft = scratch(folder)
    files = sorted(draft.iterdir())
    for path in (*files, draft):
        flush_to_disk(path)
    if not folder.exists():
        draft.rename(folder)
        flush_to_disk(folder.parent)
        return
    for path in files:
        path.replace(folder / path.name)
    flush_to_disk(folder)
    remove(draft)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill with files, which are published as `folder` if the block succeeds."""
    draft = scratch(folder)
    remove(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish_folder(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def free_disk(path: Path) -> int:
    """The free bytes of the disk on which `path` is or would be."""
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(nearest).free


def check_version(found: int, supported: int, path: Path) -> None:
    """Refuse a file that a later release wrote."""
    if found > supported:
        raise InputError(
            f"{path} has format version {found}, and this draftline reads up to {supported}. Upgrade draftline."
        )
