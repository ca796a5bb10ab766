"""Attention from blocks of queries to a stretch of context and to their own block.

A blocks of B queries, Q = A·B. Keys are T rows of context followed by the Q rows of the blocks.
Queries are [Q, heads, D]; keys and values are [T + Q, key heads, D]; the result is shaped like the queries.
`DenseAttention` is the twin of the other two.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_TILE = 128
_GATHERED_PER_CHUNK = 1 << 26  # elements of keys that the per-block kernel copies at a time


class Spans(NamedTuple):
    """The two half-open ranges of keys that each query sees. Each field is [A, B] int32."""

    context_start: Tensor
    context_end: Tensor  # the same for all queries of a block
    own_start: Tensor
    own_end: Tensor

    def contain(self, keys: Tensor) -> Tensor:
        """[A, B, n] visibility of `keys`, which is [n] or [A, 1, n]."""
        context_start, context_end, own_start, own_end = (bound[..., None] for bound in self)
        return ((keys >= context_start) & (keys < context_end)) | ((keys >= own_start) & (keys < own_end))


class DenseAttention:
    """Every query against every key, under a mask. Also the fastest way for a single block."""

    def __init__(self, spans: Spans, num_keys: int) -> None:
        self.mask = spans.contain(torch.arange(num_keys, device=spans.own_end.device)).flatten(0, 1)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (rows.transpose(0, 1)[None] for rows in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, self.mask, enable_gqa=True)[0].transpose(0, 1)


class PerBlockAttention:
    """One batch entry for each block, holding a copy of the `reach` context keys before its end and its own keys."""

    def __init__(self, spans: Spans, num_keys: int, reach: int) -> None:
        num_blocks, block_size = spans.own_end.shape
        device = spans.own_end.device
        context = spans.context_end[:, :1] + torch.arange(-reach, 0, device=device)
        own = torch.arange(num_keys - num_blocks * block_size, num_keys, device=device).view(num_blocks, block_size)
        keys = torch.cat([context, own], 1)
        self.mask = spans.contain(keys[:, None])
        self.keys = keys.clamp(min=0)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = query.unflatten(0, (len(self.keys), -1))
        size = max(1, _GATHERED_PER_CHUNK // (self.keys.shape[1] * key[0].numel()))
        if size >= len(blocks):
            return _attend_gathered(blocks, self.keys, self.mask, key, value)
        # Keeping every chunk's copies for the backward pass would undo the bound on memory.
        return torch.cat(
            [
                checkpoint(_attend_gathered, *chunk, key, value, use_reentrant=False, preserve_rng_state=False)
                for chunk in zip(blocks.split(size), self.keys.split(size), self.mask.split(size), strict=True)
            ]
        )


def _attend_gathered(blocks: Tensor, keys: Tensor, mask: Tensor, key: Tensor, value: Tensor) -> Tensor:
    num_blocks, block_size, num_heads, head_dim = blocks.shape
    group = num_heads // key.shape[1]
    key, value = (
        rows.index_select(0, keys.flatten()).unflatten(0, keys.shape).transpose(1, 2) for rows in (key, value)
    )
    # The heads that share a key head become further query rows, so that keys are not repeated.
    query = blocks.transpose(1, 2).reshape(num_blocks, -1, group * block_size, head_dim)
    mixed = F.scaled_dot_product_attention(query, key, value, mask.repeat(1, group, 1)[:, None])
    return mixed.reshape(num_blocks, num_heads, block_size, head_dim).transpose(1, 2).flatten(0, 1)


def flex_kernel(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask) -> Tensor:
    query, key, value = (rows.transpose(0, 1)[None] for rows in (query, key, value))
    mixed = flex_attention(query, key, value, block_mask=block_mask, enable_gqa=True)
    assert isinstance(mixed, Tensor)
    return mixed[0].transpose(0, 1)


class FlexAttention:
    """Block-sparse, when compiled. Sorted anchors make neighbouring queries share most of their tiles of keys."""

    def __init__(self, spans: Spans, num_keys: int, kernel: Callable[..., Tensor] = flex_kernel) -> None:
        self.kernel = kernel
        context_start, context_end, own_start, own_end = (bound.flatten().contiguous() for bound in spans)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            in_context = (key >= context_start[query]) & (key < context_end[query])
            return in_context | ((key >= own_start[query]) & (key < own_end[query]))

        edges = torch.arange(0, num_keys, _TILE, device=own_end.device)
        touched, covered = _tiles(context_start, context_end, edges)
        touched = touched | _tiles(own_start, own_end, edges)[0]
        self.block_mask = BlockMask.from_kv_blocks(
            *_listed(touched & ~covered),
            *_listed(covered),
            BLOCK_SIZE=_TILE,
            mask_mod=visible,
            seq_lengths=(len(own_end), num_keys),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.kernel(query, key, value, self.block_mask)


def _tiles(start: Tensor, end: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """[query tiles, key tiles]: where some query may see some key, and where every query sees every key."""
    start, end = (torch.cat([bound, bound[-1:].expand(-len(bound) % _TILE)]).view(-1, _TILE) for bound in (start, end))
    touched = (start.amin(1, keepdim=True) < edges + _TILE) & (end.amax(1, keepdim=True) > edges)
    covered = (start.amax(1, keepdim=True) <= edges) & (end.amin(1, keepdim=True) >= edges + _TILE)
    return touched, covered


def _listed(table: Tensor) -> tuple[Tensor, Tensor]:
    """A table of tiles as flex attention wants it: for each row, a count and the chosen columns first."""
    numbers = table.int()[None, None]
    return numbers.sum(-1, dtype=torch.int32), numbers.argsort(dim=-1, descending=True, stable=True).int()
