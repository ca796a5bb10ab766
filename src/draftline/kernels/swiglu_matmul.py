"""An MLP's first matmul in FP8, with SwiGLU and quantising in its epilogue. Forward only, and tiled for Hopper.

Apart, the matmul writes gate and up in bf16 and SwiGLU reads them back: nine bytes of traffic for each activation.
Here there are three. A row's FP8 scale is known only when all its tiles are done, so the matmul gives each tile of a
row a scale of its own, and a second kernel moves the tiles to the row's scale. Scales are powers of two, so that rounds
nothing again, except for values which end up subnormal.
"""

from __future__ import annotations

import torch
from torch import Tensor

from draftline.kernels import tiles
from draftline.kernels.backend import cdiv, jit, power_of_two, tl
from draftline.kernels.rows import Rows, empty_rows, scale_for, sigmoid
from draftline.kernels.tiles import tiles_of

_BLOCK_SIZE = 128  # rows, activations and summed elements of a tile
_GROUP_M = 8  # row tiles that programs work on together, so that they share weights in the L2 cache
_NUM_STAGES = 4
_MIN_HIDDEN_SIZE = 4096  # the epilogue overlaps no matmul, so it needs long sums to be a small part
_RESCALE_TILES = 32  # that the second kernel moves at a time


def fuses_swiglu(weight: Rows) -> bool:
    """Whether `swiglu_matmul` takes `weight` [2 · width, hidden], and is faster than `matmul` and `swiglu`."""
    num_outputs, hidden_size = weight.values.shape
    has_row_scales = weight.scales is not None and weight.scales.ndim == 1
    has_whole_tiles = num_outputs % (2 * _BLOCK_SIZE) == 0
    is_hopper = tiles.describe_gpu(weight.values.device).is_hopper
    return is_hopper and has_row_scales and has_whole_tiles and hidden_size >= _MIN_HIDDEN_SIZE


@jit
def _locate_tile(tile: tl.tensor, num_row_tiles: tl.tensor, COL_TILES: tl.constexpr, GROUP_M: tl.constexpr) -> tuple:
    """Return the row and the column of a tile. The order goes down GROUP_M rows, and then to the next column."""
    first_row = tile // (GROUP_M * COL_TILES) * GROUP_M
    group_height = tl.minimum(num_row_tiles - first_row, GROUP_M)
    index_in_group = tile % (GROUP_M * COL_TILES)
    return first_row + index_in_group % group_height, index_in_group // group_height


@jit
def _swiglu_matmul_kernel(
    x_tiles: tl.tensor_descriptor,  # [rows, HIDDEN_SIZE] FP8
    x_scales_ptr: tl.tensor,  # [rows]
    weight_tiles: tl.tensor_descriptor,  # [2, WIDTH, HIDDEN_SIZE] FP8: gate, then up
    weight_scales_ptr: tl.tensor,  # [2, WIDTH]
    out_tiles: tl.tensor_descriptor,  # [rows, WIDTH] FP8
    tile_scales_ptr: tl.tensor,  # [rows, WIDTH / BLOCK_SIZE]
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_M: tl.constexpr,
    NUM_PROGRAMS: tl.constexpr,
) -> None:
    """Program p computes tiles p, p + NUM_PROGRAMS, ..., and loads the next one's operands during each epilogue."""
    COL_TILES: tl.constexpr = WIDTH // BLOCK_SIZE
    num_row_tiles = tl.cdiv(num_rows, BLOCK_SIZE)
    for tile in tl.range(tl.program_id(0), num_row_tiles * COL_TILES, NUM_PROGRAMS, flatten=True):
        row_tile, col_tile = _locate_tile(tile, num_row_tiles, COL_TILES, GROUP_M)
        first_row = row_tile * BLOCK_SIZE
        first_col = col_tile * BLOCK_SIZE
        acc = tl.zeros([BLOCK_SIZE, 2 * BLOCK_SIZE], tl.float32)
        for first_dim in range(0, HIDDEN_SIZE, BLOCK_SIZE):
            x = x_tiles.load([first_row, first_dim])
            weight = weight_tiles.load([0, first_col, first_dim]).reshape(2 * BLOCK_SIZE, BLOCK_SIZE)
            acc = tl.dot(x, weight.T, acc)

        rows = first_row + tl.arange(0, BLOCK_SIZE)
        cols = first_col + tl.arange(0, BLOCK_SIZE)
        x_scales = tl.load(x_scales_ptr + rows, mask=rows < num_rows, other=0.0)[:, None]
        gate, up = acc.reshape(BLOCK_SIZE, 2, BLOCK_SIZE).permute(0, 2, 1).split()
        gate *= x_scales * tl.load(weight_scales_ptr + cols)[None, :]
        up *= x_scales * tl.load(weight_scales_ptr + WIDTH + cols)[None, :]
        y = gate * sigmoid(gate) * up

        scales = scale_for(tl.max(tl.abs(y), 1))
        tl.store(tile_scales_ptr + rows.to(tl.int64) * COL_TILES + col_tile, scales, mask=rows < num_rows)
        out_tiles.store([first_row, first_col], (y * (1 / scales)[:, None]).to(out_tiles.dtype))


@jit
def _swiglu_rescale_kernel(
    values_ptr: tl.tensor,  # [rows, NUM_TILES * BLOCK_SIZE] FP8, changed in place
    tile_scales_ptr: tl.tensor,  # [rows, NUM_TILES]
    scales_ptr: tl.tensor,  # [rows], gets the largest of each row's tile scales
    NUM_TILES: tl.constexpr,
    PADDED_NUM_TILES: tl.constexpr,
    TILES_AT_A_TIME: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program moves the tiles of one row to the row's scale. It skips those that have that scale already."""
    row = tl.program_id(0).to(tl.int64)
    tile_scales_ptr += row * NUM_TILES
    values_ptr += row * NUM_TILES * BLOCK_SIZE
    all_tiles = tl.arange(0, PADDED_NUM_TILES)
    scale = tl.max(tl.load(tile_scales_ptr + all_tiles, mask=all_tiles < NUM_TILES, other=0.0))
    tl.store(scales_ptr + row, scale)
    for first_tile in tl.static_range(0, NUM_TILES, TILES_AT_A_TIME):
        indices = first_tile + tl.arange(0, TILES_AT_A_TIME)[:, None]
        tile_scales = tl.load(tile_scales_ptr + indices, mask=indices < NUM_TILES, other=scale)
        ptrs = values_ptr + indices * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
        differs = tile_scales < scale
        values = tl.load(ptrs, mask=differs)
        tl.store(ptrs, (values.to(tl.float32) * (tile_scales / scale)).to(values.dtype), mask=differs)


def swiglu_matmul(inputs: Rows, weight: Rows) -> Rows:
    """Return silu(x W_gateᵀ) · x W_upᵀ as [rows, width] in FP8.

    `inputs` is x [rows, hidden], and `weight` is W_gate above W_up, [2 · width, hidden]. Both are in FP8, with a scale
    for each row. `fuses_swiglu` says which weights it takes.
    """
    num_rows, hidden_size = inputs.values.shape
    width = len(weight.values) // 2
    num_col_tiles = width // _BLOCK_SIZE
    out = empty_rows(inputs.values, width, fp8=True)
    tile_scales = out.values.new_empty(num_rows, num_col_tiles, dtype=torch.float32)
    num_programs = tiles.describe_gpu(out.values.device).num_multiprocessors
    grid = (min(num_programs, cdiv(num_rows, _BLOCK_SIZE) * num_col_tiles),)
    _swiglu_matmul_kernel[grid](
        tiles_of(inputs.values, _BLOCK_SIZE, _BLOCK_SIZE),
        inputs.scales,
        tiles_of(weight.values.unflatten(0, (2, width)), 2, _BLOCK_SIZE, _BLOCK_SIZE),
        weight.scales,
        tiles_of(out.values, _BLOCK_SIZE, _BLOCK_SIZE),
        tile_scales,
        num_rows,
        WIDTH=width,
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=_BLOCK_SIZE,
        GROUP_M=_GROUP_M,
        NUM_PROGRAMS=num_programs,
        num_warps=8,
        num_stages=_NUM_STAGES,
    )
    _rescale(out, tile_scales)
    return out


def _rescale(out: Rows, tile_scales: Tensor) -> None:
    """Give `out` one scale for each row, where its values have `tile_scales` [rows, tiles]."""
    num_rows, num_tiles = tile_scales.shape
    _swiglu_rescale_kernel[(num_rows,)](
        out.values,
        tile_scales,
        out.scales,
        NUM_TILES=num_tiles,
        PADDED_NUM_TILES=power_of_two(num_tiles),
        TILES_AT_A_TIME=_RESCALE_TILES,
        BLOCK_SIZE=_BLOCK_SIZE,
        num_warps=4,
    )
