"""The fused Muon update and its symmetric matmul, against the plain iteration in float64."""

import pytest
import torch

from draftline.kernels import symmetric
from draftline.kernels.muon import FP16_SCALE, orthogonalise_fp16_
from draftline.kernels.muon_update import Stack, muon
from tests.helpers import error

with_kernels = pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def plain_newton_schulz(matrices):
    x = matrices.double()
    x = x / torch.linalg.matrix_norm(x, keepdim=True)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def orthogonalised_in_fp16(matrices):
    x = (matrices * FP16_SCALE / torch.linalg.matrix_norm(matrices, keepdim=True)).half()
    orthogonalise_fp16_(x)
    return x.float() / FP16_SCALE


def with_singular_values(values, width):
    """One random matrix [1, len(values), width]."""
    left = torch.linalg.qr(torch.randn(len(values), len(values), device=values.device)).Q
    right = torch.linalg.qr(torch.randn(width, len(values), device=values.device)).Q
    return ((left * values) @ right.T).contiguous()[None]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_symmetric_matmul_fills_both_triangles_of_a_ragged_size(device, is_transposed, monkeypatch):
    monkeypatch.setattr(symmetric, "_tiling", lambda *arguments: symmetric.Tiling(32, 64, 32, 4, 2))
    left = torch.randn(2, 136, 40, device=device).half()
    if is_transposed:
        left = left.mT.contiguous().mT
    out = symmetric.symmetric_matmul(left, 2 * left, alpha=0.25)
    assert error(out, 0.5 * left.double() @ left.double().mT) < 5e-4


def test_symmetric_matmul_adds_the_polynomials_other_terms(device):
    noise = torch.randn(2, 72, 72, device=device)
    gram = (noise + noise.mT).half()
    out = symmetric.symmetric_matmul(gram, gram, alpha=0.1, beta=-3.0, gamma=7.0)
    wanted = 0.1 * gram.double() @ gram.double() - 3 * gram.double() + 7 * torch.eye(72, device=device)
    assert error(out, wanted) < 5e-4


@pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("values", "allowed"),
    [
        pytest.param(1 / torch.arange(1, 257), 0.007, id="power law"),
        pytest.param(torch.logspace(0, -6, 256), 0.015, id="six decades"),
        pytest.param((torch.arange(256) < 8).float(), 0.05, id="rank 8"),
    ],
)
def test_fp16_stays_accurate_where_the_gram_matrix_is_nearly_singular(device, values, allowed):
    """Without the restart, each of these overflows."""
    matrices = with_singular_values(values.to(device), 640)
    assert error(orthogonalised_in_fp16(matrices), plain_newton_schulz(matrices)) < allowed


@pytest.mark.gpu
@pytest.mark.parametrize("is_tall", [False, True])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_fp16_is_accurate_at_a_large_size(is_tall, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(symmetric, "_runs_kernel", lambda tensor: False)
    matrices = with_singular_values(1 / torch.arange(1, 2185, device="cuda"), 4104)
    if is_tall:
        matrices = matrices.mT.contiguous()
    assert error(orthogonalised_in_fp16(matrices), plain_newton_schulz(matrices)) < 0.015


@with_kernels
@pytest.mark.parametrize("shape", [(24, 88), (88, 24)])
def test_the_fused_update_follows_the_formula_for_each_matrix(device, shape):
    """The matrices' norms lie far apart, and beyond the range of fp16. The last has no gradient at all."""
    sizes = torch.tensor([1e-9, 1, 1e6, 0], device=device).view(2, 2, 1, 1)
    master, momentum, gradient = torch.randn(3, 2, 2, *shape, device=device)
    stack = Stack(master.clone(), momentum * sizes, gradient * sizes, torch.zeros_like(master).bfloat16())
    wanted_momentum = 0.8 * stack.momentum + 0.5 * stack.gradient
    wanted_directions = plain_newton_schulz(0.5 * stack.gradient + 0.8 * wanted_momentum).nan_to_num()

    muon(stack, torch.tensor([0.5, 0.9, -0.1], device=device), 0.8)

    directions = (stack.master - 0.9 * master) / (-0.1 * 88**0.5)
    assert error(directions, wanted_directions) < 0.004  # bf16 gives 0.02
    assert error(stack.momentum, wanted_momentum) < 1e-6
    assert error(stack.weights, stack.master) < 0.005
    assert not stack.gradient.any()
