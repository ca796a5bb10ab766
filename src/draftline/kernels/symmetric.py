"""A batched matmul whose result is known to be symmetric, so that one triangle is computed and then mirrored.

  out = alpha · left rightᵀ + beta · left + gamma · I

The result is cut into squares of BLOCK_N rows and columns. Only those on and below the diagonal are computed, each by
BLOCK_N / BLOCK_M programs, and those below it are also stored transposed. So every element has exactly one writer.

The kernel moves its tiles by the tensor memory accelerator (TMA), and needs the shared memory of a Hopper GPU or a
B200. Other GPUs compute both triangles with PyTorch's matmul.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from draftline.kernels import tiles
from draftline.kernels.backend import cdiv, jit, runs_triton, tl
from draftline.kernels.tiles import tiles_of

_MIN_SIZE_FOR_LARGE_TILES = 2048  # below this, large tiles are too few to fill a GPU


class Tiling(NamedTuple):
    """The kernel's launch configuration."""

    block_m: int
    block_n: int  # a multiple of block_m
    block_k: int
    num_warps: int
    num_stages: int


def _tiling(size: int) -> Tiling:
    """Choose the tiles for results of [size, size]. They are fixed, so that start-up autotunes nothing."""
    if size < _MIN_SIZE_FOR_LARGE_TILES:
        return Tiling(64, 64, 64, 4, 3)
    return Tiling(128, 256, 64, 8, 3)


def _runs_kernel(tensor: Tensor) -> bool:
    gpu = tiles.describe_gpu(tensor.device)
    is_interpreted = not gpu.shared_memory
    return runs_triton(tensor) and (gpu.has_large_shared_memory or is_interpreted)


def _reference_symmetric_matmul(left: Tensor, right: Tensor, alpha: float, beta: float, gamma: float) -> Tensor:
    """Compute `symmetric_matmul` in PyTorch, both triangles of it."""
    count, size, _ = left.shape
    out = left.new_empty(count, size, size)
    if beta:
        out.copy_(left)
    out.baddbmm_(left, right.mT, beta=beta, alpha=alpha)
    if gamma:
        out.diagonal(dim1=1, dim2=2).add_(gamma)
    return out


@jit
def _symmetric_matmul_kernel(
    left_desc: tl.tensor_descriptor,  # [count, size, depth], or with TRANSPOSED [count, depth, size]
    right_desc: tl.tensor_descriptor,  # the same
    out_desc: tl.tensor_descriptor,  # [count, size, size], in tiles of [BLOCK_M, BLOCK_N]
    mirror_desc: tl.tensor_descriptor,  # the same memory, in tiles of [BLOCK_N, BLOCK_M]
    addend_desc: tl.tensor_descriptor,  # laid out as `out_desc`
    num_depth_tiles: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program computes a tile of one matrix. The descriptors read zeros beyond the edges, and write nothing."""
    matrix = tl.program_id(1)
    square = tl.program_id(0) // (BLOCK_N // BLOCK_M)
    part = tl.program_id(0) % (BLOCK_N // BLOCK_M)
    # Row r of the triangle starts at square r (r + 1) / 2. The 5 in place of 1 leaves room for the root's rounding.
    square_row = ((tl.sqrt(8.0 * square + 5.0) - 1.0) * 0.5).to(tl.int32)
    square_column = square - square_row * (square_row + 1) // 2
    first_row = square_row * BLOCK_N + part * BLOCK_M
    first_column = square_column * BLOCK_N

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for depth_tile in range(num_depth_tiles):
        start = depth_tile * BLOCK_K
        if TRANSPOSED:
            left = left_desc.load([matrix, start, first_row]).reshape(BLOCK_K, BLOCK_M).T
            right = right_desc.load([matrix, start, first_column]).reshape(BLOCK_K, BLOCK_N)
        else:
            left = left_desc.load([matrix, first_row, start]).reshape(BLOCK_M, BLOCK_K)
            right = right_desc.load([matrix, first_column, start]).reshape(BLOCK_N, BLOCK_K).T
        total = tl.dot(left, right, total)

    total *= alpha
    if beta != 0:
        addend = addend_desc.load([matrix, first_row, first_column]).reshape(BLOCK_M, BLOCK_N)
        total += beta * addend.to(tl.float32)
    rows = first_row + tl.arange(0, BLOCK_M)
    columns = first_column + tl.arange(0, BLOCK_N)
    total = tl.where(rows[:, None] == columns[None, :], total + gamma, total)
    out = total.to(out_desc.dtype)
    out_desc.store([matrix, first_row, first_column], out.reshape(1, BLOCK_M, BLOCK_N))
    if square_column < square_row:
        mirror_desc.store([matrix, first_column, first_row], out.T.reshape(1, BLOCK_N, BLOCK_M))


def symmetric_matmul(left: Tensor, right: Tensor, alpha: float, beta: float = 0.0, gamma: float = 0.0) -> Tensor:
    """Return alpha · left rightᵀ + beta · left + gamma · I as [count, size, size], summed in fp32.

    The caller vouches that this is symmetric. `left` and `right` are [count, size, depth] in fp16, with size and depth
    multiples of 8. Both are contiguous, or both are transposed views. With `beta`, `left` is square and contiguous.
    """
    if not _runs_kernel(left):
        return _reference_symmetric_matmul(left, right, alpha, beta, gamma)
    count, size, depth = left.shape
    block_m, block_n, block_k, num_warps, num_stages = _tiling(size)
    is_transposed = not left.is_contiguous()
    if is_transposed:
        operands = tiles_of(left.mT, 1, block_k, block_m), tiles_of(right.mT, 1, block_k, block_n)
    else:
        operands = tiles_of(left, 1, block_m, block_k), tiles_of(right, 1, block_n, block_k)
    out = left.new_empty(count, size, size)
    addend = left if beta else out  # without `beta` it is not read

    squares_per_side = cdiv(size, block_n)
    num_squares = squares_per_side * (squares_per_side + 1) // 2
    grid = (num_squares * (block_n // block_m), count)
    _symmetric_matmul_kernel[grid](
        *operands,
        tiles_of(out, 1, block_m, block_n),
        tiles_of(out, 1, block_n, block_m),
        tiles_of(addend, 1, block_m, block_n),
        cdiv(depth, block_k),
        alpha,
        beta,
        gamma,
        TRANSPOSED=is_transposed,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=num_warps,
        num_stages=num_stages,
    )
    return out
