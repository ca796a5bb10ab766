"""Edited copies of tiny checkpoints."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from draftline.config import TargetOptions
from draftline.target.source import Source


def open_source(folder):
    return Source.open(TargetOptions(target=str(folder)))


def read_tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


def edited_copy(original, folder, tensors=None, config=None, files=None):
    """A copy with `tensors` (None removes one) and `config` keys set, and with further JSON `files`."""
    shutil.copytree(original, folder)
    merged = read_tensors(original) | (tensors or {})
    kept = {key: tensor.contiguous().clone() for key, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | (config or {})
    for name, content in ({"config.json": settings} | (files or {})).items():
        (folder / name).write_text(json.dumps(content))
    return folder
