"""Per-head RMSNorm with the rotary embedding that follows it, and its backward pass.

Heads are [rows, heads, D], with any strides but a unit one along D. The first R of a head's D numbers are rotated,
half-split. The backward pass rotates the gradient back, then goes on as in `norm`; it needs R = D and a norm.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp
from draftline.kernels.norm import MAX_PROGRAMS, reference_norm


class Rotation(NamedTuple):
    cos: Tensor  # [rows, R/2] fp32
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        angles = positions[:, None].float() * frequencies
        return cls(angles.cos() * scale, angles.sin() * scale)

    def apply(self, heads: Tensor) -> Tensor:
        cos, sin, half = self.cos[:, None], self.sin[:, None], self.cos.shape[1]
        first, second, rest = heads.split([half, half, heads.shape[2] - 2 * half], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(heads.dtype)


def reference_norm_rope(heads: Tensor, weight: Tensor | None, eps: float, rotation: Rotation) -> Tensor:
    return rotation.apply(heads if weight is None else reference_norm(heads, weight, eps)).to(heads.dtype)


@jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@jit
def _norm_rope(
    heads: tl.tensor, row_stride: tl.tensor, head_stride: tl.tensor, weight: tl.tensor, cosines: tl.tensor,
    sines: tl.tensor, out: tl.tensor, num_rows: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    HALF: tl.constexpr, TILE: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    flat = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    row = flat // HEADS
    source, destination = heads + row * row_stride + (flat % HEADS) * head_stride, out + flat * DIM
    half, rest = tl.arange(0, HALF_BLOCK)[None, :], 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
    in_half, in_rest = (row < num_rows) & (half < HALF), (row < num_rows) & (rest < DIM)
    first, second = _load(source + half, in_half), _load(source + HALF + half, in_half)
    unturned = _load(source + rest, in_rest)
    if weight is not None:
        squares = tl.sum(first * first + second * second, 1) + tl.sum(unturned * unturned, 1)
        r = tl.rsqrt(squares / DIM + eps)[:, None]
        first *= r * _load(weight + half, half < HALF)
        second *= r * _load(weight + HALF + half, half < HALF)
        unturned *= r * _load(weight + rest, rest < DIM)
    cos, sin = _load(cosines + row * HALF + half, in_half), _load(sines + row * HALF + half, in_half)
    tl.store(destination + half, (first * cos - second * sin).to(out.dtype.element_ty), mask=in_half)
    tl.store(destination + HALF + half, (second * cos + first * sin).to(out.dtype.element_ty), mask=in_half)
    tl.store(destination + rest, unturned.to(out.dtype.element_ty), mask=in_rest)


def norm_rope(
    heads: Tensor, weight: Tensor | None, eps: float, rotation: Rotation, out: Tensor | None = None
) -> Tensor:
    """The result is contiguous, and so must `out` be."""
    out = heads.new_empty(heads.shape) if out is None else out
    if not runs_triton(heads):
        return out.copy_(reference_norm_rope(heads, weight, eps, rotation))
    (num_rows, num_heads, dim), half = heads.shape, rotation.cos.shape[1]
    tile = max(1, 4096 // power_of_two(dim))
    _norm_rope[(-(-num_rows * num_heads // tile),)](
        heads, heads.stride(0), heads.stride(1), weight, *rotation, out, num_rows, eps,
        num_heads, dim, half, tile, power_of_two(half), power_of_two(dim - 2 * half),
    )  # fmt: skip
    return out


@jit
def _norm_rope_backward(
    gradient: tl.tensor, heads: tl.tensor, row_stride: tl.tensor, weight: tl.tensor, cosines: tl.tensor,
    sines: tl.tensor, out: tl.tensor, out_stride: tl.tensor, shares: tl.tensor, num_rows: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    half = tl.arange(0, HALF_BLOCK)[None, :]
    w1, w2 = _load(weight + half, half < HALF), _load(weight + HALF + half, half < HALF)
    share1, share2 = tl.zeros([TILE, HALF_BLOCK], tl.float32), tl.zeros([TILE, HALF_BLOCK], tl.float32)
    start = tl.program_id(0).to(tl.int64) * TILE
    while start // HEADS < num_rows:
        flat = (start + tl.arange(0, TILE))[:, None]
        row, within = flat // HEADS, (flat % HEADS) * (2 * HALF) + half
        inside = (row < num_rows) & (half < HALF)
        x1 = _load(heads + row * row_stride + within, inside)
        x2 = _load(heads + row * row_stride + within + HALF, inside)
        g1 = _load(gradient + flat * (2 * HALF) + half, inside)
        g2 = _load(gradient + flat * (2 * HALF) + half + HALF, inside)
        cos, sin = _load(cosines + row * HALF + half, inside), _load(sines + row * HALF + half, inside)
        dy1, dy2 = g1 * cos + g2 * sin, g2 * cos - g1 * sin
        r = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + eps)[:, None]
        n1, n2 = x1 * r, x2 * r
        share1 += dy1 * n1
        share2 += dy2 * n2
        mean = tl.sum(dy1 * w1 * n1 + dy2 * w2 * n2, 1)[:, None] / (2 * HALF)
        destination = out + row * out_stride + within
        tl.store(destination, (r * (dy1 * w1 - n1 * mean)).to(out.dtype.element_ty), mask=inside)
        tl.store(destination + HALF, (r * (dy2 * w2 - n2 * mean)).to(out.dtype.element_ty), mask=inside)
        start += tl.num_programs(0) * TILE
    own = shares + tl.program_id(0) * (2 * HALF) + half
    tl.store(own, tl.sum(share1, 0)[None, :], mask=half < HALF)
    tl.store(own + HALF, tl.sum(share2, 0)[None, :], mask=half < HALF)


def norm_rope_backward(
    gradient: Tensor,
    heads: Tensor,
    weight: Tensor,
    eps: float,
    rotation: Rotation,
    weight_gradient: Tensor,
    out: Tensor,
) -> None:
    """Add to `weight_gradient`, and write the gradient of `heads` to `out`. Within a row, both are contiguous."""
    if not runs_triton(heads):
        wide, share = vjp(lambda x, w: reference_norm_rope(x, w, eps, rotation), (heads, weight), gradient)
        weight_gradient += share
        out.copy_(wide)
        return
    num_rows, num_heads, dim = heads.shape
    tile = max(1, 2048 // power_of_two(dim))
    shares = weight_gradient.new_empty(min(-(-num_rows * num_heads // tile), MAX_PROGRAMS), dim)
    _norm_rope_backward[(len(shares),)](
        gradient.contiguous(), heads, heads.stride(0), weight, *rotation, out, out.stride(0), shares, num_rows, eps,
        num_heads, dim // 2, tile, power_of_two(dim // 2),
    )  # fmt: skip
    weight_gradient += shares.sum(0)
