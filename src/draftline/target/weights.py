"""Read single weights from a target's shards, straight to the device, with FP8 scales and an adapter applied."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from draftline.errors import InputError
from draftline.target import lora
from draftline.target.adapter import Adapter
from draftline.target.quantisation import find_scale
from draftline.target.shards import DECODER_PREFIXES, StoredTensor
from draftline.target.skeleton import KeyMapping, find_final_norm, skeleton
from draftline.target.source import Source

# transformers stacks all of a layer's experts in two parameters. Most checkpoints store these parts of each one apart.
_EXPERT_PARTS = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}


class SharedWeights(NamedTuple):
    """What a drafter uses of its target, on the host. A tied embedding and head are one tensor."""

    embedding: Tensor  # [vocab size, hidden]
    head: Tensor  # [vocab size, hidden]
    final_norm: nn.Module = nn.Identity()
    # From the head's output to the target's logits, in place. None if they are the same.
    logit_transform: Callable[[Tensor], Tensor] | None = None


class Weights:
    """A target's weights, by the names that its transformers model gives them. Creating it reads only headers."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tensors = dict(source.tensors)
        self.model = skeleton(source)
        self._mapping = KeyMapping(self.model)
        self._keys = {self._mapping.rename(key): key for key in self.tensors}  # by the model's names
        self._module_names = {module: name for name, module in self.model.named_modules()}
        self._embedding_name = self._weight_name(self.model.get_input_embeddings())
        self._head_name = self._weight_name(self.model.get_output_embeddings())

        self.is_untied = False  # whether an adapter has made two tensors of a tied embedding and head
        self.changes: dict[str, lora.Change] = {}  # by the keys of `tensors`
        if source.adapter is not None:
            self._attach(source.adapter)

    def find(self, name: str) -> StoredTensor | None:
        """The stored tensor of the parameter `name`."""
        key = self._find_key(name)
        if key is None:
            return None
        return self.tensors[key]

    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that the checkpoint must hold, by the name that `find` takes."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, parameter in self.model.state_dict().items():
            if parts := self._list_expert_parts(name):
                num_experts, num_rows, num_columns = parameter.shape
                shapes |= dict.fromkeys(parts, (num_experts * num_rows // len(parts), num_columns))
            else:
                shapes[name] = tuple(parameter.shape)
        return shapes

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The parameter `name`, dequantised if it is stored in FP8, and with the adapter merged in."""
        if parts := self._list_expert_parts(name):
            stacked = torch.empty_like(self.model.get_parameter(name), device=device, dtype=dtype)
            self._read_parts(parts, stacked.flatten(0, 1))
            return stacked
        return self.read_key(self._require_key(name), device).to(dtype)

    def read_key(
        self, key: str, device: torch.device, read: Callable[[StoredTensor], Tensor] = StoredTensor.read
    ) -> Tensor:
        """What `read` gives for a key of `tensors`, before it is rounded to another dtype."""
        change = self.changes.get(key, lora.Change())
        if change.replacement is not None:
            values = change.replacement.read().to(device)
        else:
            stored = self.tensors[key]
            scale = find_scale(stored, self.tensors, self.source.quantisation_config)
            values = read(stored).to(device)
            if scale is not None:
                values = scale.apply(values, read)
        if change.update is not None:
            values = change.update.add_to(values)
        return values

    def shared_names(self) -> tuple[str, str]:
        """The names of the embedding and of the head. They are equal if the head is tied."""
        if self._is_tied() and self.find(self._head_name) is None:
            return self._embedding_name, self._embedding_name
        return self._embedding_name, self._head_name

    def read_shared(self, dtype: torch.dtype) -> SharedWeights:
        """The embedding, the final norm and the head."""
        host = torch.device("cpu")
        embedding_name, head_name = self.shared_names()
        embedding = self.read(embedding_name, host, dtype)
        head = embedding
        if head_name != embedding_name:
            head = self.read(head_name, host, dtype)
        return SharedWeights(embedding, head, self._final_norm(host, dtype), _logit_transform(self.source.text))

    def _list_expert_parts(self, name: str) -> list[str]:
        """The matrices that make up the parameter `name`, in the order of its rows, if it is not stored whole."""
        projections = _EXPERT_PARTS.get(".".join(name.split(".")[-2:]))
        if projections is None or self._find_key(name) is not None:
            return []
        module, _, _ = name.rpartition(".")
        experts = range(len(self.model.get_parameter(name)))
        return [f"{module}.{expert}.{projection}.weight" for expert in experts for projection in projections]

    def _read_parts(self, names: list[str], out: Tensor) -> None:
        """Fill `out` with these matrices, one below the other.

        Their shards stay open meanwhile. Opening one parses its header, and that for each expert would take minutes.
        """
        with ExitStack() as stack:
            files = {}

            def read(stored: StoredTensor) -> Tensor:
                if stored.shard not in files:
                    files[stored.shard] = stack.enter_context(safe_open(stored.shard, "pt"))
                return files[stored.shard].get_tensor(stored.key)

            for name, rows in zip(names, out.chunk(len(names)), strict=True):
                rows.copy_(self.read_key(self._require_key(name), out.device, read))

    def _require_key(self, name: str) -> str:
        key = self._find_key(name)
        if key is None:
            raise InputError(f"The target {self.source.name} has no weight {name}. Check that its download is whole.")
        return key

    def _weight_name(self, module: nn.Module) -> str:
        return f"{self._module_names[module]}.weight"

    def _is_tied(self) -> bool:
        is_shared = self.model.get_output_embeddings().weight is self.model.get_input_embeddings().weight
        return is_shared or getattr(self.source.config, "tie_word_embeddings", False)

    def _find_key(self, name: str) -> str | None:
        """The key in `tensors` of a parameter, which may be named as in another layout of the same model."""
        for candidate in (name, self._mapping.rename(name)):
            if candidate in self._keys:
                return self._keys[candidate]
        # Engines also read a decoder that has been taken out of its wrapper, or put into one.
        inner_name = name
        if name.count(".") > 1:
            inner_name = name.split(".", 1)[1]
        for prefix in DECODER_PREFIXES:
            if prefix + inner_name in self.tensors:
                return prefix + inner_name
        return None

    def _attach(self, adapter: Adapter) -> None:
        """Find what the adapter does to each tensor."""
        if self._is_tied():
            self._untie_if_changed(adapter)
        # PEFT too goes by the layer's class, whatever `fan_in_fan_out` says.
        convolutions = [module for module in self.model.modules() if isinstance(module, Conv1D)]
        transposed_keys = {self._find_key(self._weight_name(module)) for module in convolutions}

        def find_base(name: str) -> lora.BaseTensor | None:
            key = self._find_key(name)
            if key is None:
                return None
            if self._mapping.is_rearranged(key):
                raise adapter.refusal(f"an update of {name}, stored in another order than it was trained in")
            return lora.BaseTensor(key, self.tensors[key].shape, key in transposed_keys)

        self.changes = lora.find_changes(adapter, find_base)

    def _untie_if_changed(self, adapter: Adapter) -> None:
        """Give a tied head a key of its own: as it is trained and served, an adapter changes each of the two alone."""
        embedding_key = self._find_key(self._embedding_name)
        head_key = self._find_key(self._head_name)
        names = lora.list_names(adapter)
        changes_embedding = any(self._find_key(name) == embedding_key for name in names if self.find(name))
        changes_head = any(self._mapping.rename(name) == self._head_name for name in names)
        if changes_embedding != changes_head and adapter.settings.get("ensure_weight_tying"):
            raise adapter.refusal("ensure_weight_tying with weights for only one of the embedding and the head")
        self.is_untied = changes_embedding or changes_head
        if self.is_untied and head_key is None and embedding_key is not None:
            self.tensors[self._head_name] = self.tensors[embedding_key]
            self._keys[self._head_name] = self._head_name

    def _final_norm(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """The norm before the head, as the model's own class, which knows whether it multiplies by w or by 1 + w."""
        empty_norm = find_final_norm(self.model)
        if empty_norm is None:
            return nn.Identity()
        name = self._module_names[empty_norm]
        norm = copy.deepcopy(empty_norm)
        state = {key: self.read(f"{name}.{key}", device, dtype) for key in norm.state_dict()}
        norm.load_state_dict(state, assign=True)
        return norm


def _logit_transform(config: Any) -> Callable[[Tensor], Tensor] | None:
    """The scale and soft cap that a target applies to its logits, if any.

    They keep the logits' order, and engines leave them off a drafter's. Only a teacher's logits need them.
    """
    multiplier = getattr(config, "logit_scale", None) or 1
    divisor = getattr(config, "logits_scaling", None) or 1
    scale = multiplier / divisor
    cap = getattr(config, "final_logit_softcapping", None)
    if cap:
        return lambda logits: logits.mul_(scale / cap).tanh_().mul_(cap)
    if scale != 1:
        return lambda logits: logits.mul_(scale)
    return None
