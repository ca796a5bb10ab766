"""Flash attention in which each query sees two ranges of keys, as `block_attention.Spans` gives them.

The heads that share a key head are stacked into one tile's rows, so a tile spans few queries, whose ranges nearly
agree, and loads its keys once for all those heads. With P the attention weights and δ = Σ_d dO·O:
dS = P (dO Vᵀ - δ),  dQ = s dS K,  dK = s dSᵀ Q,  dV = Pᵀ dO.  Kept for the backward pass: Q, K, V, O and the
logarithms of the softmax sums. Queries are contiguous, and D is a power of two.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import jit, tl
from draftline.kernels.block_attention import Spans


class Tiling(NamedTuple):
    rows: int  # queries times stacked heads
    keys: int
    warps: int
    stages: int


def _shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device.type == "cuda" else 0


@functools.cache
def _tilings(device: torch.device, dtype: torch.dtype, dim: int) -> tuple[Tiling, Tiling, Tiling]:
    """For the forward pass, the queries' gradient, and the keys' and values'. Fixed, so that start-up tunes nothing."""
    has_room = _shared_memory(device) > 200_000
    if dtype == torch.float32 or (dim > 128 and not has_room):
        return Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)
    if dim > 128:
        return Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2)
    if dim == 128 and has_room:
        return Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 128, 8, 3)
    if dim == 128:
        return Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 3)
    return Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3)


@jit
def _query_tile(
    bounds: tl.tensor, num_queries: tl.tensor, HEADS: tl.constexpr, STACK: tl.constexpr, ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """This program's first head, its rows as indices into [queries · heads], and their ranges."""
    head = (tl.program_id(0) % (HEADS // STACK)) * STACK
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // (HEADS // STACK)  # late queries see most, so they go first
    query = tile * (ROWS // STACK) + tl.arange(0, ROWS) // STACK
    inside = query < num_queries
    query = tl.minimum(query, num_queries - 1)
    start1, end1 = tl.load(bounds + query), tl.load(bounds + num_queries + query)
    start2, end2 = tl.load(bounds + 2 * num_queries + query), tl.load(bounds + 3 * num_queries + query)
    return head, query.to(tl.int64) * HEADS + head + tl.arange(0, ROWS) % STACK, inside, start1, end1, start2, end2


@jit
def _key_tile(
    keys: tl.tensor, values: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, first: tl.tensor,
    num_keys: tl.tensor, KEYS: tl.constexpr, DIM: tl.constexpr,
) -> tuple:  # fmt: skip
    # Rows past the end repeat the last one. No range holds them, so the mask hides them.
    rows = tl.minimum(first + tl.arange(0, KEYS), num_keys - 1).to(tl.int64)[:, None]
    within = tl.arange(0, DIM)[None, :]
    return tl.load(keys + rows * key_stride + within), tl.load(values + rows * value_stride + within)


@jit
def _hide(scores: tl.tensor, first: tl.tensor, start: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    key = (first + tl.arange(0, KEYS))[None, :]
    return tl.where((key >= start[:, None]) & (key < end[:, None]), scores, -float("inf"))


@jit
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    bounds: tl.tensor, out: tl.tensor, logs: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, STACK: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head, rows, inside, start1, end1, start2, end2 = _query_tile(bounds, num_queries, HEADS, STACK, ROWS)
    at = rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(queries + at)
    keys += head // GROUP * DIM
    values += head // GROUP * DIM
    first1, first2, open_from, open_to = tl.min(start1), tl.min(start2), tl.max(start1), tl.min(end1)
    count1, count2 = tl.cdiv(tl.max(end1) - first1, KEYS), tl.cdiv(tl.max(end2) - first2, KEYS)
    largest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIM], tl.float32)
    scale *= 1.4426950408889634  # for exp2
    for index in range(count1 + count2):
        is_first = index < count1
        first = tl.where(is_first, first1 + index * KEYS, first2 + (index - count1) * KEYS)
        k, v = _key_tile(keys, values, key_stride, value_stride, first, num_keys, KEYS, DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if (index >= count1) | (first < open_from) | (first + KEYS > open_to):
            scores = _hide(scores, first, tl.where(is_first, start1, start2), tl.where(is_first, end1, end2), KEYS)
        grown = tl.maximum(largest, tl.max(scores, 1) * scale)
        p, fading = tl.exp2(scores * scale - grown[:, None]), tl.exp2(largest - grown)
        total = total * fading + tl.sum(p, 1)
        mixed = tl.dot(p.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
        largest = grown
    tl.store(out + at, (mixed / total[:, None]).to(out.dtype.element_ty), mask=inside[:, None])
    tl.store(logs + rows, largest + tl.log2(total), mask=inside)


@jit
def _query_gradient(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    bounds: tl.tensor, mixed: tl.tensor, logs: tl.tensor, gradient: tl.tensor, deltas: tl.tensor, out: tl.tensor,
    num_queries: tl.tensor, num_keys: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr,
    STACK: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head, rows, inside, start1, end1, start2, end2 = _query_tile(bounds, num_queries, HEADS, STACK, ROWS)
    at = rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    q, do, log = tl.load(queries + at), tl.load(gradient + at), tl.load(logs + rows)
    delta = tl.sum(do.to(tl.float32) * tl.load(mixed + at).to(tl.float32), 1)
    tl.store(deltas + rows, delta, mask=inside)
    keys += head // GROUP * DIM
    values += head // GROUP * DIM
    first1, first2, open_from, open_to = tl.min(start1), tl.min(start2), tl.max(start1), tl.min(end1)
    count1, count2 = tl.cdiv(tl.max(end1) - first1, KEYS), tl.cdiv(tl.max(end2) - first2, KEYS)
    dq = tl.zeros([ROWS, DIM], tl.float32)
    for index in range(count1 + count2):
        is_first = index < count1
        first = tl.where(is_first, first1 + index * KEYS, first2 + (index - count1) * KEYS)
        k, v = _key_tile(keys, values, key_stride, value_stride, first, num_keys, KEYS, DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        dp = tl.dot(do, tl.trans(v), input_precision="ieee")
        if (index >= count1) | (first < open_from) | (first + KEYS > open_to):
            scores = _hide(scores, first, tl.where(is_first, start1, start2), tl.where(is_first, end1, end2), KEYS)
        ds = tl.exp2(scores * (scale * 1.4426950408889634) - log[:, None]) * (dp - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")
    tl.store(out + at, (dq * scale).to(out.dtype.element_ty), mask=inside[:, None])


@jit
def _key_value_gradient(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    bounds: tl.tensor, logs: tl.tensor, gradient: tl.tensor, deltas: tl.tensor, readers: tl.tensor, key_out: tl.tensor,
    value_out: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    GROUP: tl.constexpr, STACK: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    key_head, reader = tl.program_id(0) % (HEADS // GROUP), readers + tl.program_id(0) // (HEADS // GROUP) * 5
    first, end, which = tl.load(reader), tl.load(reader + 1), tl.load(reader + 2)
    first_query, end_query = tl.load(reader + 3), tl.load(reader + 4)
    k, v = _key_tile(
        keys + key_head * DIM, values + key_head * DIM, key_stride, value_stride, first, num_keys, KEYS, DIM
    )
    key, within = first + tl.arange(0, KEYS), tl.arange(0, DIM)[None, :]
    starts = bounds + 2 * which * num_queries
    dk, dv = tl.zeros([KEYS, DIM], tl.float32), tl.zeros([KEYS, DIM], tl.float32)
    for index in range(tl.cdiv(end_query - first_query, ROWS // STACK) * (GROUP // STACK)):
        query = first_query + index // (GROUP // STACK) * (ROWS // STACK) + tl.arange(0, ROWS) // STACK
        head = key_head * GROUP + index % (GROUP // STACK) * STACK + tl.arange(0, ROWS) % STACK
        inside = query < end_query
        query = tl.minimum(query, num_queries - 1)
        rows = query.to(tl.int64) * HEADS + head
        q, do = tl.load(queries + rows[:, None] * DIM + within), tl.load(gradient + rows[:, None] * DIM + within)
        start, stop = tl.load(starts + query), tl.load(starts + num_queries + query, mask=inside, other=0)
        scores = tl.dot(k, tl.trans(q), input_precision="ieee")
        dp = tl.dot(v, tl.trans(do), input_precision="ieee")
        p = tl.exp2(scores * (scale * 1.4426950408889634) - tl.load(logs + rows)[None, :])
        p = tl.where((key[:, None] >= start[None, :]) & (key[:, None] < stop[None, :]), p, 0.0)
        dv = tl.dot(p.to(do.dtype), do, dv, input_precision="ieee")
        dk = tl.dot((p * (dp - tl.load(deltas + rows)[None, :])).to(q.dtype), q, dk, input_precision="ieee")
    at = (key.to(tl.int64)[:, None] * (HEADS // GROUP) + key_head) * DIM + within
    tl.store(key_out + at, (dk * scale).to(key_out.dtype.element_ty), mask=(key < end)[:, None])
    tl.store(value_out + at, dv.to(value_out.dtype.element_ty), mask=(key < end)[:, None])


def _launch(kernel: Any, tiling: Tiling, num_programs: int | None, query: Tensor, key: Tensor, *rest: Tensor) -> None:
    """Without `num_programs`, one for each tile of queries."""
    (num_queries, num_heads, dim), value = query.shape, rest[0]
    group = num_heads // key.shape[1]
    stack = min(group & -group, 8)
    num_programs = num_programs or -(-num_queries * stack // tiling.rows) * (num_heads // stack)
    kernel[(num_programs,)](
        query, key, value, key.stride(0), value.stride(0), *rest[1:], num_queries, len(key), dim**-0.5,
        num_heads, group, stack, dim, tiling.rows, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, attention: SpanAttention) -> Tensor:
        mixed, logs = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        tiling = _tilings(query.device, query.dtype, query.shape[2])[0]
        _launch(_attend, tiling, None, query, key, value, attention.bounds, mixed, logs)
        context.save_for_backward(query, key, value, mixed, logs)
        context.attention = attention
        return mixed

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        query, key, value, mixed, logs = context.saved_tensors
        _, by_queries, by_keys = _tilings(query.device, query.dtype, query.shape[2])
        inputs, readers = (query, key, value, context.attention.bounds), context.attention.readers(by_keys.keys)
        gradient, deltas = gradient.contiguous(), torch.empty_like(logs)
        grad_query, grad_key, grad_value = (part.new_empty(part.shape) for part in (query, key, value))
        _launch(_query_gradient, by_queries, None, *inputs, mixed, logs, gradient, deltas, grad_query)
        num_programs = len(readers) * key.shape[1]
        _launch(
            _key_value_gradient, by_keys, num_programs, *inputs, logs, gradient, deltas, readers, grad_key, grad_value
        )
        return grad_query, grad_key, grad_value, None


class SpanAttention:
    """Every query must see at least one key. The backward pass needs one key of the blocks for each query."""

    def __init__(self, spans: Spans, num_keys: int) -> None:
        self.bounds, self.num_keys = torch.stack(spans).flatten(1), num_keys
        self.block_size = spans.own_end.shape[1]
        self._readers: Tensor | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Attend.apply(query.contiguous(), key, value, self)

    def readers(self, tile: int) -> Tensor:
        """For each tile of keys, busiest first: its start and end, which range holds it, and the queries to visit."""
        if self._readers is None:
            num_context, parts = self.num_keys - self.bounds.shape[1], []
            for which, (start, end) in enumerate(((0, num_context), (num_context, self.num_keys))):
                firsts = torch.arange(start, end, tile, dtype=torch.int32, device=self.bounds.device)
                ends = (firsts + tile).clamp(max=end)
                # Blocks before the first that ends after a tile's start cannot see it; likewise from the far side.
                starts, stops = self.bounds[2 * which : 2 * which + 2].unflatten(1, (-1, self.block_size))
                latest_end = stops.amax(1).cummax(0).values
                earliest_start = starts.amin(1).flip(0).cummin(0).values.flip(0)
                first_block = torch.searchsorted(latest_end, firsts, right=True, out_int32=True)
                end_block = torch.searchsorted(earliest_start, ends, out_int32=True).maximum(first_block)
                first_query, end_query = first_block * self.block_size, end_block * self.block_size
                parts.append(torch.stack([firsts, ends, torch.full_like(firsts, which), first_query, end_query], 1))
            table = torch.cat(parts)
            self._readers = table[(table[:, 3] - table[:, 4]).argsort()]
        return self._readers
