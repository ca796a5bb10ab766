"""Top-k routing for a mixture of experts, and the weighted sum of the experts' outputs. Forward only.

  p = softmax(logits);   y = Σ_{e in the top k of p} p_e · expert_e(x)

Each token has k *routed rows*, one for each of its experts. grouped_matmul.py wants these rows grouped by expert, with
each group padded to whole tiles. How large the groups are is known only on the device, so buffers have room for the
worst case and the host never waits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, power_of_two, runs_triton, tl
from draftline.kernels.rows import load_fp32

TILE_ROWS = 128  # each expert's group of routed rows starts at a multiple of this

_TOP_K_TILE_ELEMENTS = 4096
_COMBINE_BLOCK_SIZE = 1024


class Choices(NamedTuple):
    """The experts that each token has chosen, the likeliest first. Of equal ones, the lower number comes first."""

    experts: Tensor  # [tokens, k] int32
    weights: Tensor  # [tokens, k] fp32
    ranks: Tensor  # [tokens, k] int32: the token's place among those that chose the expert, in any order
    counts: Tensor  # [experts] int32


class Routing(NamedTuple):
    """Where each token's routed rows lie. All but the weights are int32."""

    rows: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k] fp32
    row_tokens: Tensor  # [max tiles · TILE_ROWS]: each routed row's token, and 0 for padding
    tile_experts: Tensor  # [max tiles]: each tile's expert, of which only the first `num_tiles` are valid
    num_tiles: Tensor  # []


def _reference_top_k(logits: Tensor, top_k: int, renormalise: bool) -> Choices:
    ordered = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    weights = ordered.values[:, :top_k].contiguous()
    experts = ordered.indices[:, :top_k]
    if renormalise:
        weights /= weights.sum(1, keepdim=True)
    is_chosen = torch.zeros_like(logits, dtype=torch.int32).scatter_(1, experts, 1)  # [tokens, experts]
    ranks = (is_chosen.cumsum(0) - 1).gather(1, experts)
    return Choices(experts.int(), weights, ranks.int(), is_chosen.sum(0).int())


@jit
def _top_k_kernel(
    logits_ptr: tl.tensor,  # [tokens, NUM_EXPERTS]
    experts_ptr: tl.tensor,  # [tokens, TOP_K]
    weights_ptr: tl.tensor,  # [tokens, TOP_K]
    ranks_ptr: tl.tensor,  # [tokens, TOP_K]
    counts_ptr: tl.tensor,  # [NUM_EXPERTS], zeroed
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """One program chooses the experts of BLOCK_TOKENS tokens, and reserves places for them in the experts' groups."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    experts = tl.arange(0, BLOCK_EXPERTS)
    token_mask = tokens < num_tokens
    expert_mask = experts < NUM_EXPERTS
    mask = token_mask[:, None] & expert_mask[None, :]
    logits = load_fp32(logits_ptr + tokens[:, None] * NUM_EXPERTS + experts[None, :], mask)
    logits = tl.where(expert_mask[None, :], logits, -float("inf"))
    scores = tl.exp(logits - tl.max(logits, 1)[:, None])

    slots = tl.full([BLOCK_TOKENS, BLOCK_EXPERTS], TOP_K, tl.int32)  # which choice each expert is; TOP_K for none
    # A NaN, which compares with nothing, is taken first. So every token still gets TOP_K experts that exist.
    candidates = tl.where(expert_mask[None, :], tl.where(scores <= 1, scores, 2.0), -1.0)
    for slot in tl.static_range(TOP_K):
        is_best = experts[None, :] == tl.argmax(candidates, 1, tie_break_left=True)[:, None]
        slots = tl.where(is_best, slot, slots)
        candidates = tl.where(is_best, -1.0, candidates)
    is_chosen = (slots < TOP_K) & mask
    if RENORMALISE:
        scores = tl.where(slots < TOP_K, scores, 0.0)
    weights = scores / tl.sum(scores, 1)[:, None]

    # Programs get their places in any order. That changes no result, since a matmul treats each row alone.
    chosen = is_chosen.to(tl.int32)
    first_ranks = tl.atomic_add(counts_ptr + experts, tl.sum(chosen, 0), mask=expert_mask, sem="relaxed")
    ranks = first_ranks[None, :] + tl.cumsum(chosen, 0) - 1

    offsets = tokens[:, None] * TOP_K + slots
    tl.store(experts_ptr + offsets, experts[None, :], mask=is_chosen)
    tl.store(weights_ptr + offsets, weights, mask=is_chosen)
    tl.store(ranks_ptr + offsets, ranks, mask=is_chosen)


def choose_experts(logits: Tensor, top_k: int, renormalise: bool) -> Choices:
    """Take the top k of the softmax of contiguous `logits` [tokens, experts]. `renormalise` makes them sum to 1."""
    if not runs_triton(logits):
        return _reference_top_k(logits, top_k, renormalise)
    num_tokens, num_experts = logits.shape
    choices = Choices(
        experts=logits.new_empty(num_tokens, top_k, dtype=torch.int32),
        weights=logits.new_empty(num_tokens, top_k, dtype=torch.float32),
        ranks=logits.new_empty(num_tokens, top_k, dtype=torch.int32),
        counts=logits.new_zeros(num_experts, dtype=torch.int32),
    )
    block_experts = power_of_two(num_experts)
    block_tokens = max(1, _TOP_K_TILE_ELEMENTS // max(block_experts, 64))
    _top_k_kernel[(cdiv(num_tokens, block_tokens),)](
        logits,
        *choices,
        num_tokens,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALISE=renormalise,
        BLOCK_TOKENS=block_tokens,
        BLOCK_EXPERTS=block_experts,
        num_warps=8,
    )
    return choices


def max_routed_rows(num_tokens: int, top_k: int, num_experts: int) -> int:
    """Return how many routed rows there can be, with their padding."""
    num_choices = num_tokens * top_k
    max_padding = min(num_experts, num_choices) * (TILE_ROWS - 1)
    return (num_choices + max_padding) // TILE_ROWS * TILE_ROWS


def group_by_expert(choices: Choices) -> Routing:
    """Lay the routed rows out by expert, each group from the start of a tile."""
    num_tokens, top_k = choices.experts.shape
    device = choices.experts.device
    max_rows = max_routed_rows(num_tokens, top_k, len(choices.counts))
    group_tiles = (choices.counts + (TILE_ROWS - 1)) // TILE_ROWS  # [experts]
    end_tiles = group_tiles.cumsum(0, dtype=torch.int32)
    first_rows = (end_tiles - group_tiles) * TILE_ROWS
    rows = first_rows[choices.experts] + choices.ranks

    row_tokens = rows.new_zeros(max_rows)
    row_tokens[rows] = torch.arange(num_tokens, dtype=torch.int32, device=device)[:, None]
    tiles = torch.arange(max_rows // TILE_ROWS, dtype=torch.int32, device=device)
    tile_experts = torch.searchsorted(end_tiles, tiles, right=True, out_int32=True)
    return Routing(rows, choices.weights, row_tokens, tile_experts, end_tiles[-1])


def _reference_combine(routed: Tensor, routing: Routing, shared: Tensor | None, shared_logits: Tensor | None) -> Tensor:
    total = torch.einsum("tk,tkw->tw", routing.weights, routed[routing.rows].float())
    if shared is not None and shared_logits is not None:
        total += shared_logits.float().sigmoid() * shared
    return total.to(routed.dtype)


@jit
def _combine_kernel(
    routed_ptr: tl.tensor,  # [routed rows, WIDTH]
    rows_ptr: tl.tensor,  # [tokens, TOP_K]
    weights_ptr: tl.tensor,  # [tokens, TOP_K]
    shared_ptr: tl.tensor,  # [tokens, WIDTH], or None
    shared_logits_ptr: tl.tensor,  # [tokens], or None
    out_ptr: tl.tensor,  # [tokens, WIDTH]
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program sums BLOCK_SIZE columns of one token's routed rows, in a fixed order."""
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < WIDTH
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    for slot in tl.static_range(TOP_K):
        row = tl.load(rows_ptr + token * TOP_K + slot).to(tl.int64)
        weight = tl.load(weights_ptr + token * TOP_K + slot)
        total += weight * load_fp32(routed_ptr + row * WIDTH + offsets, mask)
    if shared_ptr is not None:
        gate = tl.sigmoid(tl.load(shared_logits_ptr + token).to(tl.float32))
        total += gate * load_fp32(shared_ptr + token * WIDTH + offsets, mask)
    tl.store(out_ptr + token * WIDTH + offsets, total.to(out_ptr.dtype.element_ty), mask=mask)


def combine(
    routed: Tensor, routing: Routing, shared: Tensor | None = None, shared_logits: Tensor | None = None
) -> Tensor:
    """Return each token's weighted sum [tokens, width] of its rows of `routed` [routed rows, width].

    A shared expert's output `shared` [tokens, width] is added with the weight sigmoid(`shared_logits`) [tokens, 1].
    """
    if not runs_triton(routed):
        return _reference_combine(routed, routing, shared, shared_logits)
    num_tokens, top_k = routing.rows.shape
    width = routed.shape[1]
    out = routed.new_empty(num_tokens, width)
    _combine_kernel[(num_tokens, cdiv(width, _COMBINE_BLOCK_SIZE))](
        routed,
        routing.rows,
        routing.weights,
        shared,
        shared_logits,
        out,
        TOP_K=top_k,
        WIDTH=width,
        BLOCK_SIZE=_COMBINE_BLOCK_SIZE,
    )
    return out
