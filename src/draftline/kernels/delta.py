"""Gated DeltaNet over packed documents: the short convolution and the gated delta rule. Forward only.

Both restart at every document. The rule is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks". Each head keeps
a state S [key D, value D]. For each token, with its log decay g ≤ 0 and its write strength β:

  S ← exp(g) S
  S ← S + β k (v - Sᵀk)ᵀ
  output = Sᵀq / √D

Its kernels are in delta_chunks.py.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, power_of_two, runs_triton, tl
from draftline.kernels.delta_chunks import HEAD_DIMS, chunked_delta_rule
from draftline.kernels.rows import load_fp32, sigmoid
from draftline.kernels.tiles import runs_matmul_kernels

_CONV_BLOCK_M = 4  # rows of a program
_CONV_BLOCK_H = 8  # heads of a program
_CHUNK_SIZE = 64  # tokens that the reference delta rule takes at a time


class Bounds(NamedTuple):
    """Where each document starts, then where the last ends (`cu_seqlens`): [documents + 1] int64, in two copies."""

    host: Tensor
    device: Tensor


def reference_convolve(heads: Tensor, taps: Tensor, positions: Tensor, unit: bool) -> Tensor:
    """Compute `convolve` in PyTorch."""
    out = torch.zeros_like(heads, dtype=torch.float32)
    for lag, tap in enumerate(taps.flip(0)):
        in_document = (positions >= lag)[:, None, None]
        shifted = torch.where(in_document, heads.roll(lag, 0), 0)
        out += shifted.float() * tap
    out = F.silu(out)
    if unit:
        out = out * torch.rsqrt(out.square().sum(-1, keepdim=True) + 1e-6)
    return out.to(heads.dtype)


@jit
def _short_conv_kernel(
    x_ptr: tl.tensor,  # [rows, NUM_HEADS, HEAD_DIM]
    x_row_stride: tl.tensor,
    taps_ptr: tl.tensor,  # [NUM_TAPS, NUM_HEADS, HEAD_DIM]
    tap_stride: tl.tensor,
    positions_ptr: tl.tensor,  # [rows]
    out_ptr: tl.tensor,  # [rows, NUM_HEADS, HEAD_DIM]
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    L2_NORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program computes BLOCK_H heads of BLOCK_M consecutive rows.

    Each row is a tile of its own. So a thread has the same channels in all of them, and loads each input only once.
    """
    HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    first_row = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * BLOCK_M
    heads = (tl.program_id(0) % HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    cols = heads * HEAD_DIM + dims
    mask = (heads < NUM_HEADS) & (dims < HEAD_DIM)

    taps = ()  # type: tuple
    for tap in tl.static_range(NUM_TAPS):
        taps += (load_fp32(taps_ptr + tap * tap_stride + cols, mask),)
    inputs = ()  # type: tuple  # from NUM_TAPS - 1 rows before the first
    for offset in tl.static_range(1 - NUM_TAPS, BLOCK_M):
        row = tl.minimum(tl.maximum(first_row + offset, 0), num_rows - 1)
        inputs += (load_fp32(x_ptr + row * x_row_stride + cols, mask),)
    positions = ()  # type: tuple
    for offset in tl.static_range(BLOCK_M):
        positions += (tl.load(positions_ptr + tl.minimum(first_row + offset, num_rows - 1)).to(tl.int32),)

    for offset in tl.static_range(BLOCK_M):
        acc = inputs[offset + NUM_TAPS - 1] * taps[NUM_TAPS - 1]
        for lag in tl.static_range(1, NUM_TAPS):
            term = inputs[offset + NUM_TAPS - 1 - lag] * taps[NUM_TAPS - 1 - lag]
            acc = tl.where(positions[offset] >= lag, acc + term, acc)
        acc *= sigmoid(acc)
        if L2_NORM:
            acc *= tl.rsqrt(tl.sum(acc * acc, 1) + 1e-6)[:, None]
        rows = tl.full([BLOCK_H, 1], offset, tl.int64) + first_row
        out = acc.to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + rows * (NUM_HEADS * HEAD_DIM) + cols, out, mask=mask & (rows < num_rows))


def convolve(heads: Tensor, taps: Tensor, positions: Tensor, unit: bool) -> Tensor:
    """Return SiLU of a causal depthwise convolution. If `unit`, each head is then L2-normalised.

    `heads` and the result are [rows, heads, D], and `taps` is [taps, heads, D], oldest first. Both inputs are
    contiguous within a row. `positions` [rows] gives each row's position in its document.
    """
    if not runs_triton(heads):
        return reference_convolve(heads, taps, positions, unit)
    num_rows, num_heads, head_dim = heads.shape
    out = heads.new_empty(heads.shape)
    grid = (cdiv(num_rows, _CONV_BLOCK_M) * cdiv(num_heads, _CONV_BLOCK_H),)
    _short_conv_kernel[grid](
        heads,
        heads.stride(0),
        taps,
        taps.stride(0),
        positions,
        out,
        num_rows,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_TAPS=len(taps),
        L2_NORM=unit,
        BLOCK_M=_CONV_BLOCK_M,
        BLOCK_H=_CONV_BLOCK_H,
        BLOCK_D=power_of_two(head_dim),
    )
    return out


def reference_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Bounds
) -> Tensor:
    """Compute `delta_rule` in PyTorch, in fp32, a chunk of tokens at a time."""
    _, num_key_heads, key_dim = key.shape
    _, num_heads, value_dim = value.shape
    group_size = num_heads // num_key_heads
    out = torch.empty_like(value)
    for start, end in pairwise(bounds.host.tolist()):
        state = value.new_zeros(num_heads, key_dim, value_dim, dtype=torch.float32)
        for chunk_start in range(start, end, _CHUNK_SIZE):
            rows = slice(chunk_start, min(chunk_start + _CHUNK_SIZE, end))
            q = query[rows].float().repeat_interleave(group_size, 1).transpose(0, 1)
            k = key[rows].float().repeat_interleave(group_size, 1).transpose(0, 1)
            v = value[rows].float().transpose(0, 1)
            chunk_out, state = _delta_rule_chunk(q, k, v, decay[rows].T, beta[rows].float().T, state)
            out[rows] = (chunk_out * key_dim**-0.5).transpose(0, 1)
    return out


def _delta_rule_chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unscaled outputs of a chunk of C tokens, [heads, C, value D], and the state after it.

    `q`, `k` and `v` are [heads, C, D], `g` and `beta` [heads, C], and `state` [heads, key D, value D].
    Token i adds k_i u_iᵀ to the state. With G the running sum of g, the u solve one triangular system:

      u_i + β_i Σ_{j<i} exp(G_i - G_j) (k_i · k_j) u_j = β_i (v_i - exp(G_i) Sᵀk_i)
    """
    beta = beta[..., None]
    g_cumsum = g.cumsum(1)[..., None]
    decay_from_start = g_cumsum.exp()
    decay_between = (g_cumsum - g_cumsum.mT).tril().exp().tril()  # [heads, C, C]; the first tril prevents overflow

    system = beta * (k @ k.mT) * decay_between
    right_side = beta * (v - (k * decay_from_start) @ state)
    u = torch.linalg.solve_triangular(system, right_side, upper=False, unitriangular=True)
    out = (q * decay_from_start) @ state + ((q @ k.mT) * decay_between) @ u

    g_total = g_cumsum[:, -1:]
    decay_to_end = (g_total - g_cumsum).exp()
    new_state = state * g_total.exp() + (k * decay_to_end).mT @ u
    return out, new_state


@functools.cache
def fla_kernel() -> Callable[..., Any] | None:
    """Return flash-linear-attention's delta rule, or None if it is not installed. Only transformers runs that one."""
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return None
    return chunk_gated_delta_rule


def delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Bounds) -> Tensor:
    """Run the gated delta rule over each document. The result is shaped like `value`.

    `query` and `key` are L2-normalised [rows, key heads, D], and `value` is [rows, heads, D].
    `decay` is g, in fp32, and `beta` is β: both [rows, heads].
    """
    has_kernel = key.shape[2] in HEAD_DIMS and value.shape[2] in HEAD_DIMS
    if not has_kernel or not runs_matmul_kernels(value):
        return reference_delta_rule(query, key, value, decay, beta, bounds)
    query, key, value, decay, beta = (tensor.contiguous() for tensor in (query, key, value, decay, beta))
    return chunked_delta_rule(query, key, value, decay, beta, bounds.device)
