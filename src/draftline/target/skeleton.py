"""The structure of a target's transformers model, known without its weights: its class, its decoder and its names."""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from draftline.errors import InputError
from draftline.target.source import Source


def auto_class(source: Source) -> Any:
    """The auto class that loads a target. Some vision-language models have no causal LM class, and load whole."""
    config_class = type(source.config)
    if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING and config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def skeleton(source: Source) -> Any:
    """The transformers model with no storage behind its tensors."""
    try:
        with torch.device("meta"):
            return auto_class(source).from_config(source.config, trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise InputError(
            f"transformers has no causal language model for {source.name} (type {source.config.model_type}). "
            "Give a model that AutoModelForCausalLM or AutoModelForImageTextToText loads."
        ) from error


def find_decoder(model: Any) -> Any:
    """The module that turns tokens into final hidden states: no head, and no vision tower."""
    decoder = model.get_decoder()
    if decoder is not model:
        return decoder
    # Llama 4 answers with itself.
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


def decoder_layers(model: Any) -> nn.ModuleList:
    """The language model's stack of layers."""
    num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in find_decoder(model).modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise InputError(
        f"Cannot find the decoder layers of {type(model).__name__}. Use a target with a plain layer stack."
    )


def find_final_norm(model: Any) -> nn.Module | None:
    """The norm before the head: the decoder's first after its layers, or else its last before them."""
    layers = decoder_layers(model)
    norm = None
    is_past_layers = False
    for child in find_decoder(model).children():
        if child is layers:
            is_past_layers = True
        elif "norm" in type(child).__name__.lower():
            norm = child
            if is_past_layers:
                break
    return norm


class KeyMapping:
    """How transformers turns a checkpoint's keys into the names of one model's parameters."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._state = model.state_dict()

    def rename(self, key: str) -> str:
        """The model's name for a stored key. Tensors that it would fuse, such as experts, keep a name each."""
        name, _ = rename_source_key(key, self._renamings, [], self._prefix, self._state)
        if name not in self._state and key in self._state:
            return key
        return name

    def is_rearranged(self, key: str) -> bool:
        """Whether the parameter of this name holds the stored numbers in another order."""
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self._state)
        return pattern is not None and name == self.rename(key)
