"""Fused residual add and RMSNorm, and its backward pass.

With rstd = (mean(x²) + eps)^-½, x_hat = rstd x and y = w x_hat:

  grad_x = rstd (w grad_y - x_hat mean(w grad_y x_hat))
  grad_w = Σ_rows grad_y x_hat

Only x is kept for the backward pass.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp, warps_for
from draftline.kernels.rows import Rows, empty_rows, load_fp32, reference_rows, store_row

# A backward kernel has at most this many programs, and each writes a partial sum of the weight's gradient.
# There are no atomics, so the result is deterministic.
MAX_PROGRAMS = 1024


def reference_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of `hidden` [..., width] with `weight` [width], in fp32."""
    x = hidden.float()
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd * weight


@jit
def _add_norm_kernel(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    x_row_stride: tl.tensor,
    update_ptr: tl.tensor,  # [rows, WIDTH], or None
    residual_ptr: tl.tensor,  # [rows, WIDTH], gets x + update
    residual_row_stride: tl.tensor,
    weight_ptr: tl.tensor,  # [WIDTH]
    out_ptr: tl.tensor,  # [rows, WIDTH]
    scales_ptr: tl.tensor,  # [rows], or None
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program adds the update to one row, and normalises the sum."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK_SIZE)
    mask = offsets < WIDTH
    x = load_fp32(x_ptr + row * x_row_stride + offsets, mask)
    if update_ptr is not None:
        x += load_fp32(update_ptr + row * WIDTH + offsets, mask)
        residual = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + row * residual_row_stride + offsets, residual, mask=mask)
        x = residual.to(tl.float32)  # the rounded sum is what the backward pass will read
    weight = load_fp32(weight_ptr + offsets, mask)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    store_row(out_ptr, scales_ptr, row, WIDTH, offsets, mask, x * rstd * weight)


def add_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float, fp8: bool = False, out: Tensor | None = None
) -> tuple[Tensor, Rows]:
    """Return the new residual stream, hidden + update, and its RMSNorm. All are [rows, width].

    The sum is written to `out` if that is given. Without an update it is `hidden` itself. `update` is contiguous.
    """
    if update is None:
        residual = hidden
    elif out is None:
        residual = torch.empty_like(update)
    else:
        residual = out
    if not runs_triton(hidden):
        if update is not None:
            torch.add(hidden, update, out=residual)
        return residual, reference_rows(reference_norm(residual, weight, eps), hidden.dtype, fp8)

    width = len(weight)
    block_size = power_of_two(width)
    normed = empty_rows(hidden, width, fp8)
    _add_norm_kernel[(len(hidden),)](
        hidden,
        hidden.stride(0),
        update,
        residual,
        residual.stride(0),
        weight,
        normed.values,
        normed.scales,
        eps,
        WIDTH=width,
        BLOCK_SIZE=block_size,
        num_warps=warps_for(block_size // 2),
    )
    return residual, normed


@jit
def _norm_backward_kernel(
    grad_y_ptr: tl.tensor,  # [rows, WIDTH]
    x_ptr: tl.tensor,  # [rows, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH]
    grad_residual_ptr: tl.tensor,  # [rows, WIDTH], or None
    grad_x_ptr: tl.tensor,  # [rows, WIDTH]
    grad_x_fp8_ptr: tl.tensor,  # [rows, WIDTH], written only if there are scales
    scales_ptr: tl.tensor,  # [rows], or None
    partial_grad_weight_ptr: tl.tensor,  # [programs, WIDTH]
    num_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Program p of P computes grad_x for rows p, p + P, ..., and their part of the weight's gradient."""
    offsets = tl.arange(0, BLOCK_SIZE)
    mask = offsets < WIDTH
    weight = load_fp32(weight_ptr + offsets, mask)
    grad_weight = tl.zeros([BLOCK_SIZE], tl.float32)
    row = tl.program_id(0).to(tl.int64)
    while row < num_rows:
        row_offsets = row * WIDTH + offsets
        x = load_fp32(x_ptr + row_offsets, mask)
        grad_y = load_fp32(grad_y_ptr + row_offsets, mask)
        grad_x = tl.zeros([BLOCK_SIZE], tl.float32)
        if grad_residual_ptr is not None:
            grad_x = load_fp32(grad_residual_ptr + row_offsets, mask)

        rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x_hat = x * rstd
        grad_weight += grad_y * x_hat
        grad_x_hat = grad_y * weight
        projection = tl.sum(grad_x_hat * x_hat) / WIDTH
        grad_x += rstd * (grad_x_hat - x_hat * projection)

        tl.store(grad_x_ptr + row_offsets, grad_x.to(grad_x_ptr.dtype.element_ty), mask=mask)
        if scales_ptr is not None:
            store_row(grad_x_fp8_ptr, scales_ptr, row, WIDTH, offsets, mask, grad_x)
        row += tl.num_programs(0)
    tl.store(partial_grad_weight_ptr + tl.program_id(0) * WIDTH + offsets, grad_weight, mask=mask)


def norm_backward(
    gradient: Tensor,
    hidden: Tensor,
    weight: Tensor,
    eps: float,
    weight_gradient: Tensor,
    passing: Tensor | None = None,
    fp8: bool = False,
) -> tuple[Tensor, Rows]:
    """Run RMSNorm's backward pass: add to `weight_gradient` [width], and return the gradient of `hidden`.

    `gradient` is that of the norm's output. `passing` is the residual stream's gradient, which bypasses the norm and is
    added to the result. Both are contiguous [rows, width], as `hidden` is.
    The result is returned twice: for the residual stream, and as an operand for the matmul that fed the stream.
    """
    if not runs_triton(hidden):
        grad_hidden, grad_weight = vjp(partial(reference_norm, eps=eps), (hidden, weight), gradient)
        weight_gradient += grad_weight
        if passing is not None:
            grad_hidden = grad_hidden + passing
        return grad_hidden.to(hidden.dtype), reference_rows(grad_hidden, hidden.dtype, fp8)

    num_rows = len(hidden)
    width = len(weight)
    block_size = power_of_two(width)
    grad_hidden = torch.empty_like(hidden)
    grad_operand = Rows(grad_hidden)
    if fp8:
        grad_operand = empty_rows(hidden, width, fp8)
    num_programs = min(num_rows, MAX_PROGRAMS)
    partial_grad_weight = weight_gradient.new_empty(num_programs, width)
    _norm_backward_kernel[(num_programs,)](
        gradient,
        hidden,
        weight,
        passing,
        grad_hidden,
        grad_operand.values,
        grad_operand.scales,
        partial_grad_weight,
        num_rows,
        eps,
        WIDTH=width,
        BLOCK_SIZE=block_size,
        num_warps=warps_for(block_size),
    )
    weight_gradient += partial_grad_weight.sum(0)
    return grad_hidden, grad_operand
