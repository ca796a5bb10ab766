"""Gated DeltaNet over packed documents: the short convolution and the recurrence, each restarting at every document.

The recurrence, for a state S [key D, value D]:  S ← exp(g) S;  S ← S + β k (v - Sᵀk)ᵀ;  output Sᵀq / √D. Forward only.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl

_CHUNK = 64


class Bounds(NamedTuple):
    """Where each document starts, then where the last ends: int64, on the host and on the device."""

    host: Tensor
    device: Tensor


def reference_convolve(heads: Tensor, taps: Tensor, positions: Tensor, unit: bool) -> Tensor:
    total = torch.zeros_like(heads, dtype=torch.float32)
    for back, tap in enumerate(taps.flip(0)):
        total += torch.where((positions >= back)[:, None, None], heads.roll(back, 0), 0).float() * tap
    total = F.silu(total)
    return (total * torch.rsqrt(total.square().sum(-1, keepdim=True) + 1e-6) if unit else total).to(heads.dtype)


@jit
def _convolve(
    heads: tl.tensor, row_stride: tl.tensor, taps: tl.tensor, tap_stride: tl.tensor, positions: tl.tensor,
    out: tl.tensor, num_rows: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, UNIT: tl.constexpr,
    TILE: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = ((tl.program_id(0) // HEADS).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    within = tl.arange(0, DIM_BLOCK)[None, :]
    columns = (tl.program_id(0) % HEADS) * DIM + within
    position = tl.load(positions + row, mask=row < num_rows, other=-1)
    total = tl.zeros([TILE, DIM_BLOCK], tl.float32)
    for back in tl.static_range(TAPS):
        x = tl.load(heads + (row - back) * row_stride + columns, mask=(position >= back) & (within < DIM), other=0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * tap_stride + columns, mask=within < DIM, other=0.0)
        total += x.to(tl.float32) * tap.to(tl.float32)
    total *= tl.sigmoid(total)
    if UNIT:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    inside = (row < num_rows) & (within < DIM)
    tl.store(out + row * (HEADS * DIM) + columns, total.to(out.dtype.element_ty), mask=inside)


def convolve(heads: Tensor, taps: Tensor, positions: Tensor, unit: bool) -> Tensor:
    """SiLU of a causal depthwise convolution, each head then scaled to length 1 if `unit`.

    `heads` is [rows, heads, D] and `taps` [width, heads, D], oldest first; both are contiguous within a row.
    """
    if not runs_triton(heads):
        return reference_convolve(heads, taps, positions, unit)
    (num_rows, num_heads, dim), out, tile = heads.shape, heads.new_empty(heads.shape), 32
    _convolve[(-(-num_rows // tile) * num_heads,)](
        heads, heads.stride(0), taps, taps.stride(0), positions, out, num_rows,
        num_heads, dim, len(taps), unit, tile, power_of_two(dim),
    )  # fmt: skip
    return out


def reference_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Bounds
) -> Tensor:
    """A chunk at a time: what its tokens write to the state solves one triangular system."""
    group, out = value.shape[1] // key.shape[1], torch.empty_like(value)
    for start, end in pairwise(bounds.host.tolist()):
        state = value.new_zeros(value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
        for first in range(start, end, _CHUNK):
            rows = slice(first, min(first + _CHUNK, end))
            q, k = (part[rows].float().repeat_interleave(group, 1).transpose(0, 1) for part in (query, key))
            v, b = value[rows].float().transpose(0, 1), beta[rows].float().T[..., None]
            g = decay[rows].T.cumsum(1)[..., None]
            fading = (g - g.mT).tril().exp().tril()
            wanted = b * (v - (k * g.exp()) @ state)
            writes = torch.linalg.solve_triangular(b * (k @ k.mT) * fading, wanted, upper=False, unitriangular=True)
            mixed = (q * g.exp()) @ state + ((q @ k.mT) * fading) @ writes
            out[rows] = (mixed * key.shape[2] ** -0.5).transpose(0, 1)
            state = state * g[:, -1:].exp() + (k * (g[:, -1:] - g).exp()).mT @ writes
    return out


@functools.cache
def fla_kernel() -> Callable[..., Any] | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return None
    return chunk_gated_delta_rule


def delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Bounds) -> Tensor:
    """Unit queries and keys [rows, key heads, D], values [rows, heads, D], g in fp32 and β [rows, heads]."""
    kernel = fla_kernel() if value.is_cuda and value.dtype != torch.float32 else None
    if kernel is None:
        return reference_delta_rule(query, key, value, decay, beta, bounds)
    inputs = (part[None] for part in (query, key, value, decay, beta))
    return kernel(*inputs, cu_seqlens=bounds.device, cu_seqlens_cpu=bounds.host)[0][0]
