"""Muon's direction: a stack of matrices, each brought near its closest orthogonal matrix."""

from functools import reduce

import torch
from torch import Tensor

from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows

# Five rounds of this quintic take every singular value above a thousandth of the norm to within a third of 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5

ELEMENTS_PER_STACK = 1 << 28  # callers orthogonalise at most this many at a time, to bound the memory


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, height, width] in fp32, to the same in `dtype`. A GPU takes the whole stack in each product."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)).to(dtype)
    x = x.mT if is_tall else x
    x = _iterate(x) if x.is_cuda else torch.stack([_iterate_on_gram(one.float()) for one in x]).to(dtype)
    return x.mT if is_tall else x


def _iterate(x: Tensor) -> Tensor:
    a, b, c = _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """The same for one matrix, with less arithmetic, but only in fp32: its rounds stay among small symmetric ones."""

    def times(left: Tensor, right: Tensor) -> Tensor:  # left · rightᵀ
        return matmul(Rows(left), Rows(right), left.dtype)

    a, b, c = _COEFFICIENTS
    gram, factors = times(x, x), []
    for number in range(_ROUNDS):
        factor = times(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        factors.append(factor)
        if number < _ROUNDS - 1:
            gram = times(times(factor, gram.T), factor)
    return times(reduce(lambda earlier, later: times(later, earlier.T), factors), x.T)
