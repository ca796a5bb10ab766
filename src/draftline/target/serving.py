"""Describe a target for an engine, from its config alone."""

from dataclasses import replace
from typing import Any

from draftline.engine.model import ServedModel
from draftline.errors import InputError
from draftline.system.hub import locate_adapter, repeatable_name
from draftline.target.served_adapter import describe_served_adapter
from draftline.target.sizes import stored_sizes
from draftline.target.skeleton import skeleton
from draftline.target.source import Source
from draftline.target.weights import Weights

_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba")
_LAYER_TYPES_WITHOUT_KV = (*_RECURRENT_LAYER_TYPES, "conv", "mlp", "moe")
_TOWERS = ("visual", "vision_tower", "vision_model", "audio_tower")
_CACHE_ITEM_BYTES = 2
_STATE_ITEM_BYTES = 4
_PLAIN_WEIGHT_BYTES = 2


def describe_served_model(source: Source) -> ServedModel:
    """Return what an engine's flags, memory and speed depend on. No weight is fetched or read."""
    text = source.text
    model = skeleton(source)
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if not _is_in_tower(name)}
    num_weights = sum(sizes.values())
    num_heads = _first(text, "num_attention_heads") or 1
    num_kv_heads = _first(text, "num_key_value_heads") or num_heads
    layer_types = _first(text, "layer_types", "layers_block_type") or ["full_attention"] * text.num_hidden_layers
    num_recurrent_layers = sum(kind in _RECURRENT_LAYER_TYPES for kind in layer_types)
    num_kv_layers = sum(kind not in _LAYER_TYPES_WITHOUT_KV for kind in layer_types)
    dtype = _first(source.config, "dtype") or _first(text, "dtype") or "bfloat16"
    return ServedModel(
        name=repeatable_name(source.name),
        model_type=source.config.model_type,
        trust_remote_code=source.trust_remote_code,
        dtype=str(dtype).removeprefix("torch."),
        quantisation=source.quantisation,
        has_vision_tower=_first(source.config, "vision_config") is not None,
        has_mtp_head=bool(_first(text, "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")),
        num_weights=num_weights,
        num_active_weights=num_weights - _count_idle_weights(text, sizes),
        num_embedding_weights=_count_embedding_weights(model),
        num_layers=text.num_hidden_layers,
        num_recurrent_layers=num_recurrent_layers,
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        kv_bytes_per_token=num_kv_layers * _kv_width(text, num_heads, num_kv_heads) * _CACHE_ITEM_BYTES,
        state_bytes_per_sequence=num_recurrent_layers * _state_size(text) * _STATE_ITEM_BYTES,
        max_positions=_first(text, "max_position_embeddings"),
        quantised_bytes=_count_quantised_bytes(source, model),
        adapter=describe_served_adapter(source),
    )


def fetch_adapter(source: Source) -> None:
    """Download the weights of the target's adapter, and refuse one for another base, which vLLM might not notice."""
    if source.adapter is None:
        return
    if not source.adapter.tensors:
        raise InputError(f"The adapter {source.adapter.name} holds no tensors. Save it again with PEFT.")
    if source.quantisation in (None, "fp8"):  # packed weights have other names and shapes
        Weights(source)


def describe_local_model(source: Source) -> ServedModel:
    """The target and its adapter, downloaded and under their folders' names, so that vLLM reads those very files."""
    fetch_adapter(source)
    model = replace(describe_served_model(source), name=str(source.shards[0].parent.absolute()))
    if source.adapter is None or model.adapter is None:
        return model
    folder = locate_adapter(source.adapter.name, weights=True)
    return replace(model, adapter=replace(model.adapter, name=str(folder.absolute())))


def _count_quantised_bytes(source: Source, model: Any) -> int | None:
    """The language model's weights as they are stored. An engine loads those that are in fp32 at 16 bits."""
    if source.quantisation is None:
        return None
    sizes = stored_sizes(source, model)
    weights = [weight for name, weight in model.named_parameters() if not _is_in_tower(name)]
    return int(sum(min(sizes[weight], _PLAIN_WEIGHT_BYTES * weight.numel()) for weight in weights))


def _first(config: Any, *names: str) -> Any:
    """The value under the first of these names that the config sets, since model families name things differently."""
    for name in names:
        if value := getattr(config, name, None):
            return value
    return None


def _is_in_tower(name: str) -> bool:
    return any(part in _TOWERS for part in name.split("."))


def _count_embedding_weights(model: Any) -> int:
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    if head is None or head.weight is embedding:
        return embedding.numel()
    return embedding.numel() + head.weight.numel()


def _count_idle_weights(text: Any, sizes: dict[str, int]) -> int:
    """The weights of the experts that one token is not routed to."""
    num_experts = _first(text, "num_experts", "num_local_experts", "n_routed_experts") or 1
    num_chosen = _first(text, "num_experts_per_tok", "top_k_experts") or 1
    num_in_experts = sum(size for name, size in sizes.items() if ".experts." in name)
    return int(num_in_experts * max(0.0, 1 - num_chosen / num_experts))


def _kv_width(text: Any, num_heads: int, num_kv_heads: int) -> int:
    """The numbers that one attention layer caches for a token."""
    if latent_size := _first(text, "kv_lora_rank"):  # multi-head latent attention
        return latent_size + (_first(text, "qk_rope_head_dim") or 0)
    head_dim = _first(text, "head_dim") or text.hidden_size // num_heads
    return 2 * num_kv_heads * head_dim


def _state_size(text: Any) -> int:
    """The numbers in one recurrent layer's state: Gated DeltaNet's, or else Mamba-2's."""
    if num_value_heads := _first(text, "linear_num_value_heads"):
        return num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
    num_heads = _first(text, "mamba_num_heads", "mamba_n_heads") or 0
    head_dim = _first(text, "mamba_head_dim", "mamba_d_head") or 0
    return num_heads * head_dim * (_first(text, "ssm_state_size", "mamba_d_state") or 0)
