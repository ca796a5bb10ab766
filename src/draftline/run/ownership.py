"""Which folders a run may take, and which folders within them it may delete.

A folder is a run's if it has a run.json that we wrote. A lock or a file's name alone proves nothing. Any other folder
may be taken if nothing in it is in a run's way. Even in a run's folder the user may have added or edited files, so we
delete only what we recognise (here) and replace only what has the checksum that we recorded (run/outputs.py).
"""

import os
import re
from pathlib import Path

from draftline.data.store import FILE_NAMES
from draftline.errors import InputError
from draftline.run.identity import find_identity, read_identity
from draftline.run.paths import RunPaths
from draftline.system.files import SCRATCH_SUFFIX, is_plain_file, is_plain_folder, remove

# The first release assembled folders under `.partial`, and put aside those that it replaced as `.old.partial`.
_STORE_NAME = re.compile(r"[0-9a-f]{24}((\.old)?\.partial)?")
_STORE_FILE = re.compile("|".join(map(re.escape, [*FILE_NAMES, "index.json.partial"])))
_LOG_NAME = re.compile(r"rank-\d+\.log")
_LOG_OPENING = re.compile(rb"rank \d+, process \d+")
_LOG_OPENING_BYTES = 1 << 16


def check_can_take(paths: RunPaths) -> None:
    """Refuse a folder in which a run would overwrite, or write through, something that is not ours."""
    # Listed first: under torchrun, the main rank may write run.json and then the rest while another rank looks.
    obstacles = _obstacles_to_a_new_run(paths)
    if obstacles and find_identity(paths) is None:
        if paths.lock.exists() and paths.saved_steps():
            read_identity(paths)  # it was a run's, and this says what is wrong with it
        raise InputError(
            f"{paths.path} is not a run folder, and a run would overwrite its {obstacles[0].relative_to(paths.path)}. "
            "Move that away, or choose another --out."
        )
    for path in (paths.lock, *rank_logs(paths)):
        if path.is_symlink():
            raise InputError(
                f"{path} is a link, and a run would write to the file behind it. Remove the link, "
                "or choose another --out."
            )


def _obstacles_to_a_new_run(paths: RunPaths) -> list[Path]:
    """What must not be in a folder without a run.json. A launch that was killed early leaves stores and logs."""
    reserved = (
        paths.identity,
        paths.drafter,
        paths.metrics,
        paths.config,
        paths.validation,
        paths.report,
        paths.result,
    )
    obstacles = [path for path in reserved if os.path.lexists(path)]
    obstacles += [path for path in (paths.checkpoints, paths.documents) if os.path.lexists(path) and not path.is_dir()]
    obstacles += sorted(paths.checkpoints.glob("*"))
    obstacles += [path for path in sorted(paths.documents.glob("*")) if not _is_store(path)]
    obstacles += [path for path in rank_logs(paths) if not _is_our_log(path)]
    return obstacles


def holds_only(folder: Path, file_name: re.Pattern[str]) -> bool:
    """Whether `folder` is a real folder with nothing in it but plain files of such names."""
    if not is_plain_folder(folder):
        return False
    return all(is_plain_file(path) and file_name.fullmatch(path.name) for path in folder.iterdir())


def _is_store(path: Path) -> bool:
    if path.name.endswith(SCRATCH_SUFFIX):
        return True
    return bool(_STORE_NAME.fullmatch(path.name)) and holds_only(path, _STORE_FILE)


def find_stores(paths: RunPaths) -> set[Path]:
    """The stores of documents, whole or not, that hold nothing of the user's."""
    return {path for path in paths.documents.glob("*") if _is_store(path)}


def remove_stores(paths: RunPaths, keep: set[Path]) -> None:
    for store in find_stores(paths) - keep:
        remove(store)


def rank_logs(paths: RunPaths) -> list[Path]:
    return [path for path in sorted(paths.logs.glob("*")) if _LOG_NAME.fullmatch(path.name)]


def _is_our_log(path: Path) -> bool:
    if not is_plain_file(path):
        return False
    with path.open("rb") as file:
        opening = file.read(_LOG_OPENING_BYTES)
    return not opening or bool(_LOG_OPENING.search(opening))
