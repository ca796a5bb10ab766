"""Span attention's forward kernel for Hopper, with the arguments and results of the one in span_forward.py.

Keys and values arrive through tensor descriptors, [num_keys, key heads * HEAD_DIM]. The key tiles that every row sees
whole have a loop of their own, with no mask and no branch.
"""

from __future__ import annotations

from torch import Tensor

from draftline.kernels.backend import cdiv, jit, tl
from draftline.kernels.span_forward import load_spans, locate_query_tile, mask_scores
from draftline.kernels.tiles import tiles_of

_BLOCK_SIZE = 64  # rows of a query tile, and keys of a key tile

# By head size: as many as leave room for two programs on a multiprocessor, so that one's softmax overlaps the other's
# matmuls.
TMA_STAGES = {128: 3, 256: 1}


@jit
def _add_values(
    scores: tl.tensor,  # [BLOCK_M, BLOCK_N]
    qk_scale: tl.tensor,
    v_tiles: tl.tensor_descriptor,
    start_n: tl.tensor,
    col: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
) -> tuple:
    """One step of the online softmax: return `row_max`, `row_sum` and `acc` with one more key tile."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
    p = tl.exp2(scores * qk_scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(p, 1)
    v = v_tiles.load([start_n, col])  # only now, so that the scores' matmul does not wait for it
    acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
    return new_max, row_sum, acc


@jit
def _span_attention_tma_kernel(
    q_ptr: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    num_queries: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACKED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes the output and the log-sum-exp of one query tile."""
    QK_SCALE: tl.constexpr = HEAD_DIM**-0.5 * 1.4426950408889634  # times log2(e), for exp2
    first_head, queries, row_mask = locate_query_tile(num_queries, NUM_HEADS, PACKED_HEADS, BLOCK_M)
    context_start, context_end, own_start, own_end = load_spans(spans_ptr, queries, num_queries)
    rows = queries.to(tl.int64) * NUM_HEADS + first_head + tl.arange(0, BLOCK_M) % PACKED_HEADS
    offsets = rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    q = tl.load(q_ptr + offsets)
    col = first_head // GROUP_SIZE * HEAD_DIM

    first_context_key = tl.min(context_start)
    first_own_key = tl.min(own_start)
    num_context_tiles = tl.cdiv(tl.max(context_end) - first_context_key, BLOCK_N)
    num_own_tiles = tl.cdiv(tl.max(own_end) - first_own_key, BLOCK_N)
    first_unmasked = tl.cdiv(tl.max(context_start) - first_context_key, BLOCK_N)
    num_unmasked = tl.maximum((tl.min(context_end) - first_context_key) // BLOCK_N - first_unmasked, 0)

    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for tile in range(first_unmasked, first_unmasked + num_unmasked):
        start_n = first_context_key + tile * BLOCK_N
        scores = tl.dot(q, k_tiles.load([start_n, col]).T)
        row_max, row_sum, acc = _add_values(scores, QK_SCALE, v_tiles, start_n, col, row_max, row_sum, acc)
    for index in range(num_context_tiles + num_own_tiles - num_unmasked):
        tile = tl.where(index < first_unmasked, index, index + num_unmasked)
        in_context = tile < num_context_tiles
        own_start_n = first_own_key + (tile - num_context_tiles) * BLOCK_N
        start_n = tl.where(in_context, first_context_key + tile * BLOCK_N, own_start_n)
        span_start = tl.where(in_context, context_start, own_start)
        span_end = tl.where(in_context, context_end, own_end)
        scores = mask_scores(tl.dot(q, k_tiles.load([start_n, col]).T), start_n, span_start, span_end, BLOCK_N)
        row_max, row_sum, acc = _add_values(scores, QK_SCALE, v_tiles, start_n, col, row_max, row_sum, acc)
    tl.store(out_ptr + offsets, (acc / row_sum[:, None]).to(out_ptr.dtype.element_ty), mask=row_mask[:, None])
    tl.store(lse_ptr + rows, row_max + tl.log2(row_sum), mask=row_mask)


def tma_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, packed_heads: int, out: Tensor, lse: Tensor
) -> None:
    """Fill `out` and `lse`. The head size is one of those in `TMA_STAGES`."""
    num_queries, num_heads, head_dim = query.shape
    num_programs = cdiv(num_queries * packed_heads, _BLOCK_SIZE) * (num_heads // packed_heads)
    _span_attention_tma_kernel[(num_programs,)](
        query,
        tiles_of(key.flatten(1), _BLOCK_SIZE, head_dim),
        tiles_of(value.flatten(1), _BLOCK_SIZE, head_dim),
        spans,
        out,
        lse,
        num_queries,
        NUM_HEADS=num_heads,
        GROUP_SIZE=num_heads // key.shape[1],
        PACKED_HEADS=packed_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=_BLOCK_SIZE,
        BLOCK_N=_BLOCK_SIZE,
        num_warps=4,
        num_stages=TMA_STAGES[head_dim],
    )
