"""DFlash2's causal convolution along each block, and its backward pass. All rows are contiguous.

Tap t of row j is k[j,t] = base[t] + own[j,t], where a group of channels shares one value of `own`. Within a block:

  y[j] = Σ_t k[j,t] x[j-t]      dx[j] = Σ_t k[j+t,t] dy[j+t]      dk[j,t] = dy[j] x[j-t]
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp, warps_for
from draftline.kernels.norm import MAX_PROGRAMS
from draftline.kernels.rows import Rows, empty_rows, reference_rows, store_row


def reference_convolve(rows: Tensor, base: Tensor, own: Tensor, block_size: int) -> Tensor:
    """`rows` is [rows, width], `base` [taps, width] and `own` [rows, taps, groups]."""
    grouped = rows.unflatten(1, (own.shape[2], -1))
    taps = zip(base.unflatten(1, grouped.shape[1:]), own[..., None].unbind(1), strict=True)
    for back, (shared, added) in enumerate(taps):
        if back == 0:
            total = (shared + added) * grouped
        else:
            blocks = F.pad(rows.unflatten(0, (-1, block_size)), (0, 0, back, 0))[:, :block_size]
            total = torch.addcmul(total, shared + added, blocks.reshape(grouped.shape))
    return total.flatten(1)


def _tiling(base: Tensor, own: Tensor) -> dict[str, int]:
    """A program holds one row, as [groups, channels of a group]."""
    num_groups, size = own.shape[2], base.shape[1] // own.shape[2]
    down, across = power_of_two(num_groups), power_of_two(size)
    return {"GROUPS": num_groups, "SIZE": size, "DOWN": down, "ACROSS": across, "num_warps": warps_for(down * across)}


@jit
def _tile(GROUPS: tl.constexpr, SIZE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tuple:
    groups, channels = tl.arange(0, DOWN)[:, None], tl.arange(0, ACROSS)[None, :]
    return groups, groups * SIZE + channels, (groups < GROUPS) & (channels < SIZE)


@jit
def _apply_taps(
    source: tl.tensor, base: tl.tensor, own: tl.tensor, stride: tl.tensor, values: tl.tensor, scales: tl.tensor,
    BACKWARD: tl.constexpr, TAPS: tl.constexpr, SLOTS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    row, slot = tl.program_id(0).to(tl.int64), tl.program_id(0) % SLOTS
    groups, columns, inside = _tile(GROUPS, SIZE, DOWN, ACROSS)
    total = tl.zeros([DOWN, ACROSS], tl.float32)
    for tap in tl.static_range(TAPS):
        if BACKWARD:
            other, owner, is_there = row + tap, row + tap, slot + tap < SLOTS
        else:
            other, owner, is_there = row - tap, row, slot >= tap
        wanted = groups < tl.where(is_there, GROUPS, 0)
        x = tl.load(source + other * GROUPS * SIZE + columns, mask=inside & wanted, other=0.0)
        shared = tl.load(base + tap * GROUPS * SIZE + columns, mask=inside, other=0.0)
        added = tl.load(own + owner * stride + tap * GROUPS + groups, mask=wanted, other=0.0)
        total += (shared.to(tl.float32) + added.to(tl.float32)) * x.to(tl.float32)
    store_row(values, scales, row, GROUPS * SIZE, columns, inside, total)


def _applied(rows: Tensor, base: Tensor, own: Tensor, block_size: int, fp8: bool, backward: bool) -> Rows:
    out = empty_rows(rows, rows.shape[1], fp8)
    _apply_taps[(len(rows),)](
        rows, base, own, own.stride(0), *out, backward, len(base), block_size, **_tiling(base, own)
    )
    return out


def convolve(rows: Tensor, base: Tensor, own: Tensor, block_size: int, fp8: bool = False) -> Rows:
    """As `plain_convolve`. `own` may have gaps between its rows."""
    if runs_triton(rows):
        return _applied(rows, base, own, block_size, fp8, backward=False)
    return reference_rows(reference_convolve(rows.float(), base.float(), own.float(), block_size), rows.dtype, fp8)


@jit
def _tap_gradient(
    gradient: tl.tensor, source: tl.tensor, grad_own: tl.tensor, stride: tl.tensor, shares: tl.tensor,
    num_rows: tl.tensor, SLOTS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    tap, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    groups, columns, inside = _tile(GROUPS, SIZE, DOWN, ACROSS)
    share, place = tl.zeros([DOWN, ACROSS], tl.float32), row * tl.num_programs(0) + tap
    while row < num_rows:
        dy = tl.load(gradient + row * GROUPS * SIZE + columns, mask=inside, other=0.0)
        wanted = groups < tl.where(row % SLOTS >= tap, GROUPS, 0)
        x = tl.load(source + (row - tap) * GROUPS * SIZE + columns, mask=inside & wanted, other=0.0)
        dk = dy.to(tl.float32) * x.to(tl.float32)
        share += dk
        sums = tl.sum(dk, 1, keep_dims=True).to(grad_own.dtype.element_ty)
        tl.store(grad_own + row * stride + tap * GROUPS + groups, sums, mask=groups < GROUPS)
        row += tl.num_programs(1)
    tl.store(shares + place * GROUPS * SIZE + columns, share, mask=inside)


def convolve_backward(
    gradient: Tensor,
    rows: Tensor,
    base: Tensor,
    own: Tensor,
    block_size: int,
    base_gradient: Tensor,
    own_gradient: Tensor,
    fp8: bool = False,
) -> Rows:
    """Add to `base_gradient`, fill `own_gradient`, and return the gradient of `rows`."""
    if not runs_triton(rows):
        wide, share, grad_own = vjp(partial(reference_convolve, block_size=block_size), (rows, base, own), gradient)
        base_gradient += share
        own_gradient.copy_(grad_own)
        return reference_rows(wide, rows.dtype, fp8)
    shares = base_gradient.new_empty(min(len(rows), MAX_PROGRAMS), *base.shape)
    _tap_gradient[(len(base), len(shares))](
        gradient, rows, own_gradient, own_gradient.stride(0), shares, len(rows), block_size, **_tiling(base, own)
    )
    base_gradient += shares.sum(0)
    return _applied(gradient, base, own, block_size, fp8, backward=True)
