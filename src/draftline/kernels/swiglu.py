"""Fused SwiGLU and its backward pass, on a contiguous [rows, 2 · width] matrix: the gate projection, then the up one.

With s = sigmoid(gate) and y = gate s up:

  grad_gate = grad_y up s (1 + gate (1 - s))
  grad_up = grad_y gate s

A row stays in registers until its FP8 scale is known. Tiles are powers of two, so the row is held as a main tile and a
tail: a width of 17,408 takes 16,384 + 1,024 elements, not 32,768.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp, warps_for
from draftline.kernels.rows import Rows, empty_rows, load_fp32, reference_rows, store_scale


def reference_swiglu(gate_up: Tensor) -> Tensor:
    """Return silu(gate) · up, [..., width], from `gate_up` [..., 2 · width]."""
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _tile_sizes(width: int) -> tuple[int, int]:
    """Return the sizes of the main tile, which is the largest that the row fills, and of the tail."""
    block_main = power_of_two(width + 1) // 2
    block_tail = power_of_two(width - block_main)
    return block_main, block_tail


@jit
def _forward_tile(gate_up_row_ptr: tl.tensor, offsets: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return y for one tile of a row, with zeros past its end."""
    mask = offsets < WIDTH
    gate = load_fp32(gate_up_row_ptr + offsets, mask)
    up = load_fp32(gate_up_row_ptr + WIDTH + offsets, mask)
    return gate * tl.sigmoid(gate) * up


@jit
def _swiglu_kernel(
    gate_up_ptr: tl.tensor,  # [rows, 2 * WIDTH]
    out_ptr: tl.tensor,  # [rows, WIDTH]
    scales_ptr: tl.tensor,  # [rows], or None
    WIDTH: tl.constexpr,
    BLOCK_MAIN: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    """One program computes one row of y."""
    row = tl.program_id(0).to(tl.int64)
    main_offsets = tl.arange(0, BLOCK_MAIN)
    tail_offsets = BLOCK_MAIN + tl.arange(0, BLOCK_TAIL)
    gate_up_row_ptr = gate_up_ptr + row * 2 * WIDTH
    y_main = _forward_tile(gate_up_row_ptr, main_offsets, WIDTH)
    y_tail = _forward_tile(gate_up_row_ptr, tail_offsets, WIDTH)

    inverse_scale = 1.0
    if scales_ptr is not None:
        absmax = tl.maximum(tl.max(tl.abs(y_main)), tl.max(tl.abs(y_tail)))
        inverse_scale = store_scale(scales_ptr, row, absmax)
    out_row_ptr = out_ptr + row * WIDTH
    dtype = out_ptr.dtype.element_ty
    tl.store(out_row_ptr + main_offsets, (y_main * inverse_scale).to(dtype))
    tl.store(out_row_ptr + tail_offsets, (y_tail * inverse_scale).to(dtype), mask=tail_offsets < WIDTH)


def swiglu(gate_up: Tensor, fp8: bool = False) -> Rows:
    """Return silu(gate) · up, [rows, width], from `gate_up` [rows, 2 · width]."""
    if not runs_triton(gate_up):
        return reference_rows(reference_swiglu(gate_up.float()), gate_up.dtype, fp8)
    width = gate_up.shape[1] // 2
    out = empty_rows(gate_up, width, fp8)
    block_main, block_tail = _tile_sizes(width)
    _swiglu_kernel[(len(gate_up),)](
        gate_up,
        out.values,
        out.scales,
        WIDTH=width,
        BLOCK_MAIN=block_main,
        BLOCK_TAIL=block_tail,
        num_warps=warps_for(block_main),
    )
    return out


@jit
def _backward_tile(
    grad_y_row_ptr: tl.tensor,
    gate_up_row_ptr: tl.tensor,
    offsets: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple:
    """Return grad_gate and grad_up for one tile of a row, with zeros past its end."""
    mask = offsets < WIDTH
    grad_y = load_fp32(grad_y_row_ptr + offsets, mask)
    gate = load_fp32(gate_up_row_ptr + offsets, mask)
    up = load_fp32(gate_up_row_ptr + WIDTH + offsets, mask)
    sigmoid = tl.sigmoid(gate)
    grad_gate = grad_y * up * sigmoid * (1 + gate * (1 - sigmoid))
    grad_up = grad_y * gate * sigmoid
    return grad_gate, grad_up


@jit
def _swiglu_backward_kernel(
    grad_y_ptr: tl.tensor,  # [rows, WIDTH]
    gate_up_ptr: tl.tensor,  # [rows, 2 * WIDTH]
    out_ptr: tl.tensor,  # [rows, 2 * WIDTH]
    scales_ptr: tl.tensor,  # [rows], or None
    WIDTH: tl.constexpr,
    BLOCK_MAIN: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    """One program computes one row of grad_gate and grad_up, which share a scale."""
    row = tl.program_id(0).to(tl.int64)
    main_offsets = tl.arange(0, BLOCK_MAIN)
    tail_offsets = BLOCK_MAIN + tl.arange(0, BLOCK_TAIL)
    grad_y_row_ptr = grad_y_ptr + row * WIDTH
    gate_up_row_ptr = gate_up_ptr + row * 2 * WIDTH
    grad_gate_main, grad_up_main = _backward_tile(grad_y_row_ptr, gate_up_row_ptr, main_offsets, WIDTH)
    grad_gate_tail, grad_up_tail = _backward_tile(grad_y_row_ptr, gate_up_row_ptr, tail_offsets, WIDTH)

    inverse_scale = 1.0
    if scales_ptr is not None:
        absmax_main = tl.max(tl.maximum(tl.abs(grad_gate_main), tl.abs(grad_up_main)))
        absmax_tail = tl.max(tl.maximum(tl.abs(grad_gate_tail), tl.abs(grad_up_tail)))
        inverse_scale = store_scale(scales_ptr, row, tl.maximum(absmax_main, absmax_tail))
    out_row_ptr = out_ptr + row * 2 * WIDTH
    dtype = out_ptr.dtype.element_ty
    tail_mask = tail_offsets < WIDTH
    tl.store(out_row_ptr + main_offsets, (grad_gate_main * inverse_scale).to(dtype))
    tl.store(out_row_ptr + tail_offsets, (grad_gate_tail * inverse_scale).to(dtype), mask=tail_mask)
    tl.store(out_row_ptr + WIDTH + main_offsets, (grad_up_main * inverse_scale).to(dtype))
    tl.store(out_row_ptr + WIDTH + tail_offsets, (grad_up_tail * inverse_scale).to(dtype), mask=tail_mask)


def swiglu_backward(gradient: Tensor, gate_up: Tensor, fp8: bool = False) -> Rows:
    """Return the gradient of `gate_up` [rows, 2 · width], given the contiguous `gradient` of y [rows, width]."""
    if not runs_triton(gate_up):
        (grad_gate_up,) = vjp(reference_swiglu, (gate_up,), gradient)
        return reference_rows(grad_gate_up, gate_up.dtype, fp8)
    width = gradient.shape[1]
    out = empty_rows(gate_up, 2 * width, fp8)
    block_main, block_tail = _tile_sizes(width)
    _swiglu_backward_kernel[(len(gate_up),)](
        gradient,
        gate_up,
        out.values,
        out.scales,
        WIDTH=width,
        BLOCK_MAIN=block_main,
        BLOCK_TAIL=block_tail,
        num_warps=warps_for(block_main),
    )
    return out
