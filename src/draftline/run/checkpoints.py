"""Checkpoints: one safetensors file from each drafter rank, and a manifest with their checksums.

Tensors are whole and go by their parameter's name, so any number of ranks can read them. A folder takes its name
only when it is complete.
"""

import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftline.distributed.group import RankGroup
from draftline.errors import InputError
from draftline.run.ownership import holds_only
from draftline.run.paths import RunPaths
from draftline.system.files import check_version, flush_to_disk, publish_folder, remove_scratch, scratch, write_json
from draftline.system.progress import log

FORMAT_VERSION = 2  # version 1 has no feature scales
NUM_KEPT = 3

_MANIFEST = "manifest.json"
_CHECKPOINT_FILE = re.compile(r"shard-\d+\.safetensors|manifest\.json(\.partial)?")
_FIRST_RELEASE_SCRATCH = re.compile(r"step-\d{8}\.partial")
_CHECKSUM_CHUNK_BYTES = 1 << 24


class ShardedState(Protocol):
    """One drafter rank's share of the weights and the optimizer's moments."""

    rank_group: RankGroup  # the drafter ranks
    num_updates: int

    @property
    def state(self) -> Mapping[str, Mapping[str, Tensor]]:
        """This rank's tensors, by parameter and then by kind ("master", "mean", "square")."""

    def load(self, read: Callable[[str, str], Tensor | None], num_updates: int) -> None:
        """Set this rank's tensors from `read(parameter, kind)`, and share the weights with the other ranks."""


@dataclass
class Position:
    """How far a run has come. The batch schedule needs no more than the step."""

    step: int = 0
    skipped: int = 0  # steps whose loss or gradient was not finite
    skipped_in_a_row: int = 0
    best_step: int | None = None  # whose drafter is the export, chosen by validation
    best_acceptance_length: float = 0.0
    feature_exponents: list[int] | None = None  # log2 of the features' scales, once the first batch has given them


def save(run: RunPaths, optimizer: ShardedState, position: Position) -> None:
    """Write a checkpoint, and delete those that it makes too old. Every drafter rank calls this."""
    rank_group = optimizer.rank_group
    folder = run.checkpoint_of(position.step)
    draft = scratch(folder)
    try:
        draft.mkdir(parents=True, exist_ok=True)
        checksum = _write_shard(draft / _shard_name(rank_group.index), optimizer)
        checksums = rank_group.gather([checksum])[:, 0].tolist()
        if rank_group.index == 0:
            manifest = {
                "format_version": FORMAT_VERSION,
                "position": asdict(position),
                "updates": optimizer.num_updates,
                "crc32": {_shard_name(index): int(value) for index, value in enumerate(checksums)},
            }
            write_json(draft / _MANIFEST, manifest)
            flush_to_disk(run.metrics)
            publish_folder(folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)  # on a full disk, give the room back
        raise
    if rank_group.index == 0:
        _delete_old(run)


def _write_shard(path: Path, optimizer: ShardedState) -> int:
    """Write this rank's tensors, and return the file's checksum."""
    tensors = {}
    for name, state in optimizer.state.items():
        for kind, tensor in state.items():
            tensors[f"{name}/{kind}"] = tensor.to("cpu", copy=True)
    save_file(tensors, path)
    flush_to_disk(path)
    return _checksum(path)


def _delete_old(run: RunPaths) -> None:
    """A checkpoint that is a link, or that the user has put files into, stays."""
    for step in run.saved_steps()[NUM_KEPT:]:
        folder = run.checkpoint_of(step)
        if holds_only(folder, _CHECKPOINT_FILE) and (folder / _MANIFEST).exists():
            # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
            shutil.rmtree(folder.rename(scratch(folder)))


def load(run: RunPaths, step: int, optimizer: ShardedState) -> Position:
    """Load a sound checkpoint, whatever number of ranks wrote it. Every drafter rank calls this."""
    folder = run.checkpoint_of(step)
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    shard_of = {}
    for index in range(len(manifest["crc32"])):
        shard = folder / _shard_name(index)
        with safe_open(shard, "pt") as file:
            shard_of.update(dict.fromkeys(file.keys(), shard))

    def read(name: str, kind: str) -> Tensor:
        key = f"{name}/{kind}"
        with safe_open(shard_of[key], "pt") as file:
            return file.get_tensor(key)

    optimizer.load(read, manifest["updates"])
    return Position(**manifest["position"])


def find_newest(run: RunPaths, known_sound: int = 0) -> int:
    """The step of the newest sound checkpoint, or 0 if there is no checkpoint. This changes no file.

    The checkpoint of the step `known_sound` is not read again.
    """
    steps = run.saved_steps()
    for step in steps:
        if step == known_sound or is_sound(run, step):
            return step
    if steps:
        newest = run.checkpoint_of(steps[0])
        raise InputError(
            f"Every checkpoint in {run.checkpoints} is damaged (in {newest.name}, {_find_fault(run, steps[0])}). "
            "Restore one, or remove them to start anew."
        )
    return 0


def is_sound(run: RunPaths, step: int) -> bool:
    return _find_fault(run, step) is None


def clear_way(run: RunPaths, step: int) -> None:
    """Prepare to go on from `step`: later checkpoints, which are damaged, and unfinished ones make room.

    Call from one rank, before any rank saves.
    """
    remove_scratch(run.checkpoints)
    for path in run.checkpoints.glob("*"):
        if _FIRST_RELEASE_SCRATCH.fullmatch(path.name) and holds_only(path, _CHECKPOINT_FILE):
            shutil.rmtree(path)
    for later in run.saved_steps():
        if later > step:
            folder = run.checkpoint_of(later)
            fault = _find_fault(run, later)
            log.warning(f"The checkpoint {folder} is damaged: {fault}. Falling back to the one before it.")
            folder.rename(_name_for_damaged(folder))


def _name_for_damaged(folder: Path) -> Path:
    path = folder.with_suffix(".damaged")
    numbers = itertools.count(2)
    while os.path.lexists(path):
        path = folder.with_suffix(f".{next(numbers)}.damaged")
    return path


def _find_fault(run: RunPaths, step: int) -> str | None:
    """What is wrong with a checkpoint, in words. One of a later format is refused, not taken for damaged."""
    folder = run.checkpoint_of(step)
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        check_version(manifest["format_version"], FORMAT_VERSION, folder)
        if Position(**manifest["position"]).step != step or manifest["updates"] < 0:
            return "its manifest is that of another step"
        num_shards = max(1, len(manifest["crc32"]))
        for name in map(_shard_name, range(num_shards)):
            if _checksum(folder / name) != manifest["crc32"][name]:
                return f"{name} does not match its checksum"
    except OSError as error:
        return f"{Path(error.filename or folder).name} cannot be read ({error.strerror})"
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        return "its manifest cannot be read"
    return None


def _shard_name(index: int) -> str:
    return f"shard-{index}.safetensors"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
