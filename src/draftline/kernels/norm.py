"""A residual sum with the RMSNorm that follows it, and its backward pass.

With r = (mean(x²) + eps)^-½, n = r x and y = w n:  dx = r (w dy - n mean(w dy n)),  dw = Σ_rows dy n.
Only x is kept for the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp, warps_for
from draftline.kernels.rows import Rows, empty_rows, reference_rows, store_row

MAX_PROGRAMS = 1024  # that each sum a share of a weight's gradient; no atomics, so every run sums alike


def reference_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight


@jit
def _add_norm(
    hidden: tl.tensor, stride: tl.tensor, update: tl.tensor, total: tl.tensor, total_stride: tl.tensor,
    weight: tl.tensor, values: tl.tensor, scales: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(hidden + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        rounded = x.to(total.dtype.element_ty)
        tl.store(total + row * total_stride + columns, rounded, mask=inside)
        x = rounded.to(tl.float32)
    w = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    store_row(values, scales, row, WIDTH, columns, inside, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * w)


def add_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float, fp8: bool = False, out: Tensor | None = None
) -> tuple[Tensor, Rows]:
    """hidden + update, written to `out` if that is given, and its norm. `update` is contiguous."""
    total = hidden if update is None else torch.empty_like(update) if out is None else out
    if not runs_triton(hidden):
        if update is not None:
            torch.add(hidden, update, out=total)
        return total, reference_rows(reference_norm(total, weight, eps), hidden.dtype, fp8)
    width, block = len(weight), power_of_two(len(weight))
    normed = empty_rows(hidden, width, fp8)
    _add_norm[(len(hidden),)](
        hidden, hidden.stride(0), update, total, total.stride(0), weight, *normed, eps, width, block,
        num_warps=warps_for(block // 2),
    )  # fmt: skip
    return total, normed


@jit
def _norm_backward(
    gradient: tl.tensor, hidden: tl.tensor, weight: tl.tensor, passing: tl.tensor, out: tl.tensor, values: tl.tensor,
    scales: tl.tensor, shares: tl.tensor, num_rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    w = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    share = tl.zeros([BLOCK], tl.float32)
    row = tl.program_id(0).to(tl.int64)
    while row < num_rows:
        at = row * WIDTH + columns
        x = tl.load(hidden + at, mask=inside, other=0.0).to(tl.float32)
        dy = tl.load(gradient + at, mask=inside, other=0.0).to(tl.float32)
        dx = tl.zeros([BLOCK], tl.float32)
        if passing is not None:
            dx = tl.load(passing + at, mask=inside, other=0.0).to(tl.float32)
        r = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        n = x * r
        share += dy * n
        dx += r * (dy * w - n * (tl.sum(dy * w * n) / WIDTH))
        tl.store(out + at, dx.to(out.dtype.element_ty), mask=inside)
        if scales is not None:
            store_row(values, scales, row, WIDTH, columns, inside, dx)
        row += tl.num_programs(0)
    tl.store(shares + tl.program_id(0) * WIDTH + columns, share, mask=inside)


def norm_backward(
    gradient: Tensor,
    hidden: Tensor,
    weight: Tensor,
    eps: float,
    weight_gradient: Tensor,
    passing: Tensor | None = None,
    fp8: bool = False,
) -> tuple[Tensor, Rows]:
    """Add to `weight_gradient`. Returns the gradient of `hidden` plus `passing`, the one that bypasses the norm.

    It is returned twice: for the residual stream, and for the product that fed the stream. All inputs are contiguous.
    """
    if not runs_triton(hidden):
        wide, share = vjp(lambda x, w: reference_norm(x, w, eps), (hidden, weight), gradient)
        weight_gradient += share
        wide = wide if passing is None else wide + passing
        return wide.to(hidden.dtype), reference_rows(wide, hidden.dtype, fp8)
    width, block = len(weight), power_of_two(len(weight))
    out = torch.empty_like(hidden)
    rows = empty_rows(hidden, width, fp8) if fp8 else Rows(out)
    shares = weight_gradient.new_empty(min(len(hidden), MAX_PROGRAMS), width)
    _norm_backward[(len(shares),)](
        gradient,
        hidden,
        weight,
        passing,
        out,
        *rows,
        shares,
        len(hidden),
        eps,
        width,
        block,
        num_warps=warps_for(block),
    )
    weight_gradient += shares.sum(0)
    return out, rows
