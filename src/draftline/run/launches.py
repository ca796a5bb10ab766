"""The record of each launch in run.json: what was run, with which versions, on which GPU."""

import importlib.metadata
import platform
import shlex
from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Any

import torch
import transformers

from draftline.config import TrainConfig, flag
from draftline.distributed.layout import Layout
from draftline.run.identity import read_identity, write_identity
from draftline.run.paths import RunPaths
from draftline.run.secrets import without_secrets
from draftline.system.hardware import describe_device, pick_device


def describe_launch(config: TrainConfig, layout: Layout) -> dict[str, Any]:
    """This process's launch. `config` is the user's, before the recipe's defaults are worked out."""
    device = describe_device(pick_device(config.device))
    return {
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "command": _command(without_secrets(config)),
        "versions": {
            "draftline": _own_version(),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
        },
        "gpu": device.name if device.is_gpu else None,
        "target_ranks": layout.num_targets,
        "drafter_ranks": layout.num_drafters,
    }


def record_launch(paths: RunPaths, launch: dict[str, Any], steps_done: int) -> None:
    """Add a launch to run.json. A restart by --max-restarts is added too, with the same `started`."""
    identity = read_identity(paths)
    launches = [*identity.launches, launch | {"steps_done": steps_done}]
    write_identity(paths, replace(identity, launches=launches))


def _command(config: TrainConfig) -> str:
    """The command line that gives `config`.

    It is not taken from `sys.argv`, which may be that of a program that calls us, with that program's keys in it.
    """
    words = ["draftline", "train"]
    for declared in fields(config):
        value = getattr(config, declared.name)
        if value == declared.default:
            continue
        if value is True:
            words.append(flag(declared.name))
        elif value is False:
            words.append(flag(f"no_{declared.name}"))
        elif isinstance(value, tuple):
            words += [flag(declared.name), *map(str, value)]
        else:
            words += [flag(declared.name), str(value)]
    return shlex.join(words)


def _own_version() -> str | None:
    """None for a source tree that is not installed."""
    try:
        return importlib.metadata.version("draftline")
    except importlib.metadata.PackageNotFoundError:
        return None
