"""Matrices as operands of a product: plain, or in FP8 with a scale for each row.

A kernel that produces whole rows can find their scales and quantise them on the way out. Scales are powers of two,
which costs a floating-point format no precision and makes rescaling exact. That is what lets `transpose` serve the
backward products, which sum over the very rows that the scales belong to.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, warps_for

FP8 = torch.float8_e4m3fn
FP8_ALIGNMENT = 16  # of every dimension that a product sums over, and of its width


class Rows(NamedTuple):
    values: Tensor  # [rows, width]
    scales: Tensor | None = None  # with FP8 values: [rows] fp32, or [] for one scale

    def part(self, rows: slice) -> Rows:
        return Rows(
            self.values[rows], self.scales[rows] if self.scales is not None and self.scales.ndim else self.scales
        )

    def widen(self) -> Tensor:
        return self.values.float() if self.scales is None else self.values.float() * self.scales[..., None]

    def with_one_scale(self) -> Rows:
        """Exact for rows of similar size. A product of two such operands has faster kernels."""
        if self.scales is None:
            return self
        largest = self.scales.amax()
        return Rows(self.values.bfloat16().mul_((self.scales / largest).bfloat16()[:, None]).to(FP8), largest)


def empty_rows(like: Tensor, width: int, fp8: bool) -> Rows:
    """As many rows as `like` has."""
    values = like.new_empty(len(like), width, dtype=FP8 if fp8 else like.dtype)
    return Rows(values, like.new_empty(len(like), dtype=torch.float32) if fp8 else None)


def reference_rows(wide: Tensor, dtype: torch.dtype, fp8: bool) -> Rows:
    """The twin of `store_row`."""
    if not fp8:
        return Rows(wide.to(dtype))
    least = (wide.abs().amax(1).float() * (1 / 448)).clamp(min=2.0**-60)
    scales = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return Rows((wide / scales[:, None]).to(FP8), scales)


@jit
def store_scale(scales: tl.tensor, row: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Store the power of two that brings `largest` within FP8's range, and return its inverse."""
    least = tl.maximum(largest * (1 / 448), 8.673617379884035e-19)  # 2^-60: the product of two scales stays normal
    scale = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    return 1 / scale


@jit
def store_row(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, width: tl.tensor, columns: tl.tensor, inside: tl.tensor,
    wide: tl.tensor,
) -> None:  # fmt: skip
    if scales is not None:
        wide *= store_scale(scales, row, tl.max(tl.where(inside, tl.abs(wide), 0.0)))
    tl.store(values + row * width + columns, wide.to(values.dtype.element_ty), mask=inside)


@jit
def _quantise(
    source: tl.tensor, stride: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wide = tl.load(source + row * stride + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    store_row(values, scales, row, WIDTH, columns, columns < WIDTH, wide)


def quantise(matrix: Tensor, fp8: bool = True, out: Rows | None = None) -> Rows:
    """With `fp8` false, the matrix as it is."""
    if not fp8:
        return Rows(matrix)
    width = matrix.shape[1]
    values, scales = out = out or empty_rows(matrix, width, fp8)
    if runs_triton(matrix):
        block = power_of_two(width)
        _quantise[(len(matrix),)](matrix, matrix.stride(0), values, scales, width, block, num_warps=warps_for(block))
    else:
        for destination, part in zip(out, reference_rows(matrix.float(), matrix.dtype, fp8), strict=True):
            assert destination is not None and part is not None
            destination.copy_(part)
    return out


@jit
def _transpose(
    source: tl.tensor, factors: tl.tensor, largest: tl.tensor, out: tl.tensor, height: tl.tensor, width: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(width, TILE)
    down = (tl.program_id(0) // across) * TILE + tl.arange(0, TILE)
    right = (tl.program_id(0) % across) * TILE + tl.arange(0, TILE)
    inside = (down < height)[:, None] & (right < width)[None, :]
    tile = tl.load(source + down.to(tl.int64)[:, None] * width + right[None, :], mask=inside)
    if factors is not None:
        shares = tl.load(factors + down, mask=down < height, other=0.0) / tl.load(largest)
        tile = (tile.to(tl.float32) * shares[:, None]).to(out.dtype.element_ty)
    tl.store(out + right.to(tl.int64)[None, :] * height + down[:, None], tile, mask=inside)


def transpose(values: Tensor, factors: Tensor | None) -> Rows:
    """(factors[:, None] · values)ᵀ with one scale, for contiguous FP8 values and factors that are powers of two.

    Exact, except for elements some 2^14 times smaller than the largest, which lose bits.
    """
    (height, width), tile = values.shape, 128
    largest = values.new_ones((), dtype=torch.float32) if factors is None else factors.amax()
    factors = factors if factors is not None and factors.ndim else None
    if not runs_triton(values):
        return Rows(
            Rows(values, None if factors is None else factors / largest).widen().T.contiguous().to(FP8), largest
        )
    out = values.new_empty(width, height)
    _transpose[(-(-height // tile) * -(-width // tile),)](
        values, factors, largest, out, height, width, tile, num_warps=8
    )
    return Rows(out, largest)
