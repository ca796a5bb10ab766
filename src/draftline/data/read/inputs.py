"""Turn what `--data` names (files, folders, Hugging Face datasets) into a list of files."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from draftline.errors import InputError
from draftline.system.progress import log

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)\..*|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_DATASET = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))??(?::([\w.-]+))?")


def suffix(path: Path) -> str:
    """A file's extension, in lower case and without a `.gz` after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_dataset(name: str) -> bool:
    """Whether `name` reads as `owner/dataset[[:subset]:split]`, rather than as a path, be it a mistyped one."""
    path = Path(name)
    looks_local = os.path.exists(path) or os.path.exists(path.parent) or suffix(path) in _SUFFIXES
    return _DATASET.fullmatch(name) is not None and not looks_local


def check_inputs(names: Sequence[str]) -> None:
    """Refuse what can be refused without the network."""
    for name in names:
        if not is_dataset(name):
            _list_files(name, is_quiet=True)


def find_files(names: Sequence[str]) -> list[Path]:
    """The files that `names` stand for, in order. Datasets are downloaded."""
    files = []
    for name in names:
        if is_dataset(name):
            files += _download_dataset(name)
        else:
            files += _list_files(name)
    return files


def digest_files(files: Sequence[Path]) -> list[str]:
    """For each file, a digest of all that decides what is read from it: its content and extension, not its place."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest() + suffix(path))
    return digests


def _list_files(name: str, *, is_quiet: bool = False) -> list[Path]:
    """The file `name`, or the data files in that folder. Each is checked to be a regular file that can be opened."""
    path = Path(name).expanduser()
    try:
        files = [path]
        if path.is_dir():
            files = _list_folder(path, is_quiet)
        for file in files:
            if file.exists() and not file.is_file():
                raise InputError(f"{file} is a pipe or a device, and data is read more than once. Save it to a file.")
            file.open("rb").close()
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Give a data file, a folder, or a Hugging Face dataset as owner/name."
        ) from error
    return files


def _list_folder(folder: Path, is_quiet: bool) -> list[Path]:
    """The data files in `folder`, at any depth, in order of name."""
    files: list[Path] = []
    others: list[Path] = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        if is_hidden or path.is_dir() or _NOT_DATA.fullmatch(path.name):
            continue
        if suffix(path) in _SUFFIXES:
            files.append(path)
        else:
            others.append(path)
    if not files:
        raise InputError(f"The folder {folder} holds no data files. Their names must end in {', '.join(_SUFFIXES)}.")
    if others and not is_quiet:
        log.warning(f"Passing over {len(others):,} file(s) of other kinds in {folder}, such as {others[0].name}.")
    return files


def _download_dataset(name: str) -> list[Path]:
    """The Arrow files in which `datasets` keeps a split."""
    match = _DATASET.fullmatch(name)
    assert match
    repository, subset, split = match.groups()
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"{name} is not a file. To read it from Hugging Face, `pip install datasets`.") from error
    try:
        dataset = datasets.load_dataset(repository, subset, split=split or "train")
    except Exception as error:  # the client's, its HTTP library's and every file format's
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} is not a file, and could not be loaded from Hugging Face: {cause} "
            "Check the name, which is owner/name, owner/name:split or owner/name:subset:split, and the network."
        ) from error
    return [Path(entry["filename"]) for entry in dataset.cache_files]
