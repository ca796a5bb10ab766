"""How many bytes each of a target's weights takes as it is stored, from the config alone.

A quantised matrix costs its values, and a scale and perhaps a zero point for each group of them. Embeddings, norms,
routers, convolutions, vision towers and whatever the config exempts stay in the checkpoint's dtype.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from draftline.target.shards import DECODER_PREFIXES, is_unused
from draftline.target.source import Source

_EXEMPTION_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")


class _Format(NamedTuple):
    """How the matrices of one scheme are stored."""

    bits: float
    group_bits: float  # of a group's scale and zero point
    group_size: int | None  # None is a whole row
    modules: re.Pattern[str] | None = None  # which ones it is for; None is all

    def bits_per_weight(self, row_length: int) -> float:
        return self.bits + self.group_bits / (self.group_size or row_length)


_NVFP4 = _Format(bits=4, group_bits=8, group_size=16)
_MXFP4 = _Format(bits=4, group_bits=8, group_size=32)
_MXFP8 = _Format(bits=8, group_bits=8, group_size=32)
_EIGHT_BITS = _Format(bits=8, group_bits=32, group_size=None)


def stored_sizes(source: Source, model: Any) -> dict[Tensor, float]:
    """The bytes that each parameter of the skeleton `model` takes in the checkpoint, its scales included."""
    dtype = source.config.dtype or source.text.dtype
    plain_bytes = getattr(dtype, "itemsize", 2)
    sizes = {parameter: float(parameter.numel() * plain_bytes) for parameter in model.parameters()}
    if source.quantisation is None:
        return sizes

    settings = source.quantisation_config
    formats = _read_formats(settings)
    exempt = _compile_names(name for key in _EXEMPTION_KEYS for name in settings.get(key) or ())
    for name, matrix in _list_matrices(model, with_head=bool(settings.get("lm_head"))).items():
        spellings = _spell(name)
        if any(exempt.search(spelling) for spelling in spellings):
            continue
        for format_ in formats:
            if format_.modules is None or any(format_.modules.search(spelling) for spelling in spellings):
                sizes[matrix] = matrix.numel() * format_.bits_per_weight(matrix.shape[-1]) / 8
                break
    return sizes


def _list_matrices(model: Any, with_head: bool) -> dict[str, Tensor]:
    """What a quantiser takes on, by module name: the language model's linear layers and stacked experts."""
    matrices = {}
    for name, module in model.named_modules():
        if is_unused(f"{name}.", None) or (module is model.get_output_embeddings() and not with_head):
            continue
        if isinstance(module, nn.Linear):
            matrices[name] = module.weight
        elif name.endswith("experts"):
            for part, parameter in module.named_parameters(recurse=False):
                if parameter.ndim == 3:  # named as the first expert would be if they were stored apart
                    matrices[f"{name}.0.{part.replace('gate_up', 'up')}"] = parameter
    return matrices


def _spell(name: str) -> list[str]:
    """The names that a quantiser may have known a module by."""
    _, separator, rest = name.partition("layers.")
    if not separator:
        return [name]
    return [f"{prefix}layers.{rest}" for prefix in (*DECODER_PREFIXES, "backbone.")]


def _compile_names(entries: Iterable[str]) -> re.Pattern[str]:
    """One pattern for a config's list of modules. An entry is "re:" and an expression, or parts of a name with `*`."""
    expressions = []
    names = ["(?!)"]  # matches nothing, for an empty list
    for entry in entries:
        if entry.startswith("re:"):
            expressions.append(f"^(?:{entry.removeprefix('re:')})")
        else:
            names.append(re.escape(entry).replace(r"\*", ".*"))
    expressions.append(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.|$)")
    return re.compile("|".join(expressions))


def _read_formats(settings: Mapping[str, Any]) -> list[_Format]:
    """A quantisation config's formats. A matrix is in the first one that is for it."""
    groups = settings.get("config_groups") or {}
    formats = [_read_group(group) for group in groups.values() if isinstance(group, dict) and group.get("weights")]
    if not formats:
        return [_read_method(settings)]
    return sorted(formats, key=lambda format_: format_.modules is None)


def _read_group(group: Mapping[str, Any]) -> _Format:
    """One of the `config_groups` that compressed-tensors and modelopt write."""
    weights = group["weights"]
    bits = weights.get("num_bits", 8)
    group_size = _group_size(weights.get("group_size"), weights.get("block_structure"))
    group_bits = 16
    if weights.get("type") == "float" and bits == 4:
        group_bits = 8
    if not weights.get("symmetric", True):
        group_bits += bits
    targets = group.get("targets") or ["Linear"]
    if "Linear" in targets:
        return _Format(bits, group_bits, group_size)
    return _Format(bits, group_bits, group_size, _compile_names(targets))


def _read_method(settings: Mapping[str, Any]) -> _Format:
    """The format of a config that has one for all its layers."""
    method = str(settings.get("quant_algo") or settings.get("quant_method")).lower()
    if "mxfp4" in method:
        return _MXFP4
    if "mxfp8" in method:
        return _MXFP8
    if "fp4" in method:
        return _NVFP4
    if "fp8" in method:
        return _EIGHT_BITS._replace(group_size=_group_size(None, settings.get("weight_block_size")))
    if settings.get("load_in_8bit") or "int8" in method or "w8" in method:
        return _EIGHT_BITS
    if method == "bitsandbytes":
        scale_bits = 8 if settings.get("bnb_4bit_use_double_quant") else 32
        return _Format(4, scale_bits, 64)
    # AWQ, GPTQ and their kin: a 16-bit scale and a packed zero point.
    bits = settings.get("bits") or settings.get("w_bit") or 4
    return _Format(bits, 16 + bits, _group_size(settings.get("group_size", 128), None))


def _group_size(size: int | None, block: list[int] | None) -> int | None:
    """How many weights share a scale. A config says None or -1 for a whole row."""
    if block:
        return block[0] * block[1]
    if size and size > 0:
        return size
    return None
