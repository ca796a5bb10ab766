"""The z-lab layout, which dflash, vLLM, SGLang and llama.cpp read: config.json and model.safetensors.

This module writes it. `zlab_config` has the keys of its config, and `reader` opens it, as it does every format.
"""

from pathlib import Path

from draftline.drafter.model import Drafter
from draftline.formats.reader import check_fit, load, read_spec
from draftline.formats.tensors import dtype_name, write_folder
from draftline.formats.zlab_config import from_config, to_config

__all__ = ["check_fit", "export", "from_config", "load", "read_spec", "to_config"]


def export(drafter: Drafter, folder: Path) -> None:
    """Write `drafter` to `folder`, in the number format that it has."""
    write_folder(drafter, {**to_config(drafter.spec), "dtype": dtype_name(drafter)}, folder)
