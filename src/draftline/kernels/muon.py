"""Muon's direction: a stack of matrices, each brought near its closest orthogonal matrix."""

import torch
from torch import Tensor

from draftline.kernels.linear import product
from draftline.kernels.rows import Rows

# Five rounds of this quintic take every singular value above a thousandth of the norm to within a third of 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, height, width] in fp32, to the same in `dtype`. A GPU takes the whole stack in each product."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)).to(dtype)
    x = x.mT if is_tall else x
    a, b, c = _COEFFICIENTS
    for _ in range(_ROUNDS):
        if x.is_cuda:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        else:
            gram = _each(x, x)
            x = a * x + _each(b * gram + c * _each(gram, gram), x.mT)
    return x.mT if is_tall else x


def _each(left: Tensor, right: Tensor) -> Tensor:
    """left · rightᵀ, one matrix at a time, which on a CPU reaches the faster library."""
    return torch.stack([product(Rows(one), Rows(other), one.dtype) for one, other in zip(left, right, strict=True)])
