"""The optional Triton import, the choice between a kernel and its reference, and helpers for launching kernels.

PyTorch brings Triton along on a GPU. Without it the kernel modules still import, and only their references run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None
    tl = None

__all__ = ["DEVICES", "cdiv", "jit", "power_of_two", "runs_triton", "tl", "vjp", "warps_for"]

# The device types on which Triton kernels run. Tests add "cpu", where Triton's interpreter runs them.
DEVICES = {"cuda"} if triton else set()

_ELEMENTS_PER_WARP = 512
_MAX_WARPS = 16


def runs_triton(tensor: Tensor) -> bool:
    """Whether operations on `tensor` use their Triton kernels rather than their references."""
    return tensor.device.type in DEVICES


def jit(function: Callable[..., Any]) -> Any:
    """Apply `triton.jit`, without specialising on the parameters whose names start with `num_`.

    Triton compiles a variant for an integer argument that is 1 or a multiple of 16. That lets it vectorise loads by
    strides and sizes, but counts of rows change from call to call, and must not each compile a variant of their own.
    So renaming a parameter to or from `num_...` changes the compiled code.
    """
    if triton is None:
        return function
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    counts = [name for name in parameters if name.startswith("num_")]
    return triton.jit(function, do_not_specialize=counts)


def cdiv(numerator: int, denominator: int) -> int:
    """Divide, rounding up."""
    return (numerator + denominator - 1) // denominator


def power_of_two(number: int) -> int:
    """Return the smallest power of two that is at least `number`."""
    return 1 << max(0, number - 1).bit_length()


def warps_for(elements: int) -> int:
    """Return `num_warps` for a program that holds this many elements."""
    num_warps = power_of_two(elements) // _ELEMENTS_PER_WARP
    return min(_MAX_WARPS, max(1, num_warps))


def vjp(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, ...]:
    """Return the fp32 gradients of `function`'s inputs, given the `gradient` of its output.

    This vector-Jacobian product, by autograd, is the reference of every backward kernel.
    """
    with torch.enable_grad():
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return torch.autograd.grad(output, leaves, gradient.float())
