"""Start from an existing drafter, such as the public one of the model that the target was fine-tuned from."""

from dataclasses import replace

import torch
from torch import Tensor

from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.formats import zlab
from draftline.target.source import Source


def read_initial_spec(name: str, source: Source) -> DrafterSpec:
    spec = zlab.read_spec(name)
    zlab.check_fit(spec, source)
    for key, is_used in (
        ("attention_bias", spec.attention_bias),
        ("output_multiplier", spec.logit_scale != 1),
        ("final_logit_softcapping", spec.logit_cap),
        ("target_layer_ids", list(spec.taps) != sorted(set(spec.taps) - {source.text.num_hidden_layers - 1})),
    ):
        if is_used:
            raise InputError(
                f"Engines disagree on what the {key} of {name} means, so draftline does not train it. "
                "Leave --init-from out."
            )
    return replace(spec, num_target_layers=source.text.num_hidden_layers)


def read_initial_weights(name: str) -> dict[str, Tensor]:
    """A reduced vocabulary is left behind: its head is a part of the target's, and we train on the whole."""
    return zlab.load(name, torch.device("cpu"), torch.float32, whole_vocabulary=True).state_dict()
