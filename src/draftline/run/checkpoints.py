"""Checkpoints: one safetensors file from each drafter rank, and a manifest with their checksums.

Tensors are whole and go by their parameter's name, so any number of ranks can read them. A folder takes its name
only when it is complete.
"""

import json
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftline.errors import InputError
from draftline.run.folder import RunFolder
from draftline.system.files import check_version, flush_to_disk, publish_folder, unfinished, write_json
from draftline.system.progress import log
from draftline.train.optimizer import Optimizer

FORMAT_VERSION = 1
NUM_KEPT = 3


@dataclass
class Position:
    """How far a run has come. The plan needs no more than the step."""

    step: int = 0
    skipped: int = 0  # steps whose loss or gradient was not finite
    skipped_in_a_row: int = 0
    best_step: int | None = None  # whose drafter is the export, chosen by validation
    best_acceptance_length: float = 0.0


def save(run: RunFolder, optimizer: Optimizer, position: Position) -> None:
    """Every drafter rank calls this."""
    rank_group, folder = optimizer.rank_group, _folder(run, position.step)
    draft = unfinished(folder)
    try:
        draft.mkdir(parents=True, exist_ok=True)
        tensors = {
            f"{name}/{kind}": tensor.to("cpu", copy=True)
            for name, state in optimizer.state.items()
            for kind, tensor in state.items()
        }
        own = draft / _shard(rank_group.index)
        save_file(tensors, own)
        flush_to_disk(own)
        checksums = rank_group.gather([_checksum(own)])[:, 0].tolist()
        if rank_group.index == 0:
            manifest = {
                "format_version": FORMAT_VERSION,
                "position": asdict(position),
                "updates": optimizer.num_updates,
            }
            files = {_shard(index): int(checksum) for index, checksum in enumerate(checksums)}
            write_json(draft / "manifest.json", {**manifest, "crc32": files})
            flush_to_disk(run.metrics)
            publish_folder(folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)  # on a full disk, give the room back
        raise
    if rank_group.index == 0:
        for step in _saved_steps(run)[NUM_KEPT:]:
            # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
            shutil.rmtree(_folder(run, step).rename(unfinished(_folder(run, step))))


def find_newest(run: RunFolder) -> int:
    """The step of the newest sound checkpoint, or 0 for a new run. Call from one rank, before any rank saves."""
    for leftover in run.checkpoints.glob("*.partial"):
        shutil.rmtree(leftover)
    steps = _saved_steps(run)
    for index, step in enumerate(steps):
        if fault := _find_fault(_folder(run, step)):
            log.warning(f"The checkpoint {_folder(run, step)} is damaged: {fault}. Falling back to the one before it.")
            continue
        for damaged in (_folder(run, newer) for newer in steps[:index]):
            shutil.rmtree(damaged.with_suffix(".damaged"), ignore_errors=True)
            damaged.rename(damaged.with_suffix(".damaged"))
        return step
    if steps:
        raise InputError(
            f"Every checkpoint in {run.checkpoints} is damaged. Restore one, or remove them to start anew."
        )
    return 0


def load(run: RunFolder, step: int, optimizer: Optimizer) -> Position:
    folder = _folder(run, step)
    manifest = json.loads((folder / "manifest.json").read_bytes())
    file_of = {}
    for index in range(len(manifest["crc32"])):
        with safe_open(folder / _shard(index), "pt") as file:
            file_of.update(dict.fromkeys(file.keys(), folder / _shard(index)))

    def read(name: str, kind: str) -> Tensor:
        with safe_open(file_of[f"{name}/{kind}"], "pt") as file:
            return file.get_tensor(f"{name}/{kind}")

    optimizer.load(read, manifest["updates"])
    return Position(**manifest["position"])


def _find_fault(folder: Path) -> str | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        check_version(manifest["format_version"], FORMAT_VERSION, folder)
        if Position(**manifest["position"]).step != int(folder.name[5:]) or manifest["updates"] < 0:
            return "its manifest is that of another step"
        for index in range(max(1, len(manifest["crc32"]))):
            if _checksum(folder / _shard(index)) != manifest["crc32"][_shard(index)]:
                return f"{_shard(index)} does not match its checksum"
    except OSError as error:
        return f"{Path(error.filename or folder).name} cannot be read ({error.strerror})"
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        return "its manifest cannot be read"
    return None


def _saved_steps(run: RunFolder) -> list[int]:
    """Newest first."""
    return sorted(
        (int(path.name[5:]) for path in run.checkpoints.glob("step-*") if path.name[5:].isdigit()), reverse=True
    )


def _folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:08}"


def _shard(index: int) -> str:
    return f"shard-{index}.safetensors"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 24):
            checksum = zlib.crc32(piece, checksum)
    return checksum
