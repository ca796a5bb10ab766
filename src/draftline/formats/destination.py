"""Put an export in its place without ever replacing a file.

What is there may be the user's, or an earlier export that a server is reading. Finding the very bytes that we would
write is no conflict, so the same command can be given again, as after a failed upload.
"""

import filecmp
import os
from collections.abc import Callable
from pathlib import Path

from draftline.errors import InputError
from draftline.system.files import SCRATCH_SUFFIX, flush_to_disk, remove, scratch

_REMEDY = "Remove it, or choose another --out."


def check_destination(out: Path, is_folder: bool) -> None:
    """Refuse at once what cannot be an export of this kind."""
    if not out.exists():
        return
    if not is_folder:
        if not out.is_file():
            raise InputError(f"{out} is a folder, and this format is one file. Give its name: {out / 'drafter.gguf'}.")
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file, and this format is a folder. {_REMEDY}")
    has_entries = any(not path.name.endswith(SCRATCH_SUFFIX) for path in out.iterdir())
    if has_entries and not (out / "config.json").exists():
        raise InputError(f"{out} already holds other files. Give --out a new or empty folder.")


def install(write: Callable[[Path], None], out: Path) -> list[Path]:
    """Have `write` make a file or a folder elsewhere, and move that to `out`. Return the export's files."""
    workspace = scratch(out)
    if out.is_dir():  # it may be a mount point, with another disk around it
        workspace = scratch(out / "export")
    try:
        remove(workspace)
        workspace.mkdir(parents=True)
        staged = workspace / "export"
        write(staged)
        return _move(staged, out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}. Choose another --out.") from error
    finally:
        if workspace.exists():
            remove(workspace)


def _move(staged: Path, out: Path) -> list[Path]:
    moves = {staged: out}
    if staged.is_dir():
        moves = {path: out / path.name for path in sorted(staged.iterdir())}
    for source, destination in moves.items():
        if os.path.lexists(destination) and not _is_same(source, destination):
            raise InputError(f"{destination} exists, and differs from this export. {_REMEDY}")
        flush_to_disk(source)
    if not out.exists():
        staged.rename(out)
    for source, destination in moves.items():
        if not destination.exists():
            source.rename(destination)
    return list(moves.values())


def _is_same(source: Path, destination: Path) -> bool:
    filecmp.clear_cache()  # it trusts sizes and times
    return destination.is_file() and filecmp.cmp(source, destination, shallow=False)
