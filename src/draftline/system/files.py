"""Writing so that a crash or a full disk leaves the old version or the new one, and reading versioned files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftline.errors import InputError


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unfinished(path: Path) -> Path:
    """Where `path` is assembled before it takes its name."""
    return path.with_name(path.name + ".partial")


def write_text(path: Path, text: str) -> None:
    draft = unfinished(path)
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def publish_folder(folder: Path) -> None:
    """Give `unfinished(folder)` its final name, once its files are on the disk."""
    draft = unfinished(folder)
    for path in (*draft.iterdir(), draft):
        flush_to_disk(path)
    replaced = folder.with_name(folder.name + ".old.partial")
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.exists():
        folder.rename(replaced)  # a kill must not leave half of it under its name
    draft.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)
    flush_to_disk(folder.parent)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which becomes `folder` if the block succeeds."""
    draft = unfinished(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish_folder(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def free_disk(path: Path) -> int:
    """Bytes, where `path` is or would be."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def check_version(found: int, supported: int, path: Path) -> None:
    if found > supported:
        raise InputError(
            f"{path} has format version {found}, and this draftline reads up to {supported}. Upgrade draftline."
        )
