"""The Newton-Schulz iteration of the Muon optimizer (Jordan et al.), which nearly orthogonalises an update.

A matrix U S Vᵀ is scaled to a Frobenius norm of 1. Each step then applies a quintic to its singular values:

  G = X Xᵀ,  X ← a X + (b G + c G²) X

The result is near U Vᵀ, the closest orthogonal matrix.

A step multiplies X by the symmetric F = a I + b G + c G², so the next G is F G F. Several steps therefore need only
matrices of G's size, and X is multiplied once, by all their factors together. This is Gram Newton-Schulz
(dao-lab.ai/blog/2026/gram-newton-schulz). Its weakness is that rounding gives G small negative eigenvalues, which each
step multiplies by a² or more. Five steps bear that in fp32. In fp16 they overflow, so there the iteration restarts
part-way: X is brought up to date, and G is computed from it afresh.
"""

import torch
from torch import Tensor

from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows
from draftline.kernels.symmetric import symmetric_matmul

# Five steps of this quintic take every singular value above a thousandth of the norm to within a third of 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NUM_STEPS = 5
# The steps before and after the restart in fp16. On decaying spectra, (2, 3) has about three times the error, and bf16
# in place of fp16 eight times.
_STEPS_PER_RUN = (3, 2)

# Every fp16 matrix is stored times this. At a norm of 1, most elements of a large G would be subnormal. The largest sum
# in a matmul, a³ · FP16_SCALE², still fits fp16, in which PyTorch lets cuBLAS hold partial sums.
FP16_SCALE = 32.0

ELEMENTS_PER_STACK = 1 << 28  # callers orthogonalise at most this many at a time, to bound the memory


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Orthogonalise each of `matrices` [count, height, width] in fp32. The result has that shape, in `dtype`."""
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    x = (matrices / (norms + 1e-20)).to(dtype)
    is_tall = matrices.shape[1] > matrices.shape[2]
    if is_tall:  # G is smaller for the transposed matrix
        x = x.mT
    if x.is_cuda:
        for _ in range(_NUM_STEPS):
            x = _newton_schulz_step(x)
    else:
        results = [_gram_newton_schulz(matrix.float()) for matrix in x]
        x = torch.stack(results).to(dtype)
    if is_tall:
        x = x.mT
    return x


def _newton_schulz_step(x: Tensor) -> Tensor:
    """Take one step for the whole stack `x` [count, height, width], in batched matmuls."""
    a, b, c = _COEFFICIENTS
    gram = x @ x.mT
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    return torch.baddbmm(x, polynomial, x, beta=a)


def _gram_newton_schulz(x: Tensor) -> Tensor:
    """Take all steps for one fp32 matrix `x` [height, width] through its Gram matrix, with no restart."""
    a, b, c = _COEFFICIENTS
    gram = _matmul_nt(x, x)
    factors = []
    for step in range(_NUM_STEPS):
        factor = _matmul_nt(gram, gram)
        factor.mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        factors.append(factor)
        if step < _NUM_STEPS - 1:
            gram = _matmul_nt(_matmul_nt(factor, gram.T), factor)

    combined = factors[0]
    for factor in factors[1:]:
        combined = _matmul_nt(factor, combined.T)
    return _matmul_nt(combined, x.T)


def _matmul_nt(left: Tensor, right: Tensor) -> Tensor:
    """Return left · rightᵀ."""
    return matmul(Rows(left), Rows(right), left.dtype)


def orthogonalise_fp16_(x: Tensor) -> None:
    """Orthogonalise each of the contiguous fp16 matrices `x` [count, height, width] in place.

    Each comes with a Frobenius norm of `FP16_SCALE`, and its result is scaled by as much.
    """
    steps_before, steps_after = _STEPS_PER_RUN
    restarted = _take_steps(x, steps_before)
    _take_steps(restarted, steps_after, out=x)


def _take_steps(x: Tensor, num_steps: int, out: Tensor | None = None) -> Tensor:
    """Return `x` [count, height, width] after so many steps. A tall matrix is multiplied from the right."""
    is_tall = x.shape[1] > x.shape[2]
    if is_tall:
        operands = x, _combined_factors(x.mT, num_steps)
    else:
        operands = _combined_factors(x, num_steps), x
    if out is None:
        out = torch.empty_like(x)
    return out.baddbmm_(*operands, beta=0, alpha=1 / FP16_SCALE)


def _combined_factors(x: Tensor, num_steps: int) -> Tensor:
    """Return F ⋯ F [count, height, height] for so many steps from the wide matrices `x` [count, height, width].

    All these matrices are polynomials in the first G. So they commute, and every matmul's result is symmetric.
    """
    gram = _multiply(x, x)
    factor = _factor(gram)
    combined = factor
    for _ in range(num_steps - 1):
        gram = _multiply(factor, gram)
        gram = _multiply(gram, factor)
        factor = _factor(gram)
        combined = _multiply(factor, combined)
    return combined


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return the symmetric left · rightᵀ. All three are scaled by `FP16_SCALE`."""
    return symmetric_matmul(left, right, alpha=1 / FP16_SCALE)


def _factor(gram: Tensor) -> Tensor:
    """Return F = a I + b G + c G². Both F and G are scaled by `FP16_SCALE`."""
    a, b, c = _COEFFICIENTS
    return symmetric_matmul(gram, gram, alpha=c / FP16_SCALE, beta=b, gamma=a * FP16_SCALE)
