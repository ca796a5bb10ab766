"""SwiGLU on a contiguous [rows, 2 · width] matrix of gates and ups, and its backward pass.

With s = sigmoid(g) and y = g s u:  dg = dy u s (1 + g (1 - s)),  du = dy g s.
A row stays in registers until its FP8 scale is known, as two blocks: 17,408 is 16,384 + 1,024, not 32,768.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp, warps_for
from draftline.kernels.rows import Rows, empty_rows, reference_rows, store_scale


def reference_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _blocks(width: int) -> tuple[int, int]:
    first = power_of_two(width + 1) // 2
    return first, power_of_two(width - first)


@jit
def _forward_block(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    g = tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    u = tl.load(row + WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    return g * tl.sigmoid(g) * u


@jit
def _swiglu(
    gate_up: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, FIRST: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first, second = tl.arange(0, FIRST), FIRST + tl.arange(0, SECOND)
    y1 = _forward_block(gate_up + row * 2 * WIDTH, first, WIDTH)
    y2 = _forward_block(gate_up + row * 2 * WIDTH, second, WIDTH)
    inverse = 1.0
    if scales is not None:
        inverse = store_scale(scales, row, tl.maximum(tl.max(tl.abs(y1)), tl.max(tl.abs(y2))))
    tl.store(values + row * WIDTH + first, (y1 * inverse).to(values.dtype.element_ty))
    tl.store(values + row * WIDTH + second, (y2 * inverse).to(values.dtype.element_ty), mask=second < WIDTH)


def swiglu(gate_up: Tensor, fp8: bool = False) -> Rows:
    if not runs_triton(gate_up):
        return reference_rows(reference_swiglu(gate_up.float()), gate_up.dtype, fp8)
    width = gate_up.shape[1] // 2
    out, blocks = empty_rows(gate_up, width, fp8), _blocks(width)
    _swiglu[(len(gate_up),)](gate_up, *out, width, *blocks, num_warps=warps_for(blocks[0]))
    return out


@jit
def _backward_block(gradient: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    dy = tl.load(gradient + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    g = tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    u = tl.load(row + WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    s = tl.sigmoid(g)
    return dy * u * s * (1 + g * (1 - s)), dy * g * s


@jit
def _swiglu_backward(
    gradient: tl.tensor, gate_up: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first, second = tl.arange(0, FIRST), FIRST + tl.arange(0, SECOND)
    dg1, du1 = _backward_block(gradient + row * WIDTH, gate_up + row * 2 * WIDTH, first, WIDTH)
    dg2, du2 = _backward_block(gradient + row * WIDTH, gate_up + row * 2 * WIDTH, second, WIDTH)
    inverse = 1.0
    if scales is not None:
        largest1, largest2 = tl.max(tl.maximum(tl.abs(dg1), tl.abs(du1))), tl.max(tl.maximum(tl.abs(dg2), tl.abs(du2)))
        inverse = store_scale(scales, row, tl.maximum(largest1, largest2))
    out = values + row * 2 * WIDTH
    tl.store(out + first, (dg1 * inverse).to(values.dtype.element_ty))
    tl.store(out + second, (dg2 * inverse).to(values.dtype.element_ty), mask=second < WIDTH)
    tl.store(out + WIDTH + first, (du1 * inverse).to(values.dtype.element_ty))
    tl.store(out + WIDTH + second, (du2 * inverse).to(values.dtype.element_ty), mask=second < WIDTH)


def swiglu_backward(gradient: Tensor, gate_up: Tensor, fp8: bool = False) -> Rows:
    if not runs_triton(gate_up):
        return reference_rows(vjp(reference_swiglu, (gate_up,), gradient)[0], gate_up.dtype, fp8)
    width = gradient.shape[1]
    out, blocks = empty_rows(gate_up, 2 * width, fp8), _blocks(width)
    _swiglu_backward[(len(gate_up),)](gradient, gate_up, *out, width, *blocks, num_warps=warps_for(blocks[0]))
    return out
