"""Merge a LoRA adapter (Hu et al., 2021) into single weights: W + scale · B A.

An adapter may also store whole tensors (`modules_to_save`, trained biases), which take the place of the base's.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.errors import InputError
from draftline.system.hub import MERGE_ADAPTER
from draftline.target.adapter import Adapter
from draftline.target.shards import StoredTensor, is_unused

_PEFT_PREFIX = "base_model.model."
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(?:\.weight)?")


class LowRankUpdate(NamedTuple):
    """What LoRA adds to one matrix."""

    a: StoredTensor  # [rank, in]
    b: StoredTensor  # [out, rank]
    scale: float
    is_transposed: bool  # the matrix is [in, out], as an embedding's and a Conv1D's are

    def add_to(self, weight: Tensor) -> Tensor:
        """The merged matrix, in fp32."""
        merged = weight.to(torch.float32, copy=True)
        a = self.a.read().to(merged)
        b = self.b.read().to(merged)
        if self.is_transposed:
            return merged.addmm_(a.T, b.T, alpha=self.scale)
        return merged.addmm_(b, a, alpha=self.scale)


@dataclass
class Change:
    """What an adapter does to one of the base's tensors."""

    replacement: StoredTensor | None = None
    update: LowRankUpdate | None = None


class BaseTensor(NamedTuple):
    """The tensor of the base that a name in the adapter stands for."""

    key: str
    shape: tuple[int, ...]
    is_transposed: bool


def list_names(adapter: Adapter) -> set[str]:
    """The parameters of the language model that an adapter changes, by the adapter's own names for them."""
    return {_parameter_name(key) for key in _used_keys(adapter)}


def find_changes(adapter: Adapter, find_base: Callable[[str], BaseTensor | None]) -> dict[str, Change]:
    """What an adapter does to each of the base's tensors, by the base's keys. Refuses all that has no place there."""
    if not adapter.tensors:
        raise InputError(f"The adapter {adapter.name} holds no tensors. Save it again with PEFT.")
    changes: dict[str, Change] = {}
    for key in _used_keys(adapter):
        factor = _FACTOR_KEY.fullmatch(key)
        if not factor and ("lora_" in key or "trainable_tokens" in key):
            raise adapter.refusal(f"the tensor {key}")
        base = find_base(_parameter_name(key))
        if base is None:
            raise _another_base(adapter, f"the target has no weight {_parameter_name(key)}")
        change = changes.setdefault(base.key, Change())
        if factor:
            change.update = _read_update(adapter, factor, base)
        else:
            change.replacement = _read_replacement(adapter, key, base)
    return changes


def _used_keys(adapter: Adapter) -> Collection[str]:
    """The adapter's keys, but for those of vision towers and the like."""
    return [key for key in sorted(adapter.tensors) if not is_unused(key.removeprefix(_PEFT_PREFIX), None)]


def _parameter_name(key: str) -> str:
    """The name of the parameter that an adapter's tensor changes."""
    name = key.removeprefix(_PEFT_PREFIX)
    if factor := _FACTOR_KEY.fullmatch(name):
        return f"{factor['module']}.weight"
    return name.replace(".base_layer.", ".")


def _read_update(adapter: Adapter, factor: re.Match[str], base: BaseTensor) -> LowRankUpdate:
    """The update that has the matched key as one of its two factors."""
    before = factor.string[: factor.start("factor")]
    after = factor.string[factor.end("factor") :]
    a = adapter.tensors.get(f"{before}A{after}")
    b = adapter.tensors.get(f"{before}B{after}")
    if a is None or b is None:
        raise InputError(f"The adapter {adapter.name} has {factor.string} without its other factor. Save it again.")

    module = factor["module"].removeprefix(_PEFT_PREFIX)
    rank = adapter.rank_of(module)
    if a.shape[:1] != (rank,) or b.shape[1:] != (rank,):
        raise InputError(
            f"The adapter {adapter.name} has factors {list(a.shape)} and {list(b.shape)} for {module}, but its config "
            f"gives rank {rank}. Check that adapter_config.json belongs to these weights."
        )
    is_transposed = base.is_transposed or bool(factor["embedding"])
    shape = (b.shape[0], *a.shape[1:])
    if is_transposed:
        shape = shape[::-1]
    _check_shape(adapter, module, shape, base)
    return LowRankUpdate(a, b, adapter.scale_of(module), is_transposed)


def _read_replacement(adapter: Adapter, key: str, base: BaseTensor) -> StoredTensor:
    replacement = adapter.tensors[key]
    _check_shape(adapter, _parameter_name(key), replacement.shape, base)
    return replacement


def _check_shape(adapter: Adapter, name: str, shape: tuple[int, ...], base: BaseTensor) -> None:
    if shape == base.shape:
        return
    difference = f"its {name} is {list(shape)}, and the target's is {list(base.shape)}"
    is_vocabulary_table = "embed" in name or "lm_head" in name
    if is_vocabulary_table and shape[1:] == base.shape[1:]:
        raise InputError(f"The adapter {adapter.name} changes the vocab size: {difference}. {MERGE_ADAPTER}")
    raise _another_base(adapter, difference)


def _another_base(adapter: Adapter, evidence: str) -> InputError:
    return InputError(
        f"The adapter {adapter.name} is for another base model: {evidence}. "
        f"Give --target the one that it was trained on ({adapter.base_name or 'which it does not name'})."
    )
