"""Replace a run's own files without losing one that the user has edited or put in its place.

Each file that we write has its checksum recorded. A file with another checksum is the user's: it is moved to kept/
before ours takes its name.
"""

import hashlib
import itertools
import os
from pathlib import Path

import xxhash

from draftline.run.paths import RunPaths
from draftline.system.files import flush_to_disk, is_plain_file, write_scratch, write_text
from draftline.system.progress import log


def is_ours(paths: RunPaths, path: Path) -> bool:
    """Whether `path` is a file with the bytes that we wrote there."""
    return _checksum(path) in _recorded(paths, path)


def is_edited(paths: RunPaths, path: Path) -> bool:
    """Whether we wrote a file at `path`, and something else is there now."""
    return bool(_recorded(paths, path)) and os.path.lexists(path) and not is_ours(paths, path)


def claim(paths: RunPaths, path: Path, content: Path | None = None) -> None:
    """Record that the file at `path` is ours or, given `content`, that this file will be when it gets there."""
    _record(paths, path, [_checksum(content or path)])


def write(paths: RunPaths, path: Path, text: str) -> None:
    """Write `text` to `path`, in one rename."""
    move_in(paths, path, write_scratch(path, text))


def move_in(paths: RunPaths, path: Path, draft: Path) -> None:
    """Rename the whole file `draft` to `path`."""
    new = _checksum(draft)
    present = _checksum(path)
    if present == new or present in _recorded(paths, path):
        _record(paths, path, [present, new])  # after a kill, either of them may be there
    else:
        set_aside(paths, path)
        _record(paths, path, [new])
    draft.replace(path)
    flush_to_disk(path.parent)


def discard(paths: RunPaths, path: Path) -> None:
    """Leave nothing at `path`."""
    if is_ours(paths, path):
        path.unlink()
    else:
        set_aside(paths, path)


def set_aside(paths: RunPaths, path: Path) -> None:
    """Move whatever is at `path` to the first of kept/1/, kept/2/, ... where its name is free."""
    if not os.path.lexists(path):
        return
    name = path.relative_to(paths.path)
    for number in itertools.count(1):
        destination = paths.kept / str(number) / name
        if not os.path.lexists(destination):
            break
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.rename(destination)
    log.warning(f"{path} may hold changes of yours, so it was moved to {destination} and not overwritten.")


def _checksum(path: Path) -> str:
    """Empty for anything but a plain file, which equals no checksum."""
    if not is_plain_file(path):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _record_of(paths: RunPaths, path: Path) -> Path:
    """One record for each file, because the launcher writes the report while the main rank exports."""
    return paths.checksums / "-".join(path.relative_to(paths.path).parts)


def _recorded(paths: RunPaths, path: Path) -> list[str]:
    record = _record_of(paths, path)
    if not record.exists():
        return []
    return record.read_text(errors="replace").split()


def _record(paths: RunPaths, path: Path, checksums: list[str]) -> None:
    paths.checksums.mkdir(parents=True, exist_ok=True)
    write_text(_record_of(paths, path), "\n".join(checksums) + "\n")
