"""The z-lab file layout, which dflash, vLLM, SGLang and llama.cpp read: config.json and model.safetensors."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftline.drafter.model import Drafter
from draftline.drafter.spec import AttentionPattern, Dflash2, DrafterSpec, spread_taps
from draftline.errors import InputError
from draftline.system.files import check_version, new_folder, write_json
from draftline.system.hub import locate
from draftline.target.source import Source

FORMAT_VERSION = 1
_ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel")

# Our modules within a layer, and the parts that each is stored as.
_STORED_AS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "output": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}

# Extensions by single engines that change the function, and the only value of each that we compute.
_FIXED = {
    "hidden_act": "silu",
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "sample_from_anchor": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
}


def stored_tensors(drafter: Drafter) -> dict[str, Tensor]:
    """Views of a drafter's parameters, under the names that files use."""
    stored = {}
    for name, tensor in drafter.state_dict().items():
        if not name.startswith("layers.") or "_conv." in name:
            stored[name] = tensor
            continue
        _, number, module, kind = name.split(".")
        parts = _STORED_AS[module]
        views = tensor.split(list(drafter.spec.qkv_sizes)) if module == "qkv" else tensor.chunk(len(parts))
        stored |= {f"layers.{number}.{part}.{kind}": view for part, view in zip(parts, views, strict=True)}
    return stored


def to_config(spec: DrafterSpec) -> dict[str, Any]:
    """Some values stand twice, because engines look for them in different places."""
    # Only a seed can be causal in its sliding layers alone, which is what a config without the key means.
    causal = spec.patterns[0].causal if len({pattern.causal for pattern in spec.patterns}) == 1 else None
    window = next((pattern.window for pattern in spec.patterns if pattern.window), None)
    shared = {"block_size": spec.block_size, "mask_token_id": spec.mask_token, "target_layer_ids": list(spec.taps)}
    return {
        "architectures": [_ARCHITECTURES[bool(spec.dflash2)]],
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
        "layer_types": ["sliding_attention" if pattern.window else "full_attention" for pattern in spec.patterns],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        **({} if causal is None else {"is_causal": causal}),
        "num_target_layers": spec.num_target_layers,
        **shared,
        "dflash_config": {
            **shared,
            **({} if causal is None else {"causal": causal}),
            **(spec.dflash2._asdict() if spec.dflash2 else {}),
            "input_embedding_scale": spec.embedding_scale,  # without it, llama.cpp assumes one for Gemma targets
        },
    }


def from_config(config: dict[str, Any]) -> DrafterSpec:
    """Where engines differ over a missing key, we read it as the `dflash` package does."""
    values = config | config.get("dflash_config", {})
    num_layers, is_dflash2 = config["num_hidden_layers"], config["architectures"][0] == _ARCHITECTURES[1]
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    if values.get("use_swa") or window is None:
        window = values.get("swa_window_size", window)
    first_sliding = 0 if values.get("use_swa") else config.get("max_window_layers", 28)
    kinds = config.get("layer_types")
    slides = (
        [kind == "sliding_attention" for kind in kinds] if kinds else [n >= first_sliding for n in range(num_layers)]
    )
    causal = config.get("is_causal", values.get("causal"))
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope_theta = rope.pop("rope_theta", config.get("rope_theta", 10000))
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    return DrafterSpec(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_heads=config["num_attention_heads"],
        num_key_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_dim=config.get("head_dim", 128),
        vocab_size=config["vocab_size"],
        patterns=tuple(
            AttentionPattern(window if s else None, bool(s and window) if causal is None else causal) for s in slides
        ),
        block_size=values.get("block_size", 16),
        taps=tuple(values.get("target_layer_ids") or spread_taps(values["num_target_layers"], num_layers)),
        num_target_layers=values.get("num_target_layers", 0),
        mask_token=int(values["mask_token_id"]),
        rope_theta=float(rope_theta),
        max_positions=config.get("max_position_embeddings", 32768),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        dflash2=Dflash2(*(values[key] for key in Dflash2._fields)) if is_dflash2 else None,
        rope_scaling={} if rope_type == "default" else {"rope_type": rope_type, **rope},
        attention_bias=config.get("attention_bias", False),
        embedding_scale=values.get("input_embedding_scale", 1.0),
        logit_scale=values.get("output_multiplier", 1.0),
        logit_cap=values.get("final_logit_softcapping"),
    )


def _from_speculators(config: dict[str, Any]) -> dict[str, Any]:
    """The z-lab config of the function that the speculators library trains. Its tensors have the same names."""
    kind = config["speculators_model_type"]
    inner = {key: config[key] for key in ("mask_token_id", "sample_from_anchor", *Dflash2._fields) if key in config}
    inner |= {
        "block_size": config.get("block_size", 8),
        "target_layer_ids": [n - 1 for n in config["aux_hidden_state_layer_ids"]],
    }
    return config["transformer_layer_config"] | {
        "architectures": [dict(zip(("dflash", "dflash2"), _ARCHITECTURES, strict=True)).get(kind, kind)],
        "dflash_config": Dflash2()._asdict() | inner,
        "use_sliding_window": bool(config["transformer_layer_config"].get("sliding_window")),
        "is_causal": False if config.get("sliding_window_non_causal", kind == "dflash2") else None,
    }


def export(drafter: Drafter, folder: Path) -> None:
    tensors = {name: view.to("cpu", copy=True) for name, view in stored_tensors(drafter).items()}
    dtype = str(drafter.fc.weight.dtype).removeprefix("torch.")
    with new_folder(folder) as draft:
        save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        write_json(draft / "config.json", {**to_config(drafter.spec), "dtype": dtype})
        # safetensors creates files that only their owner can read, and a server often runs as another user.
        (draft / "model.safetensors").chmod((draft / "config.json").stat().st_mode)


def read_spec(name: str) -> DrafterSpec:
    folder = locate(name, "drafter", weights=False)
    remedy = "Give a DFlash or DFlash2 drafter, such as the drafter/ folder of a run."
    try:
        config = json.loads((folder / "config.json").read_bytes())
        check_version(config.get("draftline_format_version", 0), FORMAT_VERSION, folder)
        config = _from_speculators(config) if "speculators_model_type" in config else config
        if (config.get("architectures") or [None])[0] not in _ARCHITECTURES:
            raise InputError(f"The drafter {name} is a {config.get('architectures')}. {remedy}")
        values = config | config.get("dflash_config", {})
        unknown = [key for key, value in _FIXED.items() if values.get(key) not in (None, value)]
        if unknown := unknown + [path.name for path in folder.glob("mask_embedding.pt")]:
            raise InputError(f"The drafter {name} uses {unknown[0]}, which draftline does not compute. {remedy}")
        return from_config(config)
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The config.json of {name} is damaged or incomplete ({error!r}). {remedy}") from error


def check_fit(spec: DrafterSpec, source: Source) -> None:
    text = source.text
    for key, ours, theirs in (
        ("hidden_size", spec.hidden_size, text.hidden_size),
        ("vocab_size", spec.vocab_size, text.vocab_size),
        ("num_target_layers", spec.num_target_layers or text.num_hidden_layers, text.num_hidden_layers),
    ):
        if ours != theirs:
            raise InputError(
                f"The drafter has {key} {ours}, but {source.name} has {theirs}. Give the target it was trained for."
            )
    if max(spec.taps) >= text.num_hidden_layers or spec.mask_token >= text.vocab_size:
        raise InputError(
            f"The drafter's target_layer_ids or mask_token_id lie outside {source.name}. "
            "Give the target it was trained for."
        )


def load(name: str, device: torch.device, dtype: torch.dtype, *, whole_vocabulary: bool = False) -> Drafter:
    """With `whole_vocabulary`, copies of the target's tables in the files are passed over, not refused."""
    drafter = Drafter(read_spec(name), device, dtype).requires_grad_(False)
    found: dict[str, Tensor] = {}
    for path in sorted(locate(name, "drafter", weights=True).glob("*.safetensors")):
        try:
            found |= {key.removeprefix("model."): tensor for key, tensor in load_file(path).items()}
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Copy or download it again.") from error
    wanted = stored_tensors(drafter)
    for key, view in wanted.items():
        if key not in found or found[key].shape != view.shape:
            raise InputError(
                f"The drafter {name} has no tensor {key} of shape {list(view.shape)}. "
                "Check that model.safetensors is there and belongs to its config.json."
            )
        view.copy_(found[key])
    copies = {"lm_head.weight", "embed_tokens.weight", "d2t", "t2d"} if whole_vocabulary else set()
    if extra := sorted(found.keys() - wanted.keys() - copies):
        raise InputError(
            f"The drafter {name} has a tensor {extra[0]} that is no part of the z-lab layout. "
            "Give a drafter that borrows its target's embedding and head."
        )
    return drafter
