"""The layout of the speculators library. Its tensors have z-lab's names, so only its config needs translating."""

from typing import Any

from draftline.drafter.arch import ARCHITECTURES

_DEFAULTS = {"block_size": 8, "sliding_window_non_causal": False}


def recognises(config: dict[str, Any]) -> bool:
    return "speculators_model_type" in config


def to_zlab_config(config: dict[str, Any]) -> dict[str, Any]:
    """The z-lab config of the function that the speculators library trains."""
    model_type = config["speculators_model_type"]
    if model_type not in ARCHITECTURES:
        return {"architectures": [model_type]}  # for the reader to refuse by that name
    architecture = ARCHITECTURES[model_type]
    backbone = config["transformer_layer_config"]

    # Every outer key is carried over, so that one that changes the function is applied or refused as in z-lab's.
    section = {**_DEFAULTS, **architecture.speculators_defaults, **config}
    section["target_layer_ids"] = [layer - 1 for layer in config["aux_hidden_state_layer_ids"]]
    return backbone | {
        "architectures": [architecture.class_name],
        "dflash_config": section,
        "use_sliding_window": bool(backbone.get("sliding_window")),
        "is_causal": False if section["sliding_window_non_causal"] else None,  # None: only sliding layers are causal
    }
