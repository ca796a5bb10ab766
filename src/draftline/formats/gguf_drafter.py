"""A drafter as the one GGUF file that llama.cpp serves. Tensors keep torch's shapes and the order of their rows."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftline.drafter.arch import ARCHITECTURES, DEFAULT_ARCHITECTURE
from draftline.drafter.arch.protocol import Architecture
from draftline.drafter.model import Drafter
from draftline.drafter.spec import AttentionPattern, DrafterSpec
from draftline.errors import InputError
from draftline.formats import gguf_rope
from draftline.formats.gguf_file import GgufFile, write_gguf
from draftline.formats.gguf_target import describe_target
from draftline.formats.tensors import stored_tensors
from draftline.formats.zlab_config import FORMAT_VERSION, Unsupported
from draftline.system.files import check_version
from draftline.target.source import Source

_MODEL = "dflash"  # llama.cpp's name for every architecture of ours, and the prefix of their keys
_MASK_TOKEN = "tokenizer.ggml.mask_token_id"
_VERSION = "draftline.format_version"
_NUM_TARGET_LAYERS = "draftline.num_target_layers"

# From the z-lab names of the backbone's modules to llama.cpp's.
_NAMES = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "layers.{layer}.input_layernorm": "blk.{layer}.attn_norm",
    "layers.{layer}.self_attn.q_proj": "blk.{layer}.attn_q",
    "layers.{layer}.self_attn.k_proj": "blk.{layer}.attn_k",
    "layers.{layer}.self_attn.v_proj": "blk.{layer}.attn_v",
    "layers.{layer}.self_attn.o_proj": "blk.{layer}.attn_output",
    "layers.{layer}.self_attn.q_norm": "blk.{layer}.attn_q_norm",
    "layers.{layer}.self_attn.k_norm": "blk.{layer}.attn_k_norm",
    "layers.{layer}.post_attention_layernorm": "blk.{layer}.ffn_norm",
    "layers.{layer}.mlp.gate_proj": "blk.{layer}.ffn_gate",
    "layers.{layer}.mlp.up_proj": "blk.{layer}.ffn_up",
    "layers.{layer}.mlp.down_proj": "blk.{layer}.ffn_down",
}
_FILE_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 32}  # llama.cpp's LLAMA_FTYPE


def export(drafter: Drafter, target: Source | GgufFile, path: Path) -> None:
    """Write `drafter` to the file `path`. Its matrices keep their number format."""
    spec = drafter.spec
    described = describe_target(target)
    if described.has_mrope and gguf_rope.needs_divisors(spec):
        raise InputError(
            "llama.cpp ignores a drafter's llama3 RoPE scaling beside a target with M-RoPE. Use --format z-lab."
        )
    keys = {
        "general.type": "model",
        "general.name": f"{spec.architecture.title} drafter",
        "general.file_type": _FILE_TYPES[drafter.fc.weight.dtype],
        _VERSION: FORMAT_VERSION,
        _NUM_TARGET_LAYERS: spec.num_target_layers,
        **gguf_rope.own_keys(spec),
        **_model_keys(spec),
        **described.tokenizer_keys,
        _MASK_TOKEN: spec.mask_token,
    }
    if described.has_mrope:  # the whole head turns with the first position, which is that of the text
        keys[f"{_MODEL}.rope.dimension_sections"] = [spec.head_dim // 2, 0, 0, 0]
    write_gguf(path, _MODEL, keys, _gguf_tensors(drafter))


def _model_keys(spec: DrafterSpec) -> dict[str, Any]:
    """The keys that define the function, for a spec in which `engines.differences` finds nothing."""
    keys: dict[str, Any] = {
        "block_count": len(spec.patterns),
        "context_length": spec.max_positions,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": spec.intermediate_size,
        "block_size": spec.block_size,
        "target_layers": [tap + 1 for tap in spec.taps],  # it reads the next layer's input
        "attention.head_count": spec.num_heads,
        "attention.head_count_kv": spec.num_key_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        "attention.layer_norm_rms_epsilon": float(spec.norm_eps),
        "attention.causal": spec.patterns[0].causal,
        "rope.freq_base": float(spec.rope_theta),
        **gguf_rope.model_keys(spec),
    }
    windows = [pattern.window or 0 for pattern in spec.patterns]
    if any(windows):
        keys["attention.sliding_window"] = max(windows)
        keys["attention.sliding_window_pattern"] = [bool(window) for window in windows]
    if spec.embedding_scale != 1:
        keys["embedding_scale"] = float(spec.embedding_scale)
    if spec.logit_scale != 1:
        keys["logit_scale"] = float(spec.logit_scale)
    if spec.logit_cap:
        keys["final_logit_softcapping"] = float(spec.logit_cap)
    backbone_keys = {f"{_MODEL}.{name}": value for name, value in keys.items()}
    return backbone_keys | dict(spec.architecture.gguf_layout(spec).keys)


def _gguf_names(spec: DrafterSpec) -> dict[str, str]:
    """From the z-lab name of each module or tensor to llama.cpp's."""
    templates = _NAMES | dict(spec.architecture.gguf_layout(spec).names)
    names = {}
    for layer in range(len(spec.patterns)):
        for ours, theirs in templates.items():
            names[ours.format(layer=layer)] = theirs.format(layer=layer)
    return names


def _rename(name: str, names: dict[str, str]) -> str | None:
    """Replace the longest dotted prefix of `name` that `names` has. None if it has none."""
    prefix = name
    while prefix:
        if prefix in names:
            return names[prefix] + name.removeprefix(prefix)
        prefix = prefix.rpartition(".")[0]
    return None


def _gguf_tensors(drafter: Drafter) -> dict[str, Tensor]:
    """All tensors by llama.cpp's names. Its elementwise operations take only fp32."""
    spec = drafter.spec
    layout = spec.architecture.gguf_layout(spec)
    names = _gguf_names(spec)
    stored = stored_tensors(drafter)
    for name in stored:
        if name.startswith(layout.float32):  # before `pack`, whose sums would be rounded
            stored[name] = stored[name].float()
    tensors = {}
    for name, tensor in layout.pack(stored).items():
        gguf_name = _rename(name, names)
        if gguf_name is None:
            raise InputError(f"GGUF has no place for the drafter's tensor {name}. Use --format z-lab.")
        if tensor.ndim != 2:
            tensor = tensor.float()
        tensors[gguf_name] = tensor.cpu()
    if gguf_rope.needs_divisors(spec):
        tensors[gguf_rope.DIVISORS] = gguf_rope.divisors(drafter)
    return tensors


def read_spec(file: GgufFile) -> DrafterSpec:
    """Read the spec that llama.cpp computes from `file`. Raise `Unsupported` for a key that the spec does not hold."""
    model = file.keys["general.architecture"]
    if model != _MODEL:
        raise InputError(f"{file.path} holds a {model} model, and no drafter. Check the path.")
    check_version(file.keys.get(_VERSION, 0), FORMAT_VERSION, file.path)
    keys = {key.removeprefix(f"{_MODEL}."): value for key, value in file.keys.items() if key.startswith(f"{_MODEL}.")}
    spec = DrafterSpec(
        hidden_size=keys["embedding_length"],
        intermediate_size=keys["feed_forward_length"],
        num_heads=keys["attention.head_count"],
        num_key_heads=keys["attention.head_count_kv"],
        head_dim=keys["attention.key_length"],
        vocab_size=len(file.keys["tokenizer.ggml.tokens"]),
        patterns=_read_patterns(keys),
        block_size=keys.get("block_size", 16),
        taps=tuple(layer - 1 for layer in keys["target_layers"]),
        num_target_layers=file.keys.get(_NUM_TARGET_LAYERS, 0),
        mask_token=file.keys[_MASK_TOKEN],
        rope_theta=keys.get("rope.freq_base", 10000.0),
        max_positions=keys["context_length"],
        norm_eps=keys["attention.layer_norm_rms_epsilon"],
        architecture=_read_architecture(file),
        rope_scaling=gguf_rope.read_scaling(file, keys),
        embedding_scale=keys.get("embedding_scale") or 1.0,
        logit_scale=keys.get("logit_scale") or 1.0,
        logit_cap=keys.get("final_logit_softcapping") or None,
    )
    _check_all_applied(keys, spec)
    return spec


def _read_patterns(keys: dict[str, Any]) -> tuple[AttentionPattern, ...]:
    causal = keys.get("attention.causal", False)
    window = keys.get("attention.sliding_window")
    if not window:
        return (AttentionPattern(None, causal),) * keys["block_count"]
    by_layer = keys["attention.sliding_window_pattern"]
    return tuple(AttentionPattern(window if is_sliding else None, causal) for is_sliding in by_layer)


def _read_architecture(file: GgufFile) -> Architecture:
    """llama.cpp too tells the variants apart by what the file holds."""
    for architecture in ARCHITECTURES.values():
        if architecture.gguf_marker in file.shapes:
            return architecture.from_gguf(file.keys, file.shapes)
    return DEFAULT_ARCHITECTURE


def _check_all_applied(keys: dict[str, Any], spec: DrafterSpec) -> None:
    """Refuse a key that we would not write for `spec`, unless its value changes nothing."""
    applied = {key.removeprefix(f"{_MODEL}."): value for key, value in _model_keys(spec).items()}
    neutral = {
        "embedding_scale": 1,
        "logit_scale": 1,
        "vocab_size": spec.vocab_size,
        "rope.dimension_count": spec.head_dim,
        "rope.dimension_sections": [spec.head_dim // 2, 0, 0, 0],
        "attention.sliding_window_pattern": [False] * len(spec.patterns),
        "attention.sliding_window": keys.get("attention.sliding_window"),  # no layer may be using it
    }
    expected = neutral | applied
    for key, value in keys.items():
        if value != expected.get(key, 0):
            raise Unsupported(f"{_MODEL}.{key} = {value}")
    if spec.rope_scaling and spec.rope_scaling.get("rope_type") not in ("linear", "yarn", "llama3"):
        raise Unsupported(f"rope_scaling = {spec.rope_scaling}")


def read_tensors(file: GgufFile) -> dict[str, Tensor]:
    """All tensors by their z-lab names. One that we have no name for keeps its own, for the reader to refuse."""
    spec = read_spec(file)
    names = {theirs: ours for ours, theirs in _gguf_names(spec).items()}
    tensors = {_rename(name, names) or name: file.tensor(name) for name in file.shapes}
    if gguf_rope.needs_divisors(spec):  # the spec stands for them
        del tensors[gguf_rope.DIVISORS]
    return spec.architecture.gguf_layout(spec).unpack(tensors)
