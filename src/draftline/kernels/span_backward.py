"""The two backward Triton kernels of span attention: one for grad_q, and then one for grad_k and grad_v.

Each recomputes the attention probabilities from the log-sum-exp, and owns the rows that it writes, so neither needs
atomics. span_attention.py has the formulas, and span_forward.py describes the arguments that all the kernels share.
"""

from __future__ import annotations

from draftline.kernels.backend import jit, tl
from draftline.kernels.span_forward import load_kv_tile, load_spans, locate_query_tile, mask_scores


@jit
def span_attention_grad_q_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,  # shaped like q
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,  # shaped like q
    delta_ptr: tl.tensor,  # shaped like lse; written here for the next kernel
    grad_q_ptr: tl.tensor,  # shaped like q
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    softmax_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACKED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes delta and grad_q for one query tile. It visits key tiles as the forward kernel does."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    first_head, queries, row_mask = locate_query_tile(num_queries, NUM_HEADS, PACKED_HEADS, BLOCK_M)
    context_start, context_end, own_start, own_end = load_spans(spans_ptr, queries, num_queries)
    rows = queries.to(tl.int64) * NUM_HEADS + first_head + tl.arange(0, BLOCK_M) % PACKED_HEADS
    offsets = rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    q = tl.load(q_ptr + offsets)
    grad_out = tl.load(grad_out_ptr + offsets)
    lse = tl.load(lse_ptr + rows)
    delta = tl.sum(grad_out.to(tl.float32) * tl.load(out_ptr + offsets).to(tl.float32), 1)
    tl.store(delta_ptr + rows, delta, mask=row_mask)
    k_ptr += first_head // GROUP_SIZE * HEAD_DIM
    v_ptr += first_head // GROUP_SIZE * HEAD_DIM

    first_context_key = tl.min(context_start)
    first_own_key = tl.min(own_start)
    unmasked_start = tl.max(context_start)  # every row sees the keys from here to unmasked_end
    unmasked_end = tl.min(context_end)
    num_context_tiles = tl.cdiv(tl.max(context_end) - first_context_key, BLOCK_N)
    num_own_tiles = tl.cdiv(tl.max(own_end) - first_own_key, BLOCK_N)

    grad_q = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for tile in range(num_context_tiles + num_own_tiles):
        in_context = tile < num_context_tiles
        context_start_n = first_context_key + tile * BLOCK_N
        own_start_n = first_own_key + (tile - num_context_tiles) * BLOCK_N
        start_n = tl.where(in_context, context_start_n, own_start_n)
        k, v = load_kv_tile(k_ptr, v_ptr, k_row_stride, v_row_stride, start_n, num_keys, BLOCK_N, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        grad_p = tl.dot(grad_out, tl.trans(v), input_precision="ieee")
        needs_mask = (tile >= num_context_tiles) | (start_n < unmasked_start) | (start_n + BLOCK_N > unmasked_end)
        if needs_mask:
            span_start = tl.where(in_context, context_start, own_start)
            span_end = tl.where(in_context, context_end, own_end)
            scores = mask_scores(scores, start_n, span_start, span_end, BLOCK_N)
        p = tl.exp2(scores * (softmax_scale * LOG2_E) - lse[:, None])
        grad_scores = p * (grad_p - delta[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision="ieee")
    tl.store(grad_q_ptr + offsets, (grad_q * softmax_scale).to(grad_q_ptr.dtype.element_ty), mask=row_mask[:, None])


@jit
def span_attention_grad_kv_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    spans_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,  # shaped like q
    delta_ptr: tl.tensor,  # shaped like lse
    schedule_ptr: tl.tensor,  # [key tiles, 5]: see SpanAttention.key_tile_schedule
    grad_k_ptr: tl.tensor,  # shaped like k, contiguous
    grad_v_ptr: tl.tensor,  # shaped like v, contiguous
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    softmax_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACKED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes grad_k and grad_v for one key head of one key tile.

    It visits the queries that the schedule lists, with every head of the group. Scores are [BLOCK_N, BLOCK_M] here.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    NUM_KEY_HEADS: tl.constexpr = NUM_HEADS // GROUP_SIZE
    PACKS_PER_GROUP: tl.constexpr = GROUP_SIZE // PACKED_HEADS
    QUERIES_PER_TILE: tl.constexpr = BLOCK_M // PACKED_HEADS
    key_head = tl.program_id(0) % NUM_KEY_HEADS
    entry_ptr = schedule_ptr + tl.program_id(0) // NUM_KEY_HEADS * 5
    start_n = tl.load(entry_ptr)
    end_n = tl.load(entry_ptr + 1)
    span_index = tl.load(entry_ptr + 2)
    query_start = tl.load(entry_ptr + 3)
    query_end = tl.load(entry_ptr + 4)
    k_ptr += key_head * HEAD_DIM
    v_ptr += key_head * HEAD_DIM
    k, v = load_kv_tile(k_ptr, v_ptr, k_row_stride, v_row_stride, start_n, num_keys, BLOCK_N, HEAD_DIM)
    keys = start_n + tl.arange(0, BLOCK_N)
    dims = tl.arange(0, HEAD_DIM)[None, :]
    span_ptr = spans_ptr + 2 * span_index * num_queries

    grad_k = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    grad_v = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    for tile in range(tl.cdiv(query_end - query_start, QUERIES_PER_TILE) * PACKS_PER_GROUP):
        queries = query_start + tile // PACKS_PER_GROUP * QUERIES_PER_TILE + tl.arange(0, BLOCK_M) // PACKED_HEADS
        heads = key_head * GROUP_SIZE + tile % PACKS_PER_GROUP * PACKED_HEADS + tl.arange(0, BLOCK_M) % PACKED_HEADS
        row_mask = queries < query_end
        queries = tl.minimum(queries, num_queries - 1)
        rows = queries.to(tl.int64) * NUM_HEADS + heads
        q = tl.load(q_ptr + rows[:, None] * HEAD_DIM + dims)
        grad_out = tl.load(grad_out_ptr + rows[:, None] * HEAD_DIM + dims)
        span_start = tl.load(span_ptr + queries)
        span_end = tl.load(span_ptr + num_queries + queries, mask=row_mask, other=0)  # rows past the end see nothing
        scores = tl.dot(k, tl.trans(q), input_precision="ieee")
        grad_p = tl.dot(v, tl.trans(grad_out), input_precision="ieee")
        p = tl.exp2(scores * (softmax_scale * LOG2_E) - tl.load(lse_ptr + rows)[None, :])
        is_visible = (keys[:, None] >= span_start[None, :]) & (keys[:, None] < span_end[None, :])
        p = tl.where(is_visible, p, 0.0)
        grad_v = tl.dot(p.to(grad_out.dtype), grad_out, grad_v, input_precision="ieee")
        delta = tl.load(delta_ptr + rows)
        grad_scores = p * (grad_p - delta[None, :])
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision="ieee")

    offsets = (keys.to(tl.int64)[:, None] * NUM_KEY_HEADS + key_head) * HEAD_DIM + dims
    key_mask = (keys < end_n)[:, None]
    tl.store(grad_k_ptr + offsets, (grad_k * softmax_scale).to(grad_k_ptr.dtype.element_ty), mask=key_mask)
    tl.store(grad_v_ptr + offsets, grad_v.to(grad_v_ptr.dtype.element_ty), mask=key_mask)
