"""Read single weights from a target's shards, straight to the device, and with their FP8 scales applied."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from draftline.errors import InputError
from draftline.target.quantisation import find_scale
from draftline.target.shards import StoredTensor
from draftline.target.source import Source

# What a wrapper or an older layout may have put before the names of the decoder's parameters.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.", "language_model.model.")


class SharedWeights(NamedTuple):
    """What a drafter uses of its target, on the host. A tied embedding and head are one tensor."""

    embedding: Tensor  # [vocab size, hidden]
    head: Tensor  # [vocab size, hidden]
    final_norm: nn.Module = nn.Identity()
    # From the head's output to the target's logits, in place. None if they are the same.
    logit_transform: Callable[[Tensor], Tensor] | None = None


class Weights:
    """A target's weights, by the names that its transformers model gives them."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tensors = source.tensors

    def find(self, name: str) -> StoredTensor | None:
        """The stored tensor of the parameter `name`, under whichever prefix it has."""
        if name in self.tensors:
            return self.tensors[name]
        inner_name = name
        if name.count(".") > 1:
            inner_name = name.split(".", 1)[1]
        for prefix in _PREFIXES:
            if prefix + inner_name in self.tensors:
                return self.tensors[prefix + inner_name]
        return None

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The parameter `name`, dequantised if it is stored in FP8."""
        stored = self.find(name)
        if stored is None:
            raise InputError(f"The target {self.source.name} has no weight {name}. Check that its download is whole.")
        scale = find_scale(stored, self.tensors, self.source.quantisation_config)
        values = stored.read().to(device)
        if scale is not None:
            values = scale.apply(values)
        return values.to(dtype)

    def shared_names(self, model: Any) -> tuple[str, str]:
        """The names of the embedding and of the head in the skeleton `model`. They are equal if the head is tied."""
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        is_tied = head.weight is embedding.weight or getattr(self.source.config, "tie_word_embeddings", False)
        if is_tied and self.find(names[head]) is None:
            return names[embedding], names[embedding]
        return names[embedding], names[head]

    def read_shared(self, dtype: torch.dtype) -> SharedWeights:
        """The embedding, the final norm and the head."""
        model = skeleton(self.source)
        host = torch.device("cpu")
        embedding_name, head_name = self.shared_names(model)
        embedding = self.read(embedding_name, host, dtype)
        head = embedding
        if head_name != embedding_name:
            head = self.read(head_name, host, dtype)
        return SharedWeights(embedding, head, self._final_norm(model, host, dtype), _logit_transform(self.source.text))

    def _final_norm(self, model: Any, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """The norm before the head, as the model's own class, which knows whether it multiplies by w or by 1 + w."""
        norms = [module for module in model.get_decoder().children() if "norm" in type(module).__name__.lower()]
        if not norms:
            return nn.Identity()
        norm = norms[-1]
        name = next(name for name, module in model.named_modules() if module is norm)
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


def skeleton(source: Source) -> Any:
    """The transformers model with no storage behind its tensors."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(source.config, trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise InputError(
            f"transformers has no causal language model for {source.name} (type {source.config.model_type}). "
            "Give a model that AutoModelForCausalLM loads."
        ) from error
