"""The gated delta rule as two Triton kernels, in the chunked form of Yang, Kautz and Hatamizadeh. Forward only.

delta.py has the rule and its reference. Take a chunk of C tokens of one head, with G the running sum of their log
decays, Γ_ij = exp(G_i - G_j) for j ≤ i and 0 otherwise, and S the state before the chunk:

  T = (I + β Γ ∘ K Kᵀ below the diagonal)⁻¹ diag(β)        P = Γ ∘ Q Kᵀ

  U = T (V - exp(G) K S)
  O = (exp(G) Q S + P U) / √D
  S ← exp(G_C) S + Kᵀ exp(G_C - G) U

T and P do not depend on the state, so the first kernel computes them for all chunks at once. The second goes through a
document's chunks in order. Its state stays in registers, in fp32, and is never written to memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels import tiles
from draftline.kernels.backend import jit, tl
from draftline.kernels.tiles import tiles_of

_LOG2_CHUNK_SIZE = 6
_CHUNK_SIZE = 1 << _LOG2_CHUNK_SIZE
_SOLVE_REGISTERS = 128  # for each thread, so that four programs fit a multiprocessor
HEAD_DIMS = (16, 32, 64, 128)  # those that the kernels take


class ScanTiling(NamedTuple):
    """The launch configuration of the second kernel."""

    block_v: int  # value dimensions of one program's part of the state
    num_warps: int
    num_stages: int


class _Solved(NamedTuple):
    """What the first kernel computes for the second."""

    t: Tensor  # [heads · rows, C]: each token's row of T
    p: Tensor  # likewise, of P
    decays: Tensor  # [chunks · heads · 2, C] fp32: exp(G), then exp(G_C - G)


@jit
def _locate_chunk(bounds_ptr: tl.tensor, num_documents: tl.tensor, chunk: tl.tensor, CHUNK_SIZE: tl.constexpr) -> tuple:
    """Return the first row of a chunk, and the end of its document.

    Document d's chunks are numbered from start_d // CHUNK_SIZE + d, which needs no table. That can leave a number
    unused after a document, and its first row is then at or past the end.
    """
    BLOCK_SIZE: tl.constexpr = 128
    document = -1
    for first in range(0, num_documents, BLOCK_SIZE):
        documents = first + tl.arange(0, BLOCK_SIZE)
        exists = documents < num_documents
        starts = tl.load(bounds_ptr + documents, mask=exists, other=0)
        has_begun = exists & (starts // CHUNK_SIZE + documents <= chunk)
        document += tl.sum(has_begun.to(tl.int32))
    start = tl.load(bounds_ptr + document)
    end = tl.load(bounds_ptr + document + 1)
    first_chunk = start // CHUNK_SIZE + document
    return start + (chunk - first_chunk) * CHUNK_SIZE, end


@jit
def _invert(lower: tl.tensor, LOG2_SIZE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return (I - lower)⁻¹ for a lower triangular fp32 tile, whose diagonal is ignored. Matmuls run in DTYPE.

    Each round doubles the size of the inverted blocks on the diagonal: between two of them, X above and Y below,
    the inverse has Y · lower · X. Unlike a power series, this has no large terms that cancel.
    """
    indices = tl.arange(0, 1 << LOG2_SIZE)
    differing_bits = indices[:, None] ^ indices[None, :]
    inverse = tl.where(differing_bits == 1, lower, (differing_bits == 0).to(lower.dtype))
    for level in tl.static_range(1, LOG2_SIZE):
        rounded = inverse.to(DTYPE)
        between = tl.dot(tl.dot(rounded, lower.to(DTYPE)).to(DTYPE), rounded)
        inverse = tl.where(differing_bits >> level == 1, between, inverse)
    return inverse


@jit
def _delta_chunk_solve_kernel(
    q_ptr: tl.tensor,  # [rows, key heads, KEY_DIM]
    k_ptr: tl.tensor,  # likewise
    g_ptr: tl.tensor,  # [rows, NUM_HEADS] fp32
    beta_ptr: tl.tensor,  # [rows, NUM_HEADS]
    bounds_ptr: tl.tensor,  # [num_documents + 1] int64
    t_ptr: tl.tensor,  # this and the next two get `_Solved`
    p_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_documents: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # heads for each key head
    KEY_DIM: tl.constexpr,
    LOG2_CHUNK_SIZE: tl.constexpr,
    SOLVE_DTYPE: tl.constexpr,
) -> None:
    """One program computes all that does not depend on the state, for one chunk of one head."""
    CHUNK_SIZE: tl.constexpr = 1 << LOG2_CHUNK_SIZE
    LOG2_E: tl.constexpr = 1.4426950408889634
    KEY_WIDTH: tl.constexpr = NUM_HEADS // GROUP_SIZE * KEY_DIM
    head = tl.program_id(0) % NUM_HEADS
    start, end = _locate_chunk(bounds_ptr, num_documents, tl.program_id(0) // NUM_HEADS, CHUNK_SIZE)
    if start >= end:
        return
    tokens = tl.arange(0, CHUNK_SIZE)
    exists = tokens < (end - start).to(tl.int32)
    gate_start = start * NUM_HEADS + head
    g = tl.load(g_ptr + gate_start + tokens * NUM_HEADS, mask=exists, other=0.0)
    beta = tl.load(beta_ptr + gate_start + tokens * NUM_HEADS, mask=exists, other=0.0).to(tl.float32)
    key_start = start * KEY_WIDTH + head // GROUP_SIZE * KEY_DIM
    key_offsets = tokens[:, None] * KEY_WIDTH + tl.arange(0, KEY_DIM)[None, :]
    q = tl.load(q_ptr + key_start + key_offsets, mask=exists[:, None], other=0.0)
    k = tl.load(k_ptr + key_start + key_offsets, mask=exists[:, None], other=0.0)

    g_cumsum = tl.cumsum(g * LOG2_E, 0)  # for exp2
    g_total = tl.min(g_cumsum)  # the last, since no g is positive
    decays_ptr += tl.program_id(0).to(tl.int64) * 2 * CHUNK_SIZE
    tl.store(decays_ptr + tokens, tl.exp2(g_cumsum))
    tl.store(decays_ptr + CHUNK_SIZE + tokens, tl.exp2(g_total - g_cumsum))
    is_causal = tokens[:, None] >= tokens[None, :]
    gamma = tl.exp2(tl.where(is_causal, g_cumsum[:, None] - g_cumsum[None, :], -float("inf")))

    out_start = (head * num_rows.to(tl.int64) + start) * CHUNK_SIZE
    out_offsets = tokens[:, None] * CHUNK_SIZE + tokens[None, :]
    p = tl.dot(q, k.T) * gamma
    tl.store(p_ptr + out_start + out_offsets, p.to(p_ptr.dtype.element_ty), mask=exists[:, None])
    lower = tl.dot(k, k.T) * gamma * -beta[:, None]
    t = _invert(lower, LOG2_CHUNK_SIZE, SOLVE_DTYPE) * beta[None, :]
    tl.store(t_ptr + out_start + out_offsets, t.to(t_ptr.dtype.element_ty), mask=exists[:, None])


@jit
def _delta_chunk_scan_kernel(
    q_tiles: tl.tensor_descriptor,  # [rows, key heads * KEY_DIM]
    k_tiles: tl.tensor_descriptor,  # likewise
    v_tiles: tl.tensor_descriptor,  # [rows, NUM_HEADS * VALUE_DIM]
    t_tiles: tl.tensor_descriptor,  # [NUM_HEADS * rows, C]
    p_tiles: tl.tensor_descriptor,  # likewise
    decay_tiles: tl.tensor_descriptor,  # [chunks * NUM_HEADS * 2, C]
    decays_ptr: tl.tensor,  # the same memory
    bounds_ptr: tl.tensor,  # [documents + 1] int64
    out_ptr: tl.tensor,  # shaped like v
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program computes BLOCK_V output dimensions of one head, for a whole document.

    It works on the transposes of S, U and O. Each is then the left operand of the next matmul, which tensor cores read
    from registers, and every right operand is a tile that can be loaded ahead.

    A last chunk's tiles reach into the next document. T and P give those rows a weight of zero.
    """
    VALUE_WIDTH: tl.constexpr = NUM_HEADS * VALUE_DIM
    document = tl.program_id(0) // (VALUE_WIDTH // BLOCK_V)
    value_col = tl.program_id(0) % (VALUE_WIDTH // BLOCK_V) * BLOCK_V
    head = value_col // VALUE_DIM
    key_col = head // GROUP_SIZE * KEY_DIM
    start = tl.load(bounds_ptr + document).to(tl.int32)
    end = tl.load(bounds_ptr + document + 1).to(tl.int32)
    tokens = tl.arange(0, CHUNK_SIZE)[:, None]
    out_offsets = tokens * VALUE_WIDTH + value_col + tl.arange(0, BLOCK_V)[None, :]
    dtype = out_ptr.dtype.element_ty

    state = tl.zeros([BLOCK_V, KEY_DIM], tl.float32)
    for index in tl.range(tl.cdiv(end - start, CHUNK_SIZE), num_stages=NUM_STAGES):
        row = start + index * CHUNK_SIZE
        q = q_tiles.load([row, key_col])
        k = k_tiles.load([row, key_col])
        v = v_tiles.load([row, value_col])
        t = t_tiles.load([head * num_rows + row, 0])
        p = p_tiles.load([head * num_rows + row, 0])
        decay_row = ((row // CHUNK_SIZE + document) * NUM_HEADS + head) * 2
        from_start = decay_tiles.load([decay_row, 0])
        to_end = decay_tiles.load([decay_row + 1, 0])
        chunk_decay = tl.load(decays_ptr + decay_row.to(tl.int64) * CHUNK_SIZE + CHUNK_SIZE - 1)

        rounded_state = state.to(dtype)
        recalled = tl.dot(rounded_state, k.T)
        out = tl.dot(rounded_state, q.T)
        u = tl.dot(v.T, t.T)
        u = tl.dot((recalled * -from_start).to(dtype), t.T, u)
        out = tl.dot(u.to(dtype), p.T, out * from_start) * KEY_DIM**-0.5
        state = tl.dot((u * to_end).to(dtype), k, state * chunk_decay)
        tl.store(out_ptr + tl.cast(row, tl.int64) * VALUE_WIDTH + out_offsets, out.to(dtype).T, mask=tokens < end - row)


def _head_sizes(key: Tensor, num_heads: int) -> dict[str, int]:
    """The constants that both kernels take."""
    _, num_key_heads, key_dim = key.shape
    return {"NUM_HEADS": num_heads, "GROUP_SIZE": num_heads // num_key_heads, "KEY_DIM": key_dim}


def _solve(query: Tensor, key: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor) -> _Solved:
    """Launch the first kernel."""
    num_rows, num_heads = decay.shape
    num_documents = len(bounds) - 1
    num_chunks = num_rows // _CHUNK_SIZE + num_documents  # see `_locate_chunk`
    solved = _Solved(
        t=key.new_empty(num_heads * num_rows, _CHUNK_SIZE),
        p=key.new_empty(num_heads * num_rows, _CHUNK_SIZE),
        decays=decay.new_empty(num_chunks * num_heads * 2, _CHUNK_SIZE),
    )
    # With unit keys no entry of the inverse exceeds 1. So fp16 has the range, and three more bits than bf16.
    solve_dtype = tl.float16
    if key.dtype == torch.float32:
        solve_dtype = tl.float32
    _delta_chunk_solve_kernel[(num_chunks * num_heads,)](
        query,
        key,
        decay,
        beta,
        bounds,
        *solved,
        num_rows,
        num_documents,
        **_head_sizes(key, num_heads),
        LOG2_CHUNK_SIZE=_LOG2_CHUNK_SIZE,
        SOLVE_DTYPE=solve_dtype,
        num_warps=4,
        maxnreg=_SOLVE_REGISTERS,
    )
    return solved


def _scan_tiling(value: Tensor, num_documents: int) -> ScanTiling:
    """Choose the second kernel's launch configuration. On Hopper, a multiprocessor has room for one program."""
    _, num_heads, value_dim = value.shape
    gpu = tiles.describe_gpu(value.device)
    if not gpu.is_hopper:
        return ScanTiling(min(value_dim, 64), num_warps=4, num_stages=2)
    halves_run_at_once = 2 * num_documents * num_heads <= gpu.num_multiprocessors
    if value_dim < 128 or halves_run_at_once:
        return ScanTiling(min(value_dim, 64), num_warps=4, num_stages=3)
    return ScanTiling(128, num_warps=8, num_stages=3)


def _scan(query: Tensor, key: Tensor, value: Tensor, solved: _Solved, bounds: Tensor) -> Tensor:
    """Launch the second kernel."""
    num_rows, num_heads, value_dim = value.shape
    key_dim = key.shape[2]
    num_documents = len(bounds) - 1
    tiling = _scan_tiling(value, num_documents)
    out = torch.empty_like(value)
    _delta_chunk_scan_kernel[(num_documents * num_heads * value_dim // tiling.block_v,)](
        tiles_of(query.flatten(1), _CHUNK_SIZE, key_dim),
        tiles_of(key.flatten(1), _CHUNK_SIZE, key_dim),
        tiles_of(value.flatten(1), _CHUNK_SIZE, tiling.block_v),
        tiles_of(solved.t, _CHUNK_SIZE, _CHUNK_SIZE),
        tiles_of(solved.p, _CHUNK_SIZE, _CHUNK_SIZE),
        tiles_of(solved.decays, 1, _CHUNK_SIZE),
        solved.decays,
        bounds,
        out,
        num_rows,
        **_head_sizes(key, num_heads),
        VALUE_DIM=value_dim,
        CHUNK_SIZE=_CHUNK_SIZE,
        BLOCK_V=tiling.block_v,
        NUM_STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
    )
    return out


def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor
) -> Tensor:
    """Compute `delta.delta_rule` from contiguous tensors. `bounds` is [documents + 1] int64, on their device."""
    solved = _solve(query, key, decay, beta, bounds)
    return _scan(query, key, value, solved, bounds)
