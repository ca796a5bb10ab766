"""The Newton-Schulz iteration of the Muon optimizer (Jordan et al.), which nearly orthogonalises an update.

A matrix U S Vᵀ is scaled to a Frobenius norm of 1. Each step then applies a quintic to its singular values:

  G = X Xᵀ,  X ← a X + (b G + c G²) X

The result is near U Vᵀ, the closest orthogonal matrix.
"""

import torch
from torch import Tensor

from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows

# Five steps of this quintic take every singular value above a thousandth of the norm to within a third of 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NUM_STEPS = 5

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
    """Take all steps for one matrix `x` [height, width], with less arithmetic. It is accurate only in fp32.

    A step multiplies X by the symmetric F = a I + b G + c G², so the next G is F G F. The steps therefore need only
    [height, height] matrices, and X is multiplied once, by all the factors together.
    """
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
