"""The forward Triton kernel of span attention, and the tile helpers that its backward kernels share.

span_attention.py has the formulas and launches the kernels. All three take these arguments:

  q_ptr          [num_queries, NUM_HEADS, HEAD_DIM], contiguous
  k_ptr, v_ptr   [num_keys, key heads, HEAD_DIM], contiguous within a row
  spans_ptr      [4, num_queries] int32: context_start, context_end, own_start, own_end
  lse_ptr        [num_queries, NUM_HEADS] fp32: the log-sum-exp of the scaled scores, in base 2
  GROUP_SIZE     query heads for each key head
  PACKED_HEADS   heads of one group that share a tile
  BLOCK_M        rows of a query tile: BLOCK_M / PACKED_HEADS queries, each with PACKED_HEADS heads
  BLOCK_N        keys of a key tile
"""

from __future__ import annotations

from draftline.kernels.backend import jit, tl


@jit
def locate_query_tile(
    num_queries: tl.tensor,
    NUM_HEADS: tl.constexpr,
    PACKED_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple:
    """Return this program's first head, the query of each of its BLOCK_M rows, and which rows exist.

    Rows past the end repeat the last query, so that loads need no mask.
    """
    NUM_PACKS: tl.constexpr = NUM_HEADS // PACKED_HEADS
    first_head = (tl.program_id(0) % NUM_PACKS) * PACKED_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // NUM_PACKS  # late queries see the most keys, so they go first
    queries = tile * (BLOCK_M // PACKED_HEADS) + tl.arange(0, BLOCK_M) // PACKED_HEADS
    row_mask = queries < num_queries
    queries = tl.minimum(queries, num_queries - 1)
    return first_head, queries, row_mask


@jit
def load_spans(spans_ptr: tl.tensor, queries: tl.tensor, num_queries: tl.tensor) -> tuple:
    """Return the two ranges of keys that each of `queries` sees."""
    context_start = tl.load(spans_ptr + queries)
    context_end = tl.load(spans_ptr + num_queries + queries)
    own_start = tl.load(spans_ptr + 2 * num_queries + queries)
    own_end = tl.load(spans_ptr + 3 * num_queries + queries)
    return context_start, context_end, own_start, own_end


@jit
def load_kv_tile(
    k_ptr: tl.tensor,  # at this tile's key head
    v_ptr: tl.tensor,  # likewise
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    start_n: tl.tensor,
    num_keys: tl.tensor,
    BLOCK_N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple:
    """Load the keys and values from `start_n` on, each [BLOCK_N, HEAD_DIM].

    Rows past the end repeat the last one. No range holds them, so the attention mask hides them.
    """
    keys = tl.minimum(start_n + tl.arange(0, BLOCK_N), num_keys - 1).to(tl.int64)[:, None]
    dims = tl.arange(0, HEAD_DIM)[None, :]
    k = tl.load(k_ptr + keys * k_row_stride + dims)
    v = tl.load(v_ptr + keys * v_row_stride + dims)
    return k, v


@jit
def mask_scores(
    scores: tl.tensor,  # [BLOCK_M, BLOCK_N], for the keys from start_n on
    start_n: tl.tensor,
    span_start: tl.tensor,  # [BLOCK_M]
    span_end: tl.tensor,  # [BLOCK_M]
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Set the scores of keys outside each row's range to -inf."""
    keys = (start_n + tl.arange(0, BLOCK_N))[None, :]
    is_visible = (keys >= span_start[:, None]) & (keys < span_end[:, None])
    return tl.where(is_visible, scores, -float("inf"))


@jit
def span_attention_forward_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,  # shaped like q
    lse_ptr: tl.tensor,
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
    """One program computes the output and the log-sum-exp of one query tile, with an online softmax.

    One loop visits the key tiles that its rows' context ranges reach, and then those that their own ranges reach.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    first_head, queries, row_mask = locate_query_tile(num_queries, NUM_HEADS, PACKED_HEADS, BLOCK_M)
    context_start, context_end, own_start, own_end = load_spans(spans_ptr, queries, num_queries)
    rows = queries.to(tl.int64) * NUM_HEADS + first_head + tl.arange(0, BLOCK_M) % PACKED_HEADS
    offsets = rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    q = tl.load(q_ptr + offsets)
    k_ptr += first_head // GROUP_SIZE * HEAD_DIM
    v_ptr += first_head // GROUP_SIZE * HEAD_DIM

    first_context_key = tl.min(context_start)
    first_own_key = tl.min(own_start)
    unmasked_start = tl.max(context_start)  # every row sees the keys from here to unmasked_end
    unmasked_end = tl.min(context_end)
    num_context_tiles = tl.cdiv(tl.max(context_end) - first_context_key, BLOCK_N)
    num_own_tiles = tl.cdiv(tl.max(own_end) - first_own_key, BLOCK_N)

    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    qk_scale = softmax_scale * LOG2_E  # for exp2
    for tile in range(num_context_tiles + num_own_tiles):
        in_context = tile < num_context_tiles
        context_start_n = first_context_key + tile * BLOCK_N
        own_start_n = first_own_key + (tile - num_context_tiles) * BLOCK_N
        start_n = tl.where(in_context, context_start_n, own_start_n)
        k, v = load_kv_tile(k_ptr, v_ptr, k_row_stride, v_row_stride, start_n, num_keys, BLOCK_N, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        needs_mask = (tile >= num_context_tiles) | (start_n < unmasked_start) | (start_n + BLOCK_N > unmasked_end)
        if needs_mask:
            span_start = tl.where(in_context, context_start, own_start)
            span_end = tl.where(in_context, context_end, own_end)
            scores = mask_scores(scores, start_n, span_start, span_end, BLOCK_N)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        p = tl.exp2(scores * qk_scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    tl.store(out_ptr + offsets, (acc / row_sum[:, None]).to(out_ptr.dtype.element_ty), mask=row_mask[:, None])
    tl.store(lse_ptr + rows, row_max + tl.log2(row_sum), mask=row_mask)
