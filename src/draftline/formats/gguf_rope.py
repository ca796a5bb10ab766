"""RoPE scaling as llama.cpp reads it: linear and YaRN from keys, and Llama 3's from a tensor of divisors."""

import json
from typing import Any

import torch
from torch import Tensor

from draftline.drafter.model import Drafter
from draftline.drafter.rope_scaling import ORIGINAL_POSITIONS
from draftline.drafter.spec import DrafterSpec
from draftline.formats.gguf_file import GgufFile

DIVISORS = "rope_freqs.weight"

_DIVISOR_SETTINGS = "draftline.rope_scaling"  # what the divisors were made from, which only we read
_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    ORIGINAL_POSITIONS: "rope.scaling.original_context_length",
}


def needs_divisors(spec: DrafterSpec) -> bool:
    """Whether llama.cpp has no keys for the scaling of `spec`."""
    return spec.rope_scaling.get("rope_type") == "llama3"


def model_keys(spec: DrafterSpec) -> dict[str, Any]:
    """The keys that llama.cpp reads, without the model's prefix."""
    if needs_divisors(spec) or not spec.rope_scaling:
        return {}
    settings = spec.rope_scaling | {"factor": float(spec.rope_scaling["factor"])}
    return {_KEYS[name]: value for name, value in settings.items()}


def own_keys(spec: DrafterSpec) -> dict[str, str]:
    """The keys that `read_scaling` needs beside `model_keys`."""
    if not needs_divisors(spec):
        return {}
    return {_DIVISOR_SETTINGS: json.dumps(spec.rope_scaling)}


def divisors(drafter: Drafter) -> Tensor:
    """What each frequency of plain RoPE is divided by: [head size / 2], fp32."""
    spec = drafter.spec
    exponents = torch.arange(0, spec.head_dim, 2) / spec.head_dim
    return spec.rope_theta**-exponents / drafter.frequencies.cpu()


def read_scaling(file: GgufFile, keys: dict[str, Any]) -> dict[str, Any]:
    """The scaling of `file`, whose model's `keys` are given without their prefix."""
    if DIVISORS in file.shapes and _DIVISOR_SETTINGS in file.keys:
        return json.loads(file.keys[_DIVISOR_SETTINGS])
    return {name: keys[key] for name, key in _KEYS.items() if key in keys}
