"""Causal grouped-query attention with RoPE.

It may have Qwen2's biases, Mistral's sliding window, Qwen3's norms of queries and keys, and Qwen3.5's output gate.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import runs_triton
from draftline.kernels.block_attention import Attend, Spans
from draftline.kernels.delta import Bounds
from draftline.kernels.gates import gated
from draftline.kernels.linear import matmul
from draftline.kernels.rope import norm_rope
from draftline.kernels.rows import Rows, quantise
from draftline.kernels.span_attention import SpanAttention
from draftline.target.fast.parts import LayerSettings, Packing, norm_weight, stack_weights


class Attention:
    """The token mixer of a `full_attention` or `sliding_attention` layer."""

    needs_bounds = False

    def __init__(self, module: Any, num_heads: int, window: int | None, settings: LayerSettings) -> None:
        """With a `window`, a token sees that many keys at most, its own among them."""
        self.fp8 = settings.fp8
        self.eps = settings.eps
        self.num_heads = num_heads
        self.head_dim = module.head_dim
        self.window = window
        projections = (module.q_proj, module.k_proj, module.v_proj)
        self.widths = [projection.out_features for projection in projections]
        self.qkv = stack_weights(*projections, fp8=settings.fp8)
        self.output = stack_weights(module.o_proj, fp8=settings.fp8)
        self.qkv_bias = _stack_biases(*projections)
        self.output_bias = _stack_biases(module.o_proj)
        # A gated layer projects each head's query and then its gate.
        self.is_gated = module.q_proj.out_features == 2 * num_heads * module.head_dim
        self.query_norm: Tensor | None = None
        self.key_norm: Tensor | None = None
        if hasattr(module, "q_norm"):
            self.query_norm = norm_weight(module.q_norm, settings)
            self.key_norm = norm_weight(module.k_norm, settings)

    def __call__(self, hidden: Tensor, normed: Rows, packing: Packing) -> Tensor:
        projected, keys, values = _linear(normed, self.qkv, self.qkv_bias, hidden.dtype).split(self.widths, 1)
        projected = projected.unflatten(1, (self.num_heads, -1, self.head_dim))  # [rows, heads, 1 or 2, head dim]
        keys = keys.unflatten(1, (-1, self.head_dim))  # [rows, KV heads, head dim]
        values = values.unflatten(1, (-1, self.head_dim))

        queries = norm_rope(projected[:, :, 0], self.query_norm, self.eps, packing.rotation)
        keys = norm_rope(keys, self.key_norm, self.eps, packing.rotation)
        attend = packing.attention(self.window)
        mixed = attend(queries, keys, values)  # [rows, heads, head dim]
        del keys

        if self.is_gated:
            rows = gated(mixed, projected[:, :, 1], None, self.eps, self.fp8)
        else:
            rows = quantise(mixed.flatten(1), self.fp8)
        return _linear(rows, self.output, self.output_bias, hidden.dtype)


def _stack_biases(*modules: Any) -> Tensor | None:
    """The biases that go with `stack_weights`. Either all of the linear layers have one, or none has."""
    if modules[0].bias is None:
        return None
    return torch.cat([module.bias.detach() for module in modules])


def _linear(rows: Rows, weight: Rows, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    output = matmul(rows, weight, dtype)
    if bias is not None:
        output += bias
    return output


def causal_attention(positions: Tensor, bounds: Bounds | None, window: int | None) -> Attend:
    """Attention in which each row sees its own document up to itself, or the last `window` rows of that."""
    if not runs_triton(positions):
        assert bounds is not None
        return partial(_attend_by_document, bounds, window)
    rows = torch.arange(len(positions), dtype=torch.int32, device=positions.device)[:, None]
    num_earlier = positions.int()[:, None]
    if window is not None:
        num_earlier = num_earlier.clamp(max=window - 1)
    unused = torch.zeros_like(rows)  # the kernel's second span, which only a drafter's block needs
    return SpanAttention(Spans(rows - num_earlier, rows + 1, unused, unused), len(rows))


def _attend_by_document(bounds: Bounds, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """PyTorch's attention over each document in turn. All tensors are [rows, heads, head dim]."""
    mixed = torch.empty_like(queries)
    for start, end in pairwise(bounds.host.tolist()):
        # Each becomes [1, heads, length, head dim].
        inputs = [rows[start:end].transpose(0, 1)[None] for rows in (queries, keys, values)]
        length = end - start
        mask = None
        if window is not None and window < length:
            mask = queries.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        output = F.scaled_dot_product_attention(
            inputs[0], inputs[1], inputs[2], mask, is_causal=mask is None, enable_gqa=True
        )
        mixed[start:end] = output[0].transpose(0, 1)
    return mixed
