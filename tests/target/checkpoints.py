"""Edited copies of tiny checkpoints."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from draftline.config import TargetOptions
from draftline.target.source import Source


def open_source(folder, adapter=None):
    return Source.open(TargetOptions(target=str(folder), adapter=adapter))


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


def fp8_copies(original, folder, block, scale_name, scale_shape=None, config=None, files=None):
    """A copy whose layers' matrices are in FP8, and the dequantised copy of that.

    A scale covers `block` rows and columns, where None stands for all. `scale_shape` maps the grid to its stored form.
    """
    quantised = {}
    dequantised = {}
    for key, weight in read_tensors(original).items():
        if ".layers." not in key or weight.ndim != 2 or key.endswith("mlp.gate.weight"):
            continue
        height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        values = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        dequantised[key] = torch.empty_like(weight)
        scales = torch.empty(math.ceil(weight.shape[0] / height), math.ceil(weight.shape[1] / width))
        for row, column in np.ndindex(scales.shape):
            part = (slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
            scale = weight[part].abs().max() / 448
            scales[row, column] = scale
            values[part] = (weight[part] / scale).to(values.dtype)
            dequantised[key][part] = values[part].float() * scale
        if scale_shape:
            scales = scale_shape(scales)
        module = key.removesuffix(".weight")
        quantised |= {key: values, f"{module}.{scale_name}": scales, f"{module}.input_scale": torch.tensor(0.1)}
    return (
        edited_copy(original, folder / "fp8", quantised, config, files),
        edited_copy(original, folder / "dequantised", dequantised),
    )


def save_adapter(folder, tensors, **settings):
    """An adapter as PEFT saves it. `tensors` are named without PEFT's prefix."""
    folder.mkdir(exist_ok=True)
    stored = {f"base_model.model.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    return folder


def lora_factors(module, shape, rank=4):
    """Random factors for a linear layer [out, in], and their product."""
    a = 0.1 * torch.randn(rank, shape[1])
    b = 0.1 * torch.randn(shape[0], rank)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, b @ a


def adapter_and_merged_copy(base, folder, rename=str):
    """An adapter on every projection of the layers, and the copy of `base` that has it merged."""
    factors = {}
    merged = {}
    for key, weight in read_tensors(base).items():
        if "proj" in key and ".layers." in key and weight.ndim == 2 and "vision" not in key:
            pair, product = lora_factors(rename(key.removesuffix(".weight")), weight.shape)
            factors |= pair
            merged[key] = weight + 2 * product
    adapter = save_adapter(folder / "adapter", factors, base_model_name_or_path=str(base))
    return adapter, edited_copy(base, folder / "merged", merged)
