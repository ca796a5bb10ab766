"""Each kernel that works row by row, against a plain version in float64, in values and gradients."""

import pytest
import torch
import torch.nn.functional as F

from draftline.kernels.adamw import Update, adamw, sum_squares
from draftline.kernels.convolution import convolve, convolve_backward
from draftline.kernels.gates import gated
from draftline.kernels.linear import linear_backward, matmul
from draftline.kernels.norm import add_norm, norm_backward
from draftline.kernels.rope import Rotation, norm_rope, norm_rope_backward
from draftline.kernels.rows import quantise, transpose
from draftline.kernels.swiglu import swiglu, swiglu_backward
from tests.helpers import error

FP8_ERROR = 0.04  # one rounding leaves about 2.7%


@pytest.fixture(params=["fp32", "bf16", "fp8"])
def form(request, device):
    """dtype, whether the result is quantised, and the error allowed."""
    if request.param == "bf16" and device.type == "cpu":
        pytest.skip("the interpreter has no bf16 arithmetic")
    dtype = torch.float32 if request.param == "fp32" or device.type == "cpu" else torch.bfloat16
    return dtype, request.param == "fp8", {"fp32": 1e-5, "bf16": 5e-3, "fp8": FP8_ERROR}[request.param]


def rms(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def leaves(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def test_each_row_gets_its_own_power_of_two_and_a_row_of_zeros_stays_zero(device):
    matrix = torch.randn(5, 83, device=device) * torch.tensor([1e-9, 1, 3e4, 0, 0.3], device=device)[:, None]
    rows = quantise(matrix)
    assert torch.equal(rows.scales.log2(), rows.scales.log2().round())
    assert not rows.widen()[3].any()
    for row in (0, 1, 2, 4):
        assert error(rows.widen()[row], matrix[row]) < FP8_ERROR
        assert 224 <= rows.values[row].float().abs().max() <= 448


def test_transposing_rescales_without_rounding_again(device):
    matrix = (1 + torch.rand(144, 272, device=device)) * 2.0 ** torch.randint(8, (144, 1), device=device)
    rows = quantise(matrix)
    assert torch.equal(transpose(*rows).widen(), rows.widen().T)
    assert torch.equal(transpose(rows.values, None).widen(), rows.values.float().T)


def test_three_matmuls(device, form):
    dtype, fp8, allowed = form
    x, weight, gradient = (torch.randn(shape, device=device).to(dtype) for shape in ((48, 80), (112, 80), (48, 112)))
    gradient *= torch.logspace(-2, 0, 48, device=device)[:, None]
    gradient[7] = 0  # a masked row
    total = torch.ones(112, 80, device=device)
    rows, matrix = quantise(x, fp8), quantise(weight, fp8)
    grad_x = linear_backward(quantise(gradient, fp8), rows, matrix, total, dtype)
    assert error(matmul(rows, matrix, dtype), x.double() @ weight.double().T) < 1.5 * allowed
    assert error(grad_x, gradient.double() @ weight.double()) < 1.5 * allowed
    assert error(total - 1, gradient.double().T @ x.double()) < 1.5 * allowed


def test_residual_and_norm(device, form, monkeypatch):
    dtype, fp8, allowed = form
    monkeypatch.setattr("draftline.kernels.norm.MAX_PROGRAMS", 3)
    x, update, gradient, passing = torch.randn(4, 7, 83, device=device).to(dtype)
    weight, wide = (1 + torch.randn(83, device=device)).to(dtype), torch.zeros(7, 200, device=device, dtype=dtype)
    total, normed = add_norm(x, update, weight, 1e-6, fp8, out=wide[:, 100:183])
    assert torch.equal(wide[:, 100:183], x + update) and not wide[:, :100].any() and not wide[:, 183:].any()
    hidden, weight64 = leaves(total, weight)
    wanted = rms(hidden, weight64)
    assert error(normed.widen(), wanted) < allowed
    assert error(add_norm(total, None, weight, 1e-6, fp8)[1].widen(), wanted) < allowed

    wanted.backward(gradient.double())
    grad_weight = torch.ones(83, device=device)
    grad_hidden, rows = norm_backward(gradient, total.contiguous(), weight, 1e-6, grad_weight, passing, fp8)
    assert error(grad_hidden, hidden.grad + passing) < min(allowed, 5e-3)
    assert error(rows.widen(), hidden.grad + passing) < allowed
    assert error(grad_weight - 1, weight64.grad) < 1e-5


@pytest.mark.parametrize("width", [64, 83, 136])
def test_swiglu(device, form, width):
    dtype, fp8, allowed = form
    gate_up, gradient = (3 * torch.randn(5, size, device=device).to(dtype) for size in (2 * width, width))
    (leaf,) = leaves(gate_up)
    wanted = F.silu(leaf[:, :width]) * leaf[:, width:]
    wanted.backward(gradient.double())
    assert error(swiglu(gate_up, fp8).widen(), wanted) < allowed
    assert error(swiglu_backward(gradient, gate_up, fp8).widen(), leaf.grad) < allowed


@pytest.mark.parametrize(("num_taps", "group_size", "block_size"), [(2, 16, 4), (3, 3, 5), (4, 1, 2)])
def test_convolution(device, form, monkeypatch, num_taps, group_size, block_size):
    dtype, fp8, allowed = form
    monkeypatch.setattr("draftline.kernels.convolution.MAX_PROGRAMS", 3)
    rows, gradient = torch.randn(2, 2 * block_size, 5 * group_size, device=device).to(dtype)
    base = torch.randn(num_taps, 5 * group_size, device=device).to(dtype)
    own = torch.randn(len(rows), 2, num_taps, 5, device=device).to(dtype)[:, 1]
    x, base64, own64 = leaves(rows, base, own)
    taps = base64 + own64.repeat_interleave(group_size, 2)
    wanted = torch.stack(
        [sum(taps[j, t] * x[j - t] for t in range(num_taps) if t <= j % block_size) for j in range(len(rows))]
    )
    assert error(convolve(rows, base, own, block_size, fp8).widen(), wanted) < allowed

    wanted.backward(gradient.double())
    grad_base, grad_own = torch.ones(base.shape, device=device), own.new_ones(len(rows), 2, num_taps, 5)
    grad_rows = convolve_backward(gradient, rows, base, own, block_size, grad_base, grad_own[:, 1], fp8)
    assert error(grad_rows.widen(), x.grad) < allowed
    assert error(grad_base - 1, base64.grad) < 1e-5
    assert error(grad_own[:, 1], own64.grad) < min(allowed, 5e-3) and (grad_own[:, 0] == 1).all()


def turn(heads, rotation):
    half = rotation.cos.shape[1]
    pairs = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * torch.complex(*rotation)[:, None]
    return torch.cat([pairs.real, pairs.imag, heads[..., 2 * half :]], -1)


@pytest.mark.parametrize(("half", "has_norm"), [(12, True), (3, True), (12, False)])
def test_norm_with_rope(device, half, has_norm):
    heads = torch.randn(67, 3, 2, 24, device=device)[:, :, 0]  # as Qwen3.5 interleaves queries and gates
    weight = 1 + torch.randn(24, device=device) if has_norm else None
    rotation = Rotation.at(torch.arange(67, device=device), torch.rand(half, device=device), 1.1)
    wanted = turn(rms(heads.double(), weight) if has_norm else heads.double(), rotation)
    assert error(norm_rope(heads, weight, 1e-6, rotation), wanted) < 1e-5


def test_norm_with_rope_backward(device, monkeypatch):
    monkeypatch.setattr("draftline.kernels.rope.MAX_PROGRAMS", 2)
    heads, gradient = torch.randn(67, 5, 24, device=device)[:, 1:4], torch.randn(67, 3, 24, device=device)
    weight, out, grad_weight = 1 + torch.randn(24, device=device), heads.new_zeros(67, 4, 24), heads.new_ones(24)
    rotation = Rotation.at(torch.arange(67, device=device), torch.rand(12, device=device), 1.0)
    heads64, weight64 = leaves(heads, weight)
    turn(rms(heads64, weight64), rotation).backward(gradient.double())
    norm_rope_backward(gradient, heads, weight, 1e-6, rotation, grad_weight, out[:, 1:])
    assert error(out[:, 1:], heads64.grad) < 1e-5 and not out[:, 0].any()
    assert error(grad_weight - 1, weight64.grad) < 1e-5


def test_gates(device, form):
    dtype, fp8, allowed = form
    heads, gates = (
        torch.randn(5, 3, 24, device=device).to(dtype),
        torch.randn(5, 3, 2, 24, device=device).to(dtype)[:, :, 1],
    )
    weight, x, g = 1 + torch.randn(24, device=device), heads.double(), gates.double()
    assert error(gated(heads, gates, None, 1e-6, fp8).widen(), (x * g.sigmoid()).flatten(1)) < allowed
    assert error(gated(heads, gates, weight, 1e-6, fp8).widen(), (rms(x, weight) * F.silu(g)).flatten(1)) < allowed


def test_adamw_equals_pytorchs(device):
    master = torch.randn(9001, device=device)
    (reference,) = leaves(master)
    optimizer = torch.optim.AdamW([reference], lr=0.1, betas=(0.9, 0.95), weight_decay=0.3)
    mean, square, weights = torch.zeros(3, 9001, device=device)
    for number in (1, 2, 3):
        gradient = torch.randn_like(master)
        assert sum_squares(gradient).item() == pytest.approx(gradient.double().square().sum().item(), rel=1e-5)
        reference.grad = gradient.double() * number
        optimizer.step()
        adamw(master, mean, square, gradient, weights, Update(0.1, 0.3, 0.9, 0.95, number, float(number)))
        assert error(master, reference) < 1e-6
        assert torch.equal(weights, master) and not gradient.any()
