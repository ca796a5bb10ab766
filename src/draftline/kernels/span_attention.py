"""FlashAttention-2 (Dao) in which each query sees two ranges of keys, as `block_attention.Spans` gives them.

With s = 1 / √D, P = softmax(s Q Kᵀ) over the visible keys, and O = P V:

  delta = Σ_d grad_O O
  grad_S = P (grad_O Vᵀ - delta)
  grad_Q = s grad_S K,  grad_K = s grad_Sᵀ Q,  grad_V = Pᵀ grad_O

Kept for the backward pass: Q, K, V, O and each row's log-sum-exp. Queries are contiguous, and D is a power of two.

The heads that share a key head are packed into one tile's rows. So a tile spans few queries, whose ranges nearly
agree, and loads its keys once for all those heads.

This file chooses the tile sizes and launches the kernels, which are in span_forward.py and span_backward.py.
Hopper has a forward kernel of its own, in span_forward_tma.py.
Shapes are as in block_attention.py, whose `DenseAttention` is the reference.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.kernels import tiles
from draftline.kernels.backend import cdiv
from draftline.kernels.block_attention import Spans
from draftline.kernels.span_backward import span_attention_grad_kv_kernel, span_attention_grad_q_kernel
from draftline.kernels.span_forward import span_attention_forward_kernel
from draftline.kernels.span_forward_tma import TMA_STAGES, tma_forward

_MAX_PACKED_HEADS = 8
_FP32_TILES = ((32, 32), (16, 16), (16, 8))  # (block_m, block_n); a T4 needs the last for heads of 256


class Tiling(NamedTuple):
    """The launch configuration of one kernel."""

    block_m: int  # queries times packed heads
    block_n: int  # keys
    num_warps: int
    num_stages: int


class Tilings(NamedTuple):
    """The launch configuration of each of the three kernels."""

    forward: Tiling
    grad_q: Tiling
    grad_kv: Tiling


@functools.cache
def _tilings(device: torch.device, dtype: torch.dtype, head_dim: int) -> Tilings:
    """Choose the launch configurations. They are fixed, so that start-up autotunes nothing."""
    gpu = tiles.describe_gpu(device)
    has_large_memory = gpu.has_large_shared_memory
    if dtype == torch.float32:
        return _fp32_tilings(gpu.shared_memory, head_dim)
    if head_dim > 128 and not has_large_memory:
        return Tilings(forward=Tiling(32, 32, 4, 1), grad_q=Tiling(32, 32, 4, 1), grad_kv=Tiling(32, 32, 4, 1))
    if head_dim > 128:
        return Tilings(forward=Tiling(128, 64, 8, 2), grad_q=Tiling(64, 32, 4, 2), grad_kv=Tiling(32, 64, 8, 2))
    if head_dim == 128 and has_large_memory:
        return Tilings(forward=Tiling(64, 64, 4, 3), grad_q=Tiling(128, 64, 8, 3), grad_kv=Tiling(64, 128, 8, 3))
    if head_dim == 128:
        return Tilings(forward=Tiling(64, 64, 4, 2), grad_q=Tiling(64, 32, 4, 3), grad_kv=Tiling(32, 64, 4, 3))
    return Tilings(forward=Tiling(64, 64, 4, 3), grad_q=Tiling(64, 32, 4, 3), grad_kv=Tiling(64, 64, 4, 3))


def _fp32_tilings(shared_memory: int, head_dim: int) -> Tilings:
    """The largest tiles that fit `shared_memory` bytes, where 0 is the interpreter's lack of a limit.

    The grad_k and grad_v kernel needs the most: a tile each of Q, grad_O, K and V, and one of probabilities.
    """
    for block_m, block_n in _FP32_TILES:
        num_elements = 2 * (block_m + block_n) * head_dim + block_m * block_n
        if not shared_memory or 4 * num_elements <= shared_memory:
            break
    square = Tiling(block_m, block_m, 4, 1)  # the other two sum over keys in a matmul, which takes 16 or more
    return Tilings(forward=square, grad_q=square, grad_kv=Tiling(block_m, block_n, 4, 1))


def _packed_heads(query: Tensor, key: Tensor) -> int:
    """How many of the heads that share a key head go into one tile."""
    group_size = query.shape[1] // key.shape[1]
    max_packed_heads = group_size & -group_size  # the largest power of two that divides it
    return min(max_packed_heads, _MAX_PACKED_HEADS)


def _takes_tma_kernel(query: Tensor) -> bool:
    """Whether the forward pass runs as Hopper's own kernel."""
    is_hopper = tiles.describe_gpu(query.device).is_hopper
    return is_hopper and tiles.runs_matmul_kernels(query) and query.shape[2] in TMA_STAGES


def _launch(
    kernel: Any,
    tiling: Tiling,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    buffers: tuple[Tensor, ...],
    num_programs: int | None = None,
) -> None:
    """Launch one of the three kernels, whose arguments differ only in the `buffers` that follow `spans`.

    Without `num_programs`, there is one for each query tile.
    """
    num_queries, num_heads, head_dim = query.shape
    group_size = num_heads // key.shape[1]
    packed_heads = _packed_heads(query, key)
    if num_programs is None:
        num_programs = cdiv(num_queries * packed_heads, tiling.block_m) * (num_heads // packed_heads)
    kernel[(num_programs,)](
        query,
        key,
        value,
        key.stride(0),
        value.stride(0),
        spans,
        *buffers,
        num_queries=num_queries,
        num_keys=len(key),
        softmax_scale=head_dim**-0.5,
        NUM_HEADS=num_heads,
        GROUP_SIZE=group_size,
        PACKED_HEADS=packed_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )


class _SpanAttentionFunction(torch.autograd.Function):
    """The three kernels as one differentiable operation."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, attention: SpanAttention) -> Tensor:
        out = torch.empty_like(query)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        if _takes_tma_kernel(query):
            tma_forward(query, key, value, attention.spans, _packed_heads(query, key), out, lse)
        else:
            tilings = _tilings(query.device, query.dtype, query.shape[2])
            _launch(span_attention_forward_kernel, tilings.forward, query, key, value, attention.spans, (out, lse))
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.attention = attention
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        query, key, value, out, lse = ctx.saved_tensors
        spans = ctx.attention.spans
        tilings = _tilings(query.device, query.dtype, query.shape[2])
        schedule = ctx.attention.key_tile_schedule(tilings.grad_kv.block_n)
        grad_out = grad_out.contiguous()
        delta = torch.empty_like(lse)
        grad_query = query.new_empty(query.shape)
        grad_key = key.new_empty(key.shape)
        grad_value = value.new_empty(value.shape)

        buffers = (out, lse, grad_out, delta, grad_query)
        _launch(span_attention_grad_q_kernel, tilings.grad_q, query, key, value, spans, buffers)
        kv_buffers = (lse, grad_out, delta, schedule, grad_key, grad_value)
        num_programs = len(schedule) * key.shape[1]
        _launch(span_attention_grad_kv_kernel, tilings.grad_kv, query, key, value, spans, kv_buffers, num_programs)
        return grad_query, grad_key, grad_value, None


class SpanAttention:
    """The Triton attention backend, for the spans of one batch.

    Every query must see at least one key. The backward pass needs the keys to end with one row for each query.
    """

    def __init__(self, spans: Spans, num_keys: int) -> None:
        self.spans = torch.stack(spans).flatten(1)  # [4, Q]
        self.num_keys = num_keys
        self.block_size = spans.own_end.shape[1]
        self._schedule: Tensor | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _SpanAttentionFunction.apply(query.contiguous(), key, value, self)

    def key_tile_schedule(self, block_n: int) -> Tensor:
        """Return the work of the grad_k and grad_v kernel, [key tiles, 5] int32, with the busiest tiles first.

        A row holds a tile's first key and its end, which span holds it (0 for the context, 1 for the blocks), and the
        first query that may see it and the end of those. It is built once, for all layers, which share `block_n`.
        """
        if self._schedule is None:
            num_context = self.num_keys - self.spans.shape[1]
            context_tiles = self._schedule_span(0, 0, num_context, block_n)
            own_tiles = self._schedule_span(1, num_context, self.num_keys, block_n)
            schedule = torch.cat([context_tiles, own_tiles])
            query_start = schedule[:, 3]
            query_end = schedule[:, 4]
            self._schedule = schedule[(query_start - query_end).argsort()]
        return self._schedule

    def _schedule_span(self, span_index: int, key_start: int, key_end: int, block_n: int) -> Tensor:
        """Return the schedule's rows for the keys from `key_start` to `key_end`, which only this span can hold."""
        tile_starts = torch.arange(key_start, key_end, block_n, dtype=torch.int32, device=self.spans.device)
        tile_ends = (tile_starts + block_n).clamp(max=key_end)
        span_starts = self.spans[2 * span_index].view(-1, self.block_size)  # [A, B]
        span_ends = self.spans[2 * span_index + 1].view(-1, self.block_size)

        # Blocks before the first whose span ends after a tile's start cannot see the tile. Nor can those after the last
        # whose span starts before its end. A running max and min make the bounds sorted, for a binary search.
        max_end_so_far = span_ends.amax(1).cummax(0).values
        min_start_from_here = span_starts.amin(1).flip(0).cummin(0).values.flip(0)
        first_block = torch.searchsorted(max_end_so_far, tile_starts, right=True, out_int32=True)
        end_block = torch.searchsorted(min_start_from_here, tile_ends, out_int32=True).maximum(first_block)

        span_indices = torch.full_like(tile_starts, span_index)
        query_start = first_block * self.block_size
        query_end = end_block * self.block_size
        return torch.stack([tile_starts, tile_ends, span_indices, query_start, query_end], 1)
