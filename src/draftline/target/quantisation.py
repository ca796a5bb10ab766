"""Quantised checkpoints: which scheme a config declares, and how FP8 weights are multiplied by their scales.

An FP8 matrix [out, in] stands for `values * scale`, whatever the scale is called.

| Written by | Scale | Its shape |
|---|---|---|
| transformers, DeepSeek | `weight_scale_inv` | one for each block, or one in all |
| vLLM's `fp8`, fbgemm | `weight_scale` | one in all, or [out, 1] |
| compressed-tensors | `weight_scale` | one in all, [out, 1], or one for each block or group |
| modelopt | `weight_scale` | one in all, [out], or [out blocks, 1, in blocks, 1] |
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.errors import InputError
from draftline.target.shards import StoredTensor

FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
USE_PLAIN_OR_FP8 = "Give the model's bf16 or FP8 checkpoint; the drafter can then be served with this one."

_EXPONENT_DTYPES = ("U8", "F8_E8M0")  # a byte e stands for the scale 2 ** (e - 127)
_DEFAULT_BLOCK = (128, 128)
_MICROSCALING_BLOCK = (1, 32)


def name_scheme(settings: Mapping[str, Any]) -> str | None:
    """None if a quantisation config leaves the weights plain, "fp8" for FP8 with scales, or else the scheme's name."""
    if not settings:
        return None
    method = settings.get("quant_method")
    if method in ("fp8", "fbgemm_fp8"):
        return "fp8"
    if method == "compressed-tensors":
        return _name_compressed_tensors(settings)
    if method == "modelopt" or "quant_algo" in settings:
        algorithm = settings.get("quant_algo")
        if not algorithm:
            return _name_compressed_tensors(settings)  # whose way of listing groups modelopt shares
        if algorithm.upper().startswith("FP8"):
            return "fp8"
        return f"modelopt {algorithm}"
    return method or "an unnamed method"


def _name_compressed_tensors(settings: Mapping[str, Any]) -> str | None:
    sparsity = settings.get("sparsity_config") or {}
    if settings.get("transform_config") or sparsity.get("format", "dense") != "dense":
        return "compressed-tensors"
    schemes = _weight_schemes(settings)
    if not schemes:  # only activations or the KV cache are quantised
        return None
    is_fp8 = all(scheme.get("type") == "float" and scheme.get("num_bits") == 8 for scheme in schemes)
    is_simulated = settings.get("format") in ("dense", "fakequant")  # stored unrounded, and rounded when run
    if is_fp8 and not is_simulated:
        return "fp8"
    return "compressed-tensors"


def _weight_schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """How each of a config's groups of layers has its weights quantised."""
    groups = settings.get("config_groups") or {}
    return [group["weights"] for group in groups.values() if isinstance(group, dict) and group.get("weights")]


def _declared_blocks(settings: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """The shapes of the blocks that one scale may cover."""
    blocks = []
    if settings.get("weight_block_size"):
        blocks.append(tuple(settings["weight_block_size"]))
    for scheme in _weight_schemes(settings):
        if scheme.get("block_structure"):
            blocks.append(tuple(scheme["block_structure"]))
        elif scheme.get("group_size"):
            blocks.append((1, scheme["group_size"]))
    return blocks or [_DEFAULT_BLOCK]


class Scale(NamedTuple):
    """A weight's scales, and how they are laid over it."""

    stored: StoredTensor
    grid: tuple[int, ...]  # their shape, with as many dimensions as the weight or with none
    block: tuple[int, ...] | None = None  # the rows and columns that each one covers. None if `grid` broadcasts.

    def apply(self, values: Tensor, read: Callable[[StoredTensor], Tensor] = StoredTensor.read) -> Tensor:
        """The weight that `values` [..., out, in] stand for, in fp32."""
        scales = read(self.stored).to(values.device)
        if self.stored.dtype in _EXPONENT_DTYPES:
            scales = torch.exp2(scales.view(torch.uint8).float() - 127)
        scales = scales.float().reshape(self.grid)
        if self.block is not None:
            block_rows, block_columns = self.block
            scales = scales.repeat_interleave(block_rows, -2).repeat_interleave(block_columns, -1)
            scales = scales[..., : values.shape[-2], : values.shape[-1]]  # the last blocks may be partial
        return values.float().mul_(scales)


def find_scale(weight: StoredTensor, tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> Scale | None:
    """The scale of a weight, or None for a plain one. Refuses a weight that is neither."""
    where = f"{weight.key} in {weight.shard}"
    is_fp8 = weight.dtype in FP8_DTYPES
    if not is_fp8 and weight.dtype not in FLOAT_DTYPES:
        scheme = name_scheme(settings) or "a method that its config does not name"
        raise InputError(
            f"{where} holds packed or integer weights ({weight.dtype}, quantised by {scheme}), "
            f"which draftline cannot read. {USE_PLAIN_OR_FP8}"
        )
    keys = [f"{weight.key}_scale_inv"]
    if is_fp8:
        module = weight.key.removesuffix(".weight")
        keys += [f"{weight.key}_scale", f"{module}.scale", f"{module}.qscale_weight"]
    for key in keys:
        if key in tensors:
            return _lay_over(weight, tensors[key], settings)
    if is_fp8:
        raise InputError(
            f"{where} is in FP8 but has no scale (weight_scale or weight_scale_inv). "
            "Check that the download is whole, or give the model's bf16 checkpoint."
        )
    return None


def _lay_over(weight: StoredTensor, stored: StoredTensor, settings: Mapping[str, Any]) -> Scale:
    """Tell from their shapes whether the scales are per tensor, per channel or per block."""
    grid = stored.shape
    if math.prod(grid) == 1:
        return Scale(stored, ())
    if len(weight.shape) >= 2:
        *stack, num_rows, num_columns = weight.shape  # experts may be stacked in one tensor
        if grid == weight.shape[:1]:  # [out], or one for each expert
            grid += (1,) * (len(weight.shape) - 1)
        elif not stack and grid[1::2] == (1, 1):  # modelopt's blocks
            grid = grid[::2]

        broadcast_grids = [(*stack, num_rows, 1)]
        if stack:  # some families store their experts as [experts, in, out]
            broadcast_grids += [(*stack, 1, 1), (*stack, 1, num_columns)]
        blocks = _declared_blocks(settings)
        if stored.dtype in _EXPONENT_DTYPES:
            blocks.append(_MICROSCALING_BLOCK)

        if grid in broadcast_grids:
            return Scale(stored, grid)
        for block in blocks:
            if grid == (*stack, math.ceil(num_rows / block[0]), math.ceil(num_columns / block[1])):
                return Scale(stored, grid, block)
    raise InputError(
        f"{stored.key} in {stored.shard} has shape {list(stored.shape)}, which fits its weight {list(weight.shape)} "
        "neither per tensor, per channel, nor by the config's block size. "
        "Check that config.json belongs to these weights, or give the model's bf16 checkpoint."
    )
