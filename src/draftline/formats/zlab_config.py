"""A drafter's spec to and from the config.json of the z-lab layout.

That is a Qwen3 config with a `dflash_config` section. Most of the drafter's keys may stand in either place, and the
section wins. Where engines differ over a missing key, we read it as the `dflash` package does.
"""

from typing import Any

from draftline.drafter.arch import ARCHITECTURES
from draftline.drafter.spec import AttentionPattern, DrafterSpec, spread_taps

FORMAT_VERSION = 1

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")  # whose frequencies are fixed up to max_positions

# Settings that change the function in at least one engine, and the only value of each that we compute.
_FIXED = {
    "hidden_act": "silu",
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "partial_rotary_factor": 1,
    "use_gemma_norm": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
}


class Unsupported(Exception):
    """A config asks for a function that we do not compute. The message names the setting."""


def to_config(spec: DrafterSpec) -> dict[str, Any]:
    """Write a spec as a config. Some values stand twice, because engines look for them in different places."""
    window = next((pattern.window for pattern in spec.patterns if pattern.window), None)
    in_both = {"block_size": spec.block_size, "mask_token_id": spec.mask_token, "target_layer_ids": list(spec.taps)}
    config: dict[str, Any] = {
        "architectures": [spec.architecture.class_name],
        "model_type": "qwen3",
        "draftline_format_version": FORMAT_VERSION,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": len(spec.patterns),
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_key_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
        "attention_bias": spec.attention_bias,
        "vocab_size": spec.vocab_size,
        "tie_word_embeddings": False,
        "max_position_embeddings": spec.max_positions,
        "rope_theta": spec.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta, **spec.rope_scaling},
        "layer_types": [_SLIDING if pattern.window else _FULL for pattern in spec.patterns],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "num_target_layers": spec.num_target_layers,
        **in_both,
        "dflash_config": {
            **in_both,
            "input_embedding_scale": spec.embedding_scale,  # without it, llama.cpp assumes one for Gemma targets
        },
    }
    if spec.rope_scaling:  # transformers 4 knows only this name, and would rotate without the scaling
        config["rope_scaling"] = dict(config["rope_parameters"])
    # Only an initial checkpoint can be causal in its sliding layers alone, which a config without the keys means.
    causal = spec.patterns[0].causal
    if all(pattern.causal == causal for pattern in spec.patterns):
        config["is_causal"] = causal
        config["dflash_config"]["causal"] = causal
    # These two come only from other trainers' drafters.
    if spec.logit_scale != 1:
        config["logit_scale"] = spec.logit_scale  # vLLM's name
        config["dflash_config"]["output_multiplier"] = spec.logit_scale
    if spec.logit_cap:
        config["dflash_config"]["final_logit_softcapping"] = spec.logit_cap
    spec.architecture.extend_config(config)
    return config


def from_config(config: dict[str, Any]) -> DrafterSpec:
    """Read a config as a spec. A config that we did not write must also pass `check_supported`."""
    values = config | config.get("dflash_config", {})
    by_class_name = {architecture.class_name: architecture for architecture in ARCHITECTURES.values()}
    architecture = by_class_name[config["architectures"][0]]
    taps = values.get("target_layer_ids") or spread_taps(values["num_target_layers"], config["num_hidden_layers"])
    rope_scaling = _read_rope(config)
    rope_theta = rope_scaling.pop("rope_theta")
    if rope_scaling["rope_type"] == "default":
        rope_scaling = {}
    return DrafterSpec(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_heads=config["num_attention_heads"],
        num_key_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_dim=config.get("head_dim", 128),
        vocab_size=config["vocab_size"],
        patterns=_read_patterns(config),
        block_size=values.get("block_size", 16),
        taps=tuple(taps),
        num_target_layers=values.get("num_target_layers", 0),
        mask_token=int(values["mask_token_id"]),
        rope_theta=float(rope_theta),
        max_positions=config.get("max_position_embeddings", 32768),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        architecture=architecture.from_config(values),
        rope_scaling=rope_scaling,
        attention_bias=config.get("attention_bias", False),
        embedding_scale=values.get("input_embedding_scale", 1.0),
        logit_scale=values.get("output_multiplier", config.get("logit_scale") or 1.0),  # the latter is vLLM's name
        logit_cap=values.get("final_logit_softcapping"),
    )


def check_supported(config: dict[str, Any], spec: DrafterSpec) -> None:
    """Raise `Unsupported` if `config` has a setting that changes the function and that its `spec` does not hold."""
    section = config.get("dflash_config", {})
    rope = _read_rope(config)
    fixed = _FIXED | {
        "sample_from_anchor": spec.architecture.first_draft_slot == 0,
        "rotary_dim": spec.head_dim,
        "target_hidden_size": spec.hidden_size,
        "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in spec.taps],  # vLLM prefers these to target_layer_ids
    }
    for settings in (config, section, rope):
        for key, value in fixed.items():
            if settings.get(key) not in (None, value):
                raise Unsupported(f"{key} = {settings[key]}")
    if rope["rope_type"] not in _ROPE_TYPES:
        raise Unsupported(f"rope_type = {rope['rope_type']}")
    for key in _ROPE_KEYS:
        if section.get(key) and _read_rope(_with_rope_setting(config, key, section[key])) != rope:
            raise Unsupported(f"a {key} in dflash_config that differs from its top level's")
    for layer_type in _layer_types(config):
        if layer_type not in (_SLIDING, _FULL):
            raise Unsupported(f"layer_types with {layer_type}")


def _with_rope_setting(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """`config` as it would be if one of `_ROPE_KEYS` overrode the others."""
    rope = _read_rope(config)
    if key == "rope_theta":
        return config | {"rope_scaling": rope | {"rope_theta": value}}
    return config | {"rope_scaling": value, "rope_theta": rope["rope_theta"]}


def _read_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings that all layers share, as a new flat dict that has `rope_type` and `rope_theta`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # transformers prefers the older name
    stored = config.get(key) or {}
    if not any(isinstance(value, dict) for value in stored.values()):
        return _complete_rope(stored, config)
    by_layer = [_complete_rope(stored[layer_type], config) for layer_type in _layer_types(config)]
    if any(rope != by_layer[0] for rope in by_layer):
        raise Unsupported(f"{key} that differ by layer type")
    return by_layer[0]


def _complete_rope(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(stored)
    older_type = rope.pop("type", "default")
    rope.setdefault("rope_type", older_type)
    rope.setdefault("rope_theta", config.get("rope_theta", 10000))
    return rope


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Each layer's type, as listed or else as `Qwen3Config` derives it."""
    if config.get("layer_types"):
        return config["layer_types"]
    num_layers = config["num_hidden_layers"]
    num_full = num_layers
    if config.get("use_sliding_window"):
        num_full = min(num_layers, config.get("max_window_layers", 28))
    return [_FULL] * num_full + [_SLIDING] * (num_layers - num_full)


def _read_patterns(config: dict[str, Any]) -> tuple[AttentionPattern, ...]:
    """Each layer's window and causality. Unless a key says otherwise, only layers of the sliding type are causal."""
    values = config | config.get("dflash_config", {})
    window = None
    if config.get("use_sliding_window"):
        window = config.get("sliding_window", 4096)
    if values.get("use_swa") or window is None:
        window = values.get("swa_window_size", window)
    causal = config.get("is_causal")
    if causal is None:
        causal = values.get("causal")

    layer_types = _layer_types(config)
    if values.get("use_swa") and _SLIDING not in layer_types:  # as in vLLM, it then gives every layer the window
        return (AttentionPattern(window, bool(causal)),) * len(layer_types)
    patterns = []
    for layer_type in layer_types:
        layer_window = window if layer_type == _SLIDING else None
        if causal is None:
            patterns.append(AttentionPattern(layer_window, bool(layer_window)))
        else:
            patterns.append(AttentionPattern(layer_window, causal))
    return tuple(patterns)
