"""The model families that have a fast path, and what sets each one apart.

A family whose layers are made of the parts that exist needs only a row in `FAMILIES`. A new part is a module beside
attention.py and mlp.py, which layers.py chooses; `has_fast_path` then stops sending such configs to transformers.
"""

from typing import Any, NamedTuple

from draftline.kernels.backend import power_of_two
from draftline.kernels.rows import FP8_ALIGNMENT

_LAYER_TYPES = {"full_attention", "linear_attention"}
_FP8_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_EXPERT_WIDTHS = ("hidden_size", "moe_intermediate_size")
_EXPERT_ALIGNMENT = 16  # the grouped matmuls load rows that start at multiples of 16 bytes
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # whose frequencies do not depend on the length

# Keys by which other families change the function, each with the value that changes nothing.
_FOREIGN_KEYS = {
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "residual_multiplier": 1,
    "scale_depth": None,
    "scale_emb": 1,
}


class Family(NamedTuple):
    """How a family's transformers model differs from Llama's, beyond what its modules show."""

    norm_offset: int = 0  # its RMSNorms multiply by this plus the stored weight
    reads_sliding_window: bool = False
    reads_partial_rotary: bool = False

    def layer_window(self, attention: Any, config: Any) -> int | None:
        """The sliding window of the transformers module `attention`. Mistral keeps it only in the config."""
        if not self.reads_sliding_window:
            return None
        return getattr(attention, "sliding_window", config.sliding_window)

    def ignored_settings(self, config: Any) -> dict[str, Any]:
        """The keys of `config` that ask for another function than this family's model computes."""
        ignored = {}
        head_dim = _head_dim(config)
        softmax_scales = {"attention_multiplier": head_dim**-0.5, "query_pre_attn_scalar": head_dim}
        for key, neutral in (_FOREIGN_KEYS | softmax_scales).items():
            value = getattr(config, key, None)
            if value not in (None, neutral):
                ignored[key] = value
        if not self.reads_sliding_window and _has_sliding_window(config):
            ignored["sliding_window"] = config.sliding_window
        rotary_share = config.rope_parameters.get("partial_rotary_factor")
        rotary_share = rotary_share or getattr(config, "partial_rotary_factor", None)
        if not self.reads_partial_rotary and rotary_share not in (None, 1):
            ignored["partial_rotary_factor"] = rotary_share
        return ignored


# By the language model's `model_type`.
FAMILIES = {
    "llama": Family(),
    "ministral": Family(reads_sliding_window=True),
    "mistral": Family(reads_sliding_window=True),
    "qwen2": Family(reads_sliding_window=True),
    "qwen3": Family(reads_sliding_window=True),
    "qwen3_moe": Family(reads_sliding_window=True),
    "qwen3_5_text": Family(norm_offset=1, reads_partial_rotary=True),
    "qwen3_5_moe_text": Family(norm_offset=1, reads_partial_rotary=True),
}


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _has_sliding_window(config: Any) -> bool:
    """Whether a config asks for a window that some document could exceed."""
    window = getattr(config, "sliding_window", None)
    if not window or not getattr(config, "use_sliding_window", True):
        return False
    return window < config.max_position_embeddings


def has_fast_path(config: Any) -> bool:
    """Whether the fused layers compute all that transformers does for this language model's config."""
    family = FAMILIES.get(config.model_type)
    if family is None:
        return False
    if hasattr(config, "moe_intermediate_size") and not _are_multiples(config, _EXPERT_WIDTHS, _EXPERT_ALIGNMENT):
        return False
    head_dim = _head_dim(config)
    layer_types = set(getattr(config, "layer_types", None) or ())
    if family.reads_sliding_window:
        layer_types.discard("sliding_attention")
    return (
        config.hidden_act == "silu"
        and head_dim == power_of_two(head_dim)
        and head_dim >= 16
        and not getattr(config, "mlp_bias", False)
        and layer_types <= _LAYER_TYPES
        and config.rope_parameters.get("rope_type", "default") in _STATIC_ROPE_TYPES
    )


def has_fp8_widths(config: Any) -> bool:
    """Whether the model's matrices have widths that FP8 matmuls accept."""
    return _are_multiples(config, _FP8_WIDTHS, FP8_ALIGNMENT)


def _are_multiples(config: Any, widths: tuple[str, ...], alignment: int) -> bool:
    """Whether `alignment` divides those of the `widths` that this config has."""
    return all(getattr(config, name, 0) % alignment == 0 for name in widths)
