"""The z-lab layout, which dflash, vLLM, SGLang and llama.cpp read: config.json and model.safetensors.

This module writes it. `zlab_config` has the keys of its config, and `reader` opens it, as it does every format.
"""

from pathlib import Path

from safetensors.torch import save_file

from draftline.drafter.model import Drafter
from draftline.formats.reader import check_fit, load, read_spec
from draftline.formats.tensors import stored_tensors
from draftline.formats.zlab_config import from_config, to_config
from draftline.system.files import new_folder, write_json

__all__ = ["check_fit", "export", "from_config", "load", "read_spec", "to_config"]


def export(drafter: Drafter, folder: Path) -> None:
    """Write `drafter` to `folder`, in the number format that it has."""
    tensors = {name: view.to("cpu", copy=True) for name, view in stored_tensors(drafter).items()}
    dtype = str(drafter.fc.weight.dtype).removeprefix("torch.")
    with new_folder(folder) as staging:
        save_file(tensors, staging / "model.safetensors", {"format": "pt"})
        write_json(staging / "config.json", {**to_config(drafter.spec), "dtype": dtype})
        # safetensors creates files that only their owner can read, and a server often runs as another user.
        (staging / "model.safetensors").chmod((staging / "config.json").stat().st_mode)
