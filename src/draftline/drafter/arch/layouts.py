"""What an architecture says about the GGUF and speculators formats, beyond what the backbone needs there."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

Tensors = dict[str, Tensor]


class GgufLayout(NamedTuple):
    """How llama.cpp wants an architecture's own settings and tensors."""

    keys: Mapping[str, int | float | bool] = {}  # by their whole names; written as uint32, float32 and bool
    # From a tensor's z-lab name, or from its module's, to llama.cpp's. "{layer}" stands for each backbone layer.
    names: Mapping[str, str] = {}
    float32: tuple[str, ...] = ()  # z-lab name prefixes of the matrices that must be fp32, as all other shapes are
    # For tensors that differ in more than their names. Both take and return all tensors, under names before `names`.
    pack: Callable[[Tensors], Tensors] = dict
    unpack: Callable[[Tensors], Tensors] = dict  # it must restore the function, and need not restore the values
    refusal: str | None = None  # why llama.cpp cannot serve these sizes


class SpeculatorsLayout(NamedTuple):
    """How the speculators library wants an architecture's own settings. Tensors keep their z-lab names."""

    class_name: str  # under "architectures"
    keys: Mapping[str, Any] = {}  # for the top level of the config
