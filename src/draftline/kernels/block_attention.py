"""Attention from blocks of queries to a range of context and to their own block, built on PyTorch's kernels.

There are A blocks of B queries, Q = A·B. Keys are T rows of context followed by the Q rows of the blocks.
Queries are [Q, heads, D]; keys and values are [T + Q, key heads, D]; the result is shaped like the queries.
`DenseAttention` is the reference of the other two, and of the Triton kernels in span_attention.py.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

# What every attention backend is: a function from query, key and value to the output.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_FLEX_TILE = 128
_GATHERED_PER_CHUNK = 1 << 26  # elements of keys that `PerBlockAttention` copies at a time


class Spans(NamedTuple):
    """The two half-open ranges of keys that each query sees: in the context, and in its own block.

    Each field is [A, B] int32.
    """

    context_start: Tensor
    context_end: Tensor  # the same for all queries of a block
    own_start: Tensor
    own_end: Tensor

    def contain(self, keys: Tensor) -> Tensor:
        """Return the [A, B, n] mask of which queries see the key indices `keys`, which are [n] or [A, 1, n]."""
        in_context = (keys >= self.context_start[..., None]) & (keys < self.context_end[..., None])
        in_own_block = (keys >= self.own_start[..., None]) & (keys < self.own_end[..., None])
        return in_context | in_own_block


def _to_batch(x: Tensor) -> Tensor:
    """View [rows, heads, D] as PyTorch's attention layout, [1, heads, rows, D]."""
    return x.transpose(0, 1)[None]


def _from_batch(x: Tensor) -> Tensor:
    """View [1, heads, rows, D] as [rows, heads, D]."""
    return x[0].transpose(0, 1)


class DenseAttention:
    """SDPA of every query against every key, under a mask. It is also the fastest way for a single block."""

    def __init__(self, spans: Spans, num_keys: int) -> None:
        key_indices = torch.arange(num_keys, device=spans.own_end.device)
        self.mask = spans.contain(key_indices).flatten(0, 1)  # [Q, T + Q]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out = F.scaled_dot_product_attention(
            _to_batch(query), _to_batch(key), _to_batch(value), self.mask, enable_gqa=True
        )
        return _from_batch(out)


class PerBlockAttention:
    """SDPA with one batch entry for each block, holding a copy of the keys that the block may see.

    Those are the last `reach` keys before the end of its context, and its own.
    """

    def __init__(self, spans: Spans, num_keys: int, reach: int) -> None:
        num_blocks, block_size = spans.own_end.shape
        device = spans.own_end.device
        num_context = num_keys - num_blocks * block_size
        context_indices = spans.context_end[:, :1] + torch.arange(-reach, 0, device=device)
        own_indices = torch.arange(num_context, num_keys, device=device).view(num_blocks, block_size)
        key_indices = torch.cat([context_indices, own_indices], 1)
        self.mask = spans.contain(key_indices[:, None])  # [A, B, reach + B]
        self.key_indices = key_indices.clamp(min=0)  # [A, reach + B]; the mask hides those that were negative

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        num_blocks, keys_per_block = self.key_indices.shape
        block_queries = query.unflatten(0, (num_blocks, -1))
        elements_per_block = keys_per_block * key[0].numel()
        blocks_per_chunk = max(1, _GATHERED_PER_CHUNK // elements_per_block)
        if blocks_per_chunk >= num_blocks:
            return _attend_gathered(block_queries, self.key_indices, self.mask, key, value)

        chunks = zip(
            block_queries.split(blocks_per_chunk),
            self.key_indices.split(blocks_per_chunk),
            self.mask.split(blocks_per_chunk),
            strict=True,
        )
        outputs = []
        for queries, key_indices, mask in chunks:
            # Keeping every chunk's copies for the backward pass would undo the bound on memory.
            out = checkpoint(
                _attend_gathered, queries, key_indices, mask, key, value, use_reentrant=False, preserve_rng_state=False
            )
            outputs.append(out)
        return torch.cat(outputs)


def _gather(x: Tensor, indices: Tensor) -> Tensor:
    """Copy the rows `indices` [blocks, n] of `x` [rows, key heads, D], as [blocks, key heads, n, D]."""
    gathered = x.index_select(0, indices.flatten())
    return gathered.unflatten(0, indices.shape).transpose(1, 2)


def _attend_gathered(block_queries: Tensor, key_indices: Tensor, mask: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend from `block_queries` [blocks, B, heads, D] to the keys at `key_indices` [blocks, n].

    `mask` is [blocks, B, n], and the result [blocks · B, heads, D].
    """
    num_blocks, block_size, num_heads, head_dim = block_queries.shape
    group_size = num_heads // key.shape[1]
    key = _gather(key, key_indices)
    value = _gather(value, key_indices)
    # The heads that share a key head become further query rows, so that keys are not repeated.
    query = block_queries.transpose(1, 2).reshape(num_blocks, -1, group_size * block_size, head_dim)
    mask = mask.repeat(1, group_size, 1)[:, None]
    out = F.scaled_dot_product_attention(query, key, value, mask)
    out = out.reshape(num_blocks, num_heads, block_size, head_dim)
    return out.transpose(1, 2).flatten(0, 1)


def flex_kernel(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask) -> Tensor:
    """Call `flex_attention` on this module's layout. This is the function to compile for `FlexAttention`."""
    out = flex_attention(_to_batch(query), _to_batch(key), _to_batch(value), block_mask=block_mask, enable_gqa=True)
    assert isinstance(out, Tensor)
    return _from_batch(out)


class FlexAttention:
    """PyTorch's flex attention, which is block-sparse when `kernel` is compiled.

    Sorted anchors make neighbouring queries share most of their tiles of keys.
    """

    def __init__(self, spans: Spans, num_keys: int, kernel: Callable[..., Tensor] = flex_kernel) -> None:
        self.kernel = kernel
        context_start = spans.context_start.flatten().contiguous()
        context_end = spans.context_end.flatten().contiguous()
        own_start = spans.own_start.flatten().contiguous()
        own_end = spans.own_end.flatten().contiguous()

        def mask_mod(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            in_context = (kv_idx >= context_start[q_idx]) & (kv_idx < context_end[q_idx])
            in_own_block = (kv_idx >= own_start[q_idx]) & (kv_idx < own_end[q_idx])
            return in_context | in_own_block

        tile_starts = torch.arange(0, num_keys, _FLEX_TILE, device=own_end.device)
        context_tiles = _tile_coverage(context_start, context_end, tile_starts)
        own_tiles = _tile_coverage(own_start, own_end, tile_starts)
        partial_tiles = (context_tiles.touched | own_tiles.touched) & ~context_tiles.full
        kv_num_blocks, kv_indices = _list_tiles(partial_tiles)
        full_kv_num_blocks, full_kv_indices = _list_tiles(context_tiles.full)
        self.block_mask = BlockMask.from_kv_blocks(
            kv_num_blocks,
            kv_indices,
            full_kv_num_blocks,
            full_kv_indices,
            BLOCK_SIZE=_FLEX_TILE,
            mask_mod=mask_mod,
            seq_lengths=(len(own_end), num_keys),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.kernel(query, key, value, self.block_mask)


class _TileCoverage(NamedTuple):
    """Which tiles of the attention matrix a range of keys reaches. Each field is [query tiles, key tiles] bool."""

    touched: Tensor  # some query may see some key
    full: Tensor  # every query sees every key, so the tile needs no mask


def _tile_coverage(start: Tensor, end: Tensor, tile_starts: Tensor) -> _TileCoverage:
    """Compare each query's range, `start` and `end` [Q], with the key tiles at `tile_starts` [key tiles]."""
    start = _split_into_tiles(start)
    end = _split_into_tiles(end)
    tile_ends = tile_starts + _FLEX_TILE
    touched = (start.amin(1, keepdim=True) < tile_ends) & (end.amax(1, keepdim=True) > tile_starts)
    full = (start.amax(1, keepdim=True) <= tile_starts) & (end.amin(1, keepdim=True) >= tile_ends)
    return _TileCoverage(touched, full)


def _split_into_tiles(bound: Tensor) -> Tensor:
    """Reshape [Q] to [query tiles, tile size], filling the last tile with copies of the last query's bound."""
    num_padding = -len(bound) % _FLEX_TILE
    padded = torch.cat([bound, bound[-1:].expand(num_padding)])
    return padded.view(-1, _FLEX_TILE)


def _list_tiles(selected: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a [query tiles, key tiles] mask to `BlockMask`'s form: each row's count, and its chosen columns first."""
    flags = selected.int()[None, None]
    counts = flags.sum(-1, dtype=torch.int32)
    indices = flags.argsort(dim=-1, descending=True, stable=True).int()
    return counts, indices
