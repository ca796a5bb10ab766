"""Grouped-query attention for a decoding step, which does not copy the cache.

Given a padding mask, the SDPA of transformers 5.17 repeats all keys and values for each query head of a group, at every
step. With one query for each head, the heads of a group can be passed as that many queries of one head. 5.27 does that
itself, so this module can go once that is the oldest release supported.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "grouped_sdpa"


def use_grouped_attention(model: Any) -> None:
    """Switch a model that uses transformers' SDPA, through the attention interface, to this one."""
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.set_attn_implementation(_NAME)


def has_grouped_attention(model: Any) -> bool:
    return model.config._attn_implementation == _NAME


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """query: [rows, heads, queries, dim]. key, value: [rows, KV heads, keys, dim]. Out: [rows, queries, heads, dim]."""
    num_rows, num_heads, num_queries, head_dim = query.shape
    has_plain_mask = attention_mask is not None and attention_mask.shape[1:] == (1, 1, key.shape[2])
    if num_queries > 1 or not has_plain_mask or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(num_rows, key.shape[1], -1, head_dim)  # [rows, KV heads, group, dim]
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, key, value, attn_mask=attention_mask, scale=options.get("scaling")
    )
    return output.reshape(num_rows, 1, num_heads, -1), None
