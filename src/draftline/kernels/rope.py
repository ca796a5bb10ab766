"""Fused per-head RMSNorm (QK-norm) and rotary position embedding (RoPE), and its backward pass.

Heads are [rows, heads, D], with any strides but a unit one along D. The first R of a head's D dimensions are rotated,
in the half-split (NeoX) layout. With x1 and x2 the two halves of those, after the norm:

  y1 = x1 cos - x2 sin
  y2 = x2 cos + x1 sin

The backward pass rotates the gradient back, then goes on as in norm.py. It needs R = D and a norm.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, power_of_two, runs_triton, tl, vjp
from draftline.kernels.norm import MAX_PROGRAMS, reference_norm
from draftline.kernels.rows import load_fp32

_FORWARD_TILE_ELEMENTS = 4096
_BACKWARD_TILE_ELEMENTS = 2048


class Rotation(NamedTuple):
    """The RoPE cosines and sines of each row's position."""

    cos: Tensor  # [rows, R/2] fp32
    sin: Tensor  # [rows, R/2] fp32

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        """Build the tables for `positions` [rows] and inverse `frequencies` [R/2], multiplied by `scale`."""
        angles = positions[:, None].float() * frequencies
        return cls(angles.cos() * scale, angles.sin() * scale)

    def apply(self, heads: Tensor) -> Tensor:
        """Rotate `heads` [rows, heads, D] in PyTorch."""
        cos = self.cos[:, None]
        sin = self.sin[:, None]
        half = self.cos.shape[1]
        x1, x2, x_pass = heads.split([half, half, heads.shape[2] - 2 * half], 2)
        y1 = x1 * cos - x2 * sin
        y2 = x2 * cos + x1 * sin
        return torch.cat([y1, y2, x_pass], 2).to(heads.dtype)


def reference_norm_rope(heads: Tensor, weight: Tensor | None, eps: float, rotation: Rotation) -> Tensor:
    """Compute `norm_rope` in PyTorch."""
    x = heads
    if weight is not None:
        x = reference_norm(heads, weight, eps)
    return rotation.apply(x).to(heads.dtype)


@jit
def _norm_rope_kernel(
    x_ptr: tl.tensor,  # [rows, NUM_HEADS, HEAD_DIM]
    x_row_stride: tl.tensor,
    x_head_stride: tl.tensor,
    weight_ptr: tl.tensor,  # [HEAD_DIM], or None
    cos_ptr: tl.tensor,  # [rows, HALF]
    sin_ptr: tl.tensor,  # [rows, HALF]
    out_ptr: tl.tensor,  # [rows, NUM_HEADS, HEAD_DIM]
    num_rows: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,  # R/2
    BLOCK_M: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_PASS: tl.constexpr,
) -> None:
    """One program normalises and rotates BLOCK_M consecutive heads of the flattened [rows * NUM_HEADS].

    Each head is held in three parts: the two rotated halves, and the dimensions that pass through unrotated.
    """
    flat_heads = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    rows = flat_heads // NUM_HEADS
    x_ptrs = x_ptr + rows * x_row_stride + (flat_heads % NUM_HEADS) * x_head_stride
    out_ptrs = out_ptr + flat_heads * HEAD_DIM
    half_dims = tl.arange(0, BLOCK_HALF)[None, :]
    pass_dims = 2 * HALF + tl.arange(0, BLOCK_PASS)[None, :]
    half_mask = (rows < num_rows) & (half_dims < HALF)
    pass_mask = (rows < num_rows) & (pass_dims < HEAD_DIM)

    x1 = load_fp32(x_ptrs + half_dims, half_mask)
    x2 = load_fp32(x_ptrs + HALF + half_dims, half_mask)
    x_pass = load_fp32(x_ptrs + pass_dims, pass_mask)
    if weight_ptr is not None:
        sum_squares = tl.sum(x1 * x1 + x2 * x2, 1) + tl.sum(x_pass * x_pass, 1)
        rstd = tl.rsqrt(sum_squares / HEAD_DIM + eps)[:, None]
        x1 *= rstd * load_fp32(weight_ptr + half_dims, half_dims < HALF)
        x2 *= rstd * load_fp32(weight_ptr + HALF + half_dims, half_dims < HALF)
        x_pass *= rstd * load_fp32(weight_ptr + pass_dims, pass_dims < HEAD_DIM)

    cos = load_fp32(cos_ptr + rows * HALF + half_dims, half_mask)
    sin = load_fp32(sin_ptr + rows * HALF + half_dims, half_mask)
    dtype = out_ptr.dtype.element_ty
    tl.store(out_ptrs + half_dims, (x1 * cos - x2 * sin).to(dtype), mask=half_mask)
    tl.store(out_ptrs + HALF + half_dims, (x2 * cos + x1 * sin).to(dtype), mask=half_mask)
    tl.store(out_ptrs + pass_dims, x_pass.to(dtype), mask=pass_mask)


def norm_rope(
    heads: Tensor, weight: Tensor | None, eps: float, rotation: Rotation, out: Tensor | None = None
) -> Tensor:
    """Apply RMSNorm to each of `heads` [rows, heads, D] if there is a `weight` [D], and then rotate them.

    The result is contiguous. It is written to `out` if that is given, which must be contiguous too.
    """
    if out is None:
        out = heads.new_empty(heads.shape)
    if not runs_triton(heads):
        return out.copy_(reference_norm_rope(heads, weight, eps, rotation))
    num_rows, num_heads, head_dim = heads.shape
    half = rotation.cos.shape[1]
    block_m = max(1, _FORWARD_TILE_ELEMENTS // power_of_two(head_dim))
    grid = (cdiv(num_rows * num_heads, block_m),)
    _norm_rope_kernel[grid](
        heads,
        heads.stride(0),
        heads.stride(1),
        weight,
        rotation.cos,
        rotation.sin,
        out,
        num_rows,
        eps,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_M=block_m,
        BLOCK_HALF=power_of_two(half),
        BLOCK_PASS=power_of_two(head_dim - 2 * half),
    )
    return out


@jit
def _norm_rope_backward_kernel(
    grad_y_ptr: tl.tensor,  # [rows, NUM_HEADS, 2 * HALF]
    x_ptr: tl.tensor,  # [rows, NUM_HEADS, 2 * HALF]
    x_row_stride: tl.tensor,
    weight_ptr: tl.tensor,  # [2 * HALF]
    cos_ptr: tl.tensor,  # [rows, HALF]
    sin_ptr: tl.tensor,  # [rows, HALF]
    grad_x_ptr: tl.tensor,  # [rows, NUM_HEADS, 2 * HALF]
    grad_x_row_stride: tl.tensor,
    partial_grad_weight_ptr: tl.tensor,  # [programs, 2 * HALF]
    num_rows: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Program p of P computes grad_x for tiles p, p + P, ... of BLOCK_M heads, and their part of grad_weight."""
    HEAD_DIM: tl.constexpr = 2 * HALF
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    weight1 = load_fp32(weight_ptr + dims, dims < HALF)
    weight2 = load_fp32(weight_ptr + HALF + dims, dims < HALF)
    grad_weight1 = tl.zeros([BLOCK_M, BLOCK_HALF], tl.float32)
    grad_weight2 = tl.zeros([BLOCK_M, BLOCK_HALF], tl.float32)
    start = tl.program_id(0).to(tl.int64) * BLOCK_M
    while start // NUM_HEADS < num_rows:
        flat_heads = (start + tl.arange(0, BLOCK_M))[:, None]
        rows = flat_heads // NUM_HEADS
        cols = (flat_heads % NUM_HEADS) * HEAD_DIM + dims
        mask = (rows < num_rows) & (dims < HALF)
        x1 = load_fp32(x_ptr + rows * x_row_stride + cols, mask)
        x2 = load_fp32(x_ptr + rows * x_row_stride + cols + HALF, mask)
        grad_y1 = load_fp32(grad_y_ptr + flat_heads * HEAD_DIM + dims, mask)
        grad_y2 = load_fp32(grad_y_ptr + flat_heads * HEAD_DIM + dims + HALF, mask)
        cos = load_fp32(cos_ptr + rows * HALF + dims, mask)
        sin = load_fp32(sin_ptr + rows * HALF + dims, mask)
        grad_normed1 = grad_y1 * cos + grad_y2 * sin
        grad_normed2 = grad_y2 * cos - grad_y1 * sin

        rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_DIM + eps)[:, None]
        x_hat1 = x1 * rstd
        x_hat2 = x2 * rstd
        grad_weight1 += grad_normed1 * x_hat1
        grad_weight2 += grad_normed2 * x_hat2
        projection = tl.sum(grad_normed1 * weight1 * x_hat1 + grad_normed2 * weight2 * x_hat2, 1)[:, None] / HEAD_DIM
        grad_x_ptrs = grad_x_ptr + rows * grad_x_row_stride + cols
        grad_x1 = rstd * (grad_normed1 * weight1 - x_hat1 * projection)
        tl.store(grad_x_ptrs, grad_x1.to(grad_x_ptr.dtype.element_ty), mask=mask)
        grad_x2 = rstd * (grad_normed2 * weight2 - x_hat2 * projection)
        tl.store(grad_x_ptrs + HALF, grad_x2.to(grad_x_ptr.dtype.element_ty), mask=mask)
        start += tl.num_programs(0) * BLOCK_M
    partial_ptrs = partial_grad_weight_ptr + tl.program_id(0) * HEAD_DIM + dims
    tl.store(partial_ptrs, tl.sum(grad_weight1, 0)[None, :], mask=dims < HALF)
    tl.store(partial_ptrs + HALF, tl.sum(grad_weight2, 0)[None, :], mask=dims < HALF)


def norm_rope_backward(
    gradient: Tensor,
    heads: Tensor,
    weight: Tensor,
    eps: float,
    rotation: Rotation,
    weight_gradient: Tensor,
    out: Tensor,
) -> None:
    """Run `norm_rope`'s backward pass: add to `weight_gradient` [D], and write the gradient of `heads` to `out`.

    `gradient`, `heads` and `out` are [rows, heads, D]. The last two must be contiguous within a row.
    """
    if not runs_triton(heads):
        forward = partial(reference_norm_rope, eps=eps, rotation=rotation)
        grad_heads, grad_weight = vjp(forward, (heads, weight), gradient)
        weight_gradient += grad_weight
        out.copy_(grad_heads)
        return
    num_rows, num_heads, head_dim = heads.shape
    block_m = max(1, _BACKWARD_TILE_ELEMENTS // power_of_two(head_dim))
    num_programs = min(cdiv(num_rows * num_heads, block_m), MAX_PROGRAMS)
    partial_grad_weight = weight_gradient.new_empty(num_programs, head_dim)
    _norm_rope_backward_kernel[(num_programs,)](
        gradient.contiguous(),
        heads,
        heads.stride(0),
        weight,
        rotation.cos,
        rotation.sin,
        out,
        out.stride(0),
        partial_grad_weight,
        num_rows,
        eps,
        NUM_HEADS=num_heads,
        HALF=head_dim // 2,
        BLOCK_M=block_m,
        BLOCK_HALF=power_of_two(head_dim // 2),
    )
    weight_gradient += partial_grad_weight.sum(0)
