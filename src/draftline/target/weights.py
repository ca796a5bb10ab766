"""Read single tensors from a target's safetensors shards, straight to the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM

from draftline.errors import InputError
from draftline.target.source import Source


class SharedWeights(NamedTuple):
    """What a drafter uses of its target, on the host. A tied embedding and head are one tensor."""

    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor
    final_norm: torch.nn.Module = torch.nn.Identity()
    logit_transform: Callable[[Tensor], Tensor] | None = (
        None  # from the head's output to the target's logits, if they differ
    )


class Weights:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.shard_of = {}
        for shard in source.shards:
            try:
                with safe_open(shard, "pt") as file:
                    self.shard_of.update(dict.fromkeys(file.keys(), shard))
            except SafetensorError as error:
                raise InputError(f"{shard} is damaged ({error}). Download it again.") from error

    def find(self, name: str) -> str | None:
        """The stored name of a language model's parameter, which a wrapper or an older layout may have prefixed."""
        inner = name.split(".", 1)[1] if name.count(".") > 1 else name
        prefixes = ("", "model.", "model.language_model.", "language_model.", "language_model.model.")
        return next((key for key in (name, *(prefix + inner for prefix in prefixes)) if key in self.shard_of), None)

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """An FP8 matrix comes multiplied by its block scales."""
        tensor = self._stored(name).to(device)
        if self.find(f"{name}_scale_inv") is None:
            return tensor.to(dtype)
        scales = self._stored(f"{name}_scale_inv").to(device).float()
        if scales.numel() > 1:
            height, width = self.source.config.quantization_config.get("weight_block_size") or (128, 128)
            scales = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(tensor), : tensor.shape[1]]
        return tensor.float().mul_(scales).to(dtype)

    def _stored(self, name: str) -> Tensor:
        key = self.find(name)
        if key is None:
            raise InputError(f"The target {self.source.name} has no weight {name}. Check that its download is whole.")
        # Opened for each tensor, so that the mapped pages do not add up in this process.
        with safe_open(self.shard_of[key], "pt") as file:
            return file.get_tensor(key)

    def shared_names(self, model: Any) -> tuple[str, str]:
        """Of the embedding and the head, given the skeleton. They are equal if the head is tied."""
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = head.weight is embedding.weight or getattr(self.source.config, "tie_word_embeddings", False)
        return names[embedding], names[embedding if is_tied and self.find(names[head]) is None else head]

    def read_shared(self, dtype: torch.dtype) -> SharedWeights:
        model, cpu = skeleton(self.source), torch.device("cpu")
        embedding, head = self.shared_names(model)
        tensors = {name: self.read(name, cpu, dtype) for name in {embedding, head}}
        return SharedWeights(
            tensors[embedding], tensors[head], self._final_norm(model, cpu, dtype), _logit_transform(self.source.text)
        )

    def _final_norm(self, model: Any, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        """As the model's own class, which knows whether it multiplies by w or by 1 + w."""
        norms = [module for module in model.get_decoder().children() if "norm" in type(module).__name__.lower()]
        if not norms:
            return torch.nn.Identity()
        name = next(name for name, module in model.named_modules() if module is norms[-1])
        stored = {key: self.read(f"{name}.{key}", device, dtype) for key in norms[-1].state_dict()}
        norms[-1].load_state_dict(stored, assign=True)
        return norms[-1]


def _logit_transform(config: Any) -> Callable[[Tensor], Tensor] | None:
    """A scale or a cap keeps the logits' order, and engines leave it off a drafter's. Only a teacher's needs it."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        return lambda logits: logits.mul_(scale / cap).tanh_().mul_(cap)
    return None if scale == 1 else lambda logits: logits.mul_(scale)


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
