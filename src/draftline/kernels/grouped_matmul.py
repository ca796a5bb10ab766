"""The two grouped matmuls of a mixture of SwiGLU experts, in the model's dtype or in FP8. Forward only.

For a routed row of the token x and the expert e, as routing.py lays them out:

  h = SiLU(W_gate[e] x) · W_up[e] x
  y = W_down[e] h

The experts' weights are stacked along their rows, in FP8 with a scale for each row. A tile of routed rows has one
expert, so both kernels are plain tiled matmuls that look up where their weights start. They are persistent: one
program on each multiprocessor takes tile after tile, and reads on the device how many there are. Rows of padding are
computed like any others, and nothing reads the results.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels import tiles
from draftline.kernels.backend import cdiv, jit, runs_triton, tl
from draftline.kernels.linear import matmul
from draftline.kernels.routing import TILE_ROWS, Routing
from draftline.kernels.rows import Rows, sigmoid
from draftline.kernels.swiglu import reference_swiglu
from draftline.kernels.tiles import Gpu, tiles_of

_RUN_LENGTH = 8  # see `interleave_gate_up`


class _Tiling(NamedTuple):
    """The launch configuration of one kernel."""

    block_n: int  # rows of weights that a tile multiplies by
    block_k: int
    num_warps: int
    num_stages: int


def _tiling(gpu: Gpu, dtype: torch.dtype, max_stages: int) -> _Tiling:
    """Choose the launch configuration for operands of `dtype`. It is fixed, so that start-up autotunes nothing.

    `max_stages` is how many of the largest tiles fit a large shared memory beside the kernel's output.
    """
    if dtype == torch.float32:
        return _Tiling(block_n=64, block_k=16, num_warps=8, num_stages=2)
    if gpu.has_large_shared_memory:
        return _Tiling(block_n=256, block_k=128 // dtype.itemsize, num_warps=8, num_stages=max_stages)
    return _Tiling(block_n=128, block_k=64 // dtype.itemsize, num_warps=8, num_stages=3)


def interleave_gate_up(stacked: Tensor) -> Tensor:
    """Reorder [experts, 2 · width, hidden], gate rows before up rows, as `grouped_gate_up` wants its weights.

    The result is [experts · 2 · width, hidden], in which 8 gate rows and their 8 up rows take turns. So one matmul
    gives a tile both projections, and the tensor cores leave each gate in the same thread as its up.
    """
    runs = stacked.unflatten(1, (2, -1, _RUN_LENGTH))  # [experts, gate or up, runs, run length, hidden]
    return runs.transpose(1, 2).flatten(0, 3)


def _groups(routing: Routing) -> Iterator[tuple[int, slice]]:
    """Yield each chosen expert and its routed rows, without the padding. For the references: it reads to the host."""
    row_experts = routing.tile_experts[routing.rows.flatten() // TILE_ROWS]
    start = 0
    for expert, count in enumerate(row_experts.bincount().tolist()):
        if count:
            yield expert, slice(start, start + count)
        start += cdiv(count, TILE_ROWS) * TILE_ROWS


def _reference_gate_up(x: Rows, weights: Rows, width: int, routing: Routing, out: Tensor) -> None:
    for expert, rows in _groups(routing):
        tokens = routing.row_tokens[rows]
        gathered = Rows(x.values[tokens])
        if x.scales is not None:
            gathered = Rows(gathered.values, x.scales[tokens])
        expert_weights = weights.part(slice(expert * 2 * width, (expert + 1) * 2 * width))
        runs = matmul(gathered, expert_weights, torch.float32).float().unflatten(1, (-1, 2 * _RUN_LENGTH))
        out[rows] = reference_swiglu(runs).flatten(1)


@jit
def _gate_up_kernel(
    x_ptr: tl.tensor,  # [tokens, HIDDEN]
    x_scales_ptr: tl.tensor,  # [tokens], or None
    weights_desc: tl.tensor_descriptor,  # [experts * 2 * WIDTH, HIDDEN], interleaved
    weight_scales_ptr: tl.tensor,  # [experts * 2 * WIDTH], or None
    out_desc: tl.tensor_descriptor,  # [routed rows, WIDTH]
    row_tokens_ptr: tl.tensor,  # [routed rows]
    tile_experts_ptr: tl.tensor,  # [row tiles]
    row_tiles_ptr: tl.tensor,  # []: how many are in use
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Program p of P computes tiles p, p + P, ... of h, each BLOCK_N / 2 wide, and gathers their tokens."""
    COLUMN_TILES: tl.constexpr = (2 * WIDTH + BLOCK_N - 1) // BLOCK_N
    num_tiles = tl.load(row_tiles_ptr) * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        first_row = tile // COLUMN_TILES * BLOCK_M
        first_column = tile % COLUMN_TILES * BLOCK_N
        weight_row = tl.load(tile_experts_ptr + tile // COLUMN_TILES) * 2 * WIDTH + first_column
        tokens = tl.load(row_tokens_ptr + first_row + tl.arange(0, BLOCK_M))

        gate_up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, HIDDEN, BLOCK_K):
            dims = k + tl.arange(0, BLOCK_K)
            if HIDDEN % BLOCK_K:
                dims %= HIDDEN  # past its end a row starts again, where the weights are zero
            x = tl.load(x_ptr + tokens.to(tl.int64)[:, None] * HIDDEN + dims[None, :])
            gate_up = tl.dot(x, weights_desc.load([weight_row, k]).T, gate_up, input_precision="ieee")

        if x_scales_ptr is not None:
            columns = tl.arange(0, BLOCK_N)
            weight_scales = tl.load(weight_scales_ptr + weight_row + columns, mask=first_column + columns < 2 * WIDTH)
            gate_up *= tl.load(x_scales_ptr + tokens)[:, None] * weight_scales[None, :]
        runs = gate_up.reshape(BLOCK_M, BLOCK_N // (2 * RUN_LENGTH), 2, RUN_LENGTH)
        gate, up = runs.permute(0, 1, 3, 2).split()
        h = (gate * sigmoid(gate) * up).reshape(BLOCK_M, BLOCK_N // 2)
        out_desc.store([first_row, first_column // 2], h.to(out_desc.dtype))


def grouped_gate_up(x: Rows, weights: Rows, width: int, routing: Routing, dtype: torch.dtype) -> Tensor:
    """Return h [routed rows, width]. `x` is contiguous [tokens, hidden], and `weights` are interleaved."""
    out = x.values.new_empty(len(routing.row_tokens), width, dtype=dtype)
    if not runs_triton(out):
        _reference_gate_up(x, weights, width, routing, out.zero_())
        return out
    gpu = tiles.describe_gpu(out.device)
    tiling = _tiling(gpu, x.values.dtype, max_stages=4)
    _gate_up_kernel[(gpu.num_multiprocessors,)](
        x.values,
        x.scales,
        tiles_of(weights.values, tiling.block_n, tiling.block_k),
        weights.scales,
        tiles_of(out, TILE_ROWS, tiling.block_n // 2),
        routing.row_tokens,
        routing.tile_experts,
        routing.num_tiles,
        HIDDEN=x.values.shape[1],
        WIDTH=width,
        RUN_LENGTH=_RUN_LENGTH,
        BLOCK_M=TILE_ROWS,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return out


def _reference_down(h: Rows, weights: Rows, hidden_size: int, routing: Routing, out: Tensor) -> None:
    for expert, rows in _groups(routing):
        expert_weights = weights.part(slice(expert * hidden_size, (expert + 1) * hidden_size))
        out[rows] = matmul(h.part(rows), expert_weights, out.dtype)


@jit
def _down_kernel(
    h_desc: tl.tensor_descriptor,  # [routed rows, WIDTH]
    h_scales_ptr: tl.tensor,  # [routed rows], or None
    weights_desc: tl.tensor_descriptor,  # [experts * HIDDEN, WIDTH]
    weight_scales_ptr: tl.tensor,  # [experts * HIDDEN], or None
    out_desc: tl.tensor_descriptor,  # [routed rows, HIDDEN]
    tile_experts_ptr: tl.tensor,  # [row tiles]
    row_tiles_ptr: tl.tensor,  # []: how many are in use
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Program p of P computes tiles p, p + P, ... of y."""
    COLUMN_TILES: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    num_tiles = tl.load(row_tiles_ptr) * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        first_row = tile // COLUMN_TILES * BLOCK_M
        first_column = tile % COLUMN_TILES * BLOCK_N
        weight_row = tl.load(tile_experts_ptr + tile // COLUMN_TILES) * HIDDEN + first_column

        y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, WIDTH, BLOCK_K):
            y = tl.dot(h_desc.load([first_row, k]), weights_desc.load([weight_row, k]).T, y, input_precision="ieee")

        if h_scales_ptr is not None:
            columns = tl.arange(0, BLOCK_N)
            h_scales = tl.load(h_scales_ptr + first_row + tl.arange(0, BLOCK_M))
            weight_scales = tl.load(weight_scales_ptr + weight_row + columns, mask=first_column + columns < HIDDEN)
            y *= h_scales[:, None] * weight_scales[None, :]
        out_desc.store([first_row, first_column], y.to(out_desc.dtype))


def grouped_down(h: Rows, weights: Rows, hidden_size: int, routing: Routing, dtype: torch.dtype) -> Tensor:
    """Return y [routed rows, hidden] from `h` [routed rows, width] and `weights` [experts · hidden, width]."""
    num_rows, width = h.values.shape
    out = h.values.new_empty(num_rows, hidden_size, dtype=dtype)
    if not runs_triton(out):
        _reference_down(h, weights, hidden_size, routing, out)
        return out
    gpu = tiles.describe_gpu(out.device)
    tiling = _tiling(gpu, h.values.dtype, max_stages=3)
    _down_kernel[(gpu.num_multiprocessors,)](
        tiles_of(h.values, TILE_ROWS, tiling.block_k),
        h.scales,
        tiles_of(weights.values, tiling.block_n, tiling.block_k),
        weights.scales,
        tiles_of(out, TILE_ROWS, tiling.block_n),
        routing.tile_experts,
        routing.num_tiles,
        HIDDEN=hidden_size,
        WIDTH=width,
        BLOCK_M=TILE_ROWS,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return out
