"""Matmul operands: matrices in the model's dtype, or in FP8 with a scale for each row.

A kernel that produces whole rows can find their scales and quantise them on the way out. Scales are powers of two,
which costs a floating-point format no precision and makes rescaling exact. That is what lets `transpose` serve the
backward matmuls, which sum over the very rows that the scales belong to.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, power_of_two, runs_triton, tl, warps_for

FP8 = torch.float8_e4m3fn
FP8_ALIGNMENT = 16  # an FP8 matmul's inner dimension and output width must be multiples of this

_TRANSPOSE_BLOCK_SIZE = 128


class Rows(NamedTuple):
    """A matrix that may be quantised. In FP8, row i stands for values[i] · scales[i]."""

    values: Tensor  # [rows, width]
    scales: Tensor | None = None  # with FP8 values: [rows] fp32, or [] for one scale

    def part(self, rows: slice) -> Rows:
        """Return a view of some of the rows."""
        if self.scales is None or self.scales.ndim == 0:
            return Rows(self.values[rows], self.scales)
        return Rows(self.values[rows], self.scales[rows])

    def widen(self) -> Tensor:
        """Dequantise to [rows, width] in fp32."""
        if self.scales is None:
            return self.values.float()
        return self.values.float() * self.scales[..., None]

    def with_one_scale(self) -> Rows:
        """Requantise with one scale for the whole matrix, which is exact for rows of similar magnitude.

        A matmul of two such operands has faster kernels.
        """
        if self.scales is None:
            return self
        max_scale = self.scales.amax()
        ratios = (self.scales / max_scale).bfloat16()
        values = self.values.bfloat16().mul_(ratios[:, None])
        return Rows(values.to(FP8), max_scale)


def empty_rows(like: Tensor, width: int, fp8: bool) -> Rows:
    """Allocate [len(like), width] on the device of `like`, in its dtype or in FP8."""
    num_rows = len(like)
    if not fp8:
        return Rows(like.new_empty(num_rows, width))
    values = like.new_empty(num_rows, width, dtype=FP8)
    scales = like.new_empty(num_rows, dtype=torch.float32)
    return Rows(values, scales)


def reference_rows(x: Tensor, dtype: torch.dtype, fp8: bool) -> Rows:
    """Round `x` [rows, width] to `dtype`, or quantise it. The reference of `store_row`; see `scale_for`."""
    if not fp8:
        return Rows(x.to(dtype))
    absmax = x.abs().amax(1).float()
    min_scales = (absmax * (1 / 448)).clamp(min=2.0**-60)
    scale_bits = (min_scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000
    scales = scale_bits.view(torch.float32)
    return Rows((x / scales[:, None]).to(FP8), scales)


@jit
def load_fp32(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a tile as fp32, with zeros where it is masked."""
    return tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid of an fp32 tile in five instructions. `tl.sigmoid` takes eleven, to handle subnormals."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@jit
def scale_for(absmax: tl.tensor) -> tl.tensor:
    """Return the smallest power of two that brings `absmax` within FP8's range."""
    # 448 is FP8's largest value. The floor is 2^-60, so that two scales multiplied together are still a normal number.
    min_scale = tl.maximum(absmax * (1 / 448), 8.673617379884035e-19)
    # Round up: any mantissa bit carries into the exponent, and then the mantissa is cleared.
    scale_bits = (min_scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return scale_bits.to(tl.float32, bitcast=True)


@jit
def store_scale(scales_ptr: tl.tensor, row: tl.tensor, absmax: tl.tensor) -> tl.tensor:
    """Store the scale of a row whose largest magnitude is `absmax`, and return its inverse."""
    scale = scale_for(absmax)
    tl.store(scales_ptr + row, scale)
    return 1 / scale


@jit
def store_row(
    out_ptr: tl.tensor,  # [rows, width]
    scales_ptr: tl.tensor,  # [rows], or None
    row: tl.tensor,
    width: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    x: tl.tensor,
) -> None:
    """Store the fp32 tile `x`, which holds a whole row, into a `Rows`. It is quantised if there are scales."""
    if scales_ptr is not None:
        absmax = tl.max(tl.where(mask, tl.abs(x), 0.0))
        x *= store_scale(scales_ptr, row, absmax)
    tl.store(out_ptr + row * width + offsets, x.to(out_ptr.dtype.element_ty), mask=mask)


@jit
def _quantise_kernel(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    x_row_stride: tl.tensor,
    out_ptr: tl.tensor,  # [rows, WIDTH] FP8
    scales_ptr: tl.tensor,  # [rows]
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program quantises one row."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK_SIZE)
    mask = offsets < WIDTH
    x = load_fp32(x_ptr + row * x_row_stride + offsets, mask)
    store_row(out_ptr, scales_ptr, row, WIDTH, offsets, mask, x)


def quantise(matrix: Tensor, fp8: bool = True, out: Rows | None = None) -> Rows:
    """Quantise `matrix` [rows, width] to FP8, into `out` if that is given. With `fp8` false, wrap it as it is."""
    if not fp8:
        return Rows(matrix)
    num_rows, width = matrix.shape
    if out is None:
        out = empty_rows(matrix, width, fp8)
    if not runs_triton(matrix):
        quantised = reference_rows(matrix.float(), matrix.dtype, fp8)
        assert out.scales is not None and quantised.scales is not None
        out.values.copy_(quantised.values)
        out.scales.copy_(quantised.scales)
        return out
    block_size = power_of_two(width)
    _quantise_kernel[(num_rows,)](
        matrix,
        matrix.stride(0),
        out.values,
        out.scales,
        WIDTH=width,
        BLOCK_SIZE=block_size,
        num_warps=warps_for(block_size),
    )
    return out


def _reference_transpose(values: Tensor, row_scales: Tensor | None, max_scale: Tensor) -> Tensor:
    x = values.float()
    if row_scales is not None:
        x = x * (row_scales / max_scale)[:, None]
    return x.T.contiguous().to(FP8)


@jit
def _transpose_kernel(
    x_ptr: tl.tensor,  # [height, width] FP8
    row_scales_ptr: tl.tensor,  # [height], or None
    max_scale_ptr: tl.tensor,  # []
    out_ptr: tl.tensor,  # [width, height] FP8
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program transposes one square tile, multiplying each of its rows by row_scale / max_scale."""
    tiles_per_row = tl.cdiv(width, BLOCK_SIZE)
    rows = (tl.program_id(0) // tiles_per_row) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    cols = (tl.program_id(0) % tiles_per_row) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = (rows < height)[:, None] & (cols < width)[None, :]
    x = tl.load(x_ptr + rows.to(tl.int64)[:, None] * width + cols[None, :], mask=mask)
    if row_scales_ptr is not None:
        row_scales = tl.load(row_scales_ptr + rows, mask=rows < height, other=0.0)
        ratios = row_scales / tl.load(max_scale_ptr)
        x = (x.to(tl.float32) * ratios[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + cols.to(tl.int64)[None, :] * height + rows[:, None], x, mask=mask)


def transpose(values: Tensor, factors: Tensor | None) -> Rows:
    """Return (factors[:, None] · values)ᵀ as [width, height] in FP8, with one scale.

    `values` is contiguous [height, width] in FP8. `factors` are powers of two: [height], [] or None for 1.
    The result is exact, except for elements some 2^14 times smaller than the largest, which lose bits.
    """
    row_scales = None
    if factors is None:
        max_scale = values.new_ones((), dtype=torch.float32)
    else:
        max_scale = factors.amax()
        if factors.ndim > 0:
            row_scales = factors
    if not runs_triton(values):
        return Rows(_reference_transpose(values, row_scales, max_scale), max_scale)
    height, width = values.shape
    out = values.new_empty(width, height)
    grid = (cdiv(height, _TRANSPOSE_BLOCK_SIZE) * cdiv(width, _TRANSPOSE_BLOCK_SIZE),)
    _transpose_kernel[grid](
        values, row_scales, max_scale, out, height, width, BLOCK_SIZE=_TRANSPOSE_BLOCK_SIZE, num_warps=8
    )
    return Rows(out, max_scale)
