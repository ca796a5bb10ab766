"""Triton where it can run, and the choice between a kernel and its twin.

PyTorch brings Triton along on a GPU. Without it the kernel modules still import, and only their twins run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

__all__ = ["DEVICES", "jit", "power_of_two", "runs_triton", "tl", "vjp", "warps_for"]

DEVICES = {"cuda"} if triton else set()  # tests add "cpu", where Triton's interpreter runs the kernels


def runs_triton(tensor: Tensor) -> bool:
    return tensor.device.type in DEVICES


def jit(function: Callable[..., Any]) -> Any:
    """Counts of rows change from call to call, and must not each compile a variant of their own."""
    if triton is None:
        return function
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in arguments if name.startswith("num_")])


def power_of_two(number: int) -> int:
    """The least one that is at least `number`."""
    return 1 << max(0, number - 1).bit_length()


def warps_for(elements: int) -> int:
    return min(16, max(1, power_of_two(elements) // 512))


def vjp(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, ...]:
    """The fp32 gradients of `function`'s inputs, by autograd: the twin of every backward kernel."""
    with torch.enable_grad():
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, gradient.float())
