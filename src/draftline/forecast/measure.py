"""A few seconds' measurement of how fast a device multiplies and copies."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from draftline.kernels.linear import matmul
from draftline.kernels.rows import FP8, Rows
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import DTYPES, describe_device, synchronize

_SHAPES = {"cuda": (8192, 5120, 17408), "cpu": (512, 1024, 1024)}  # rows, depth and width of a product
_BYTES_COPIED = {"cuda": 1 << 29, "cpu": 1 << 26}
_SECONDS = {"cuda": 0.5, "cpu": 0.1}  # a GPU takes about as long to settle at its power limit


def measure_device(device: torch.device) -> DeviceSpec:
    card, (rows, depth, width), tflops = describe_device(device), _SHAPES[device.type], {}
    for precision in card.tflops:
        operands = [torch.randn(size, depth, device=device, dtype=DTYPES[precision]) for size in (rows, width)]
        one = torch.ones((), device=device)
        left, right = (Rows(values.to(FP8), one) if precision == "fp8" else Rows(values) for values in operands)
        seconds = _time(partial(matmul, left, right, DTYPES[precision]), device)
        tflops[precision] = float(f"{2 * rows * depth * width / seconds / 1e12:.3g}")
    block = torch.ones(_BYTES_COPIED[device.type] // 4, device=device)
    seconds = _time(partial(torch.neg, block, out=torch.empty_like(block)), device)
    return replace(card, tflops=tflops, bandwidth=2 * block.nbytes / seconds)


def _time(work: Callable[[], object], device: torch.device) -> float:
    """Seconds for one call, from the second of two stretches."""
    for _ in range(2):
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < _SECONDS[device.type]:
            for _ in range(8 if device.type == "cuda" else 1):
                work()
                count += 1
            synchronize(device)
    return (time.perf_counter() - began) / count
