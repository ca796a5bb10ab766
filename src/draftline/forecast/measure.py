"""A few seconds' measurement of how fast a device multiplies matrices and copies memory."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from draftline.kernels.linear import matmul
from draftline.kernels.rows import FP8, Rows
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import DTYPES, describe_device, synchronize

_MATMUL_SHAPE = {"cuda": (8192, 5120, 17408), "cpu": (512, 1024, 1024)}  # M, K and N
_BYTES_COPIED = {"cuda": 1 << 29, "cpu": 1 << 26}
_SECONDS = {"cuda": 0.5, "cpu": 0.1}  # a GPU takes about as long to settle at its power limit
_CALLS_BETWEEN_SYNCS = {"cuda": 8, "cpu": 1}


def measure_device(device: torch.device) -> DeviceSpec:
    """Describe the device, with its measured speeds in place of the table's."""
    nominal = describe_device(device)
    tflops = {precision: _measure_tflops(device, precision) for precision in nominal.tflops}
    return replace(nominal, tflops=tflops, bandwidth=_measure_bandwidth(device))


def _measure_tflops(device: torch.device, precision: str) -> float:
    m, k, n = _MATMUL_SHAPE[device.type]
    left = _random_operand(m, k, device, precision)
    right = _random_operand(n, k, device, precision)
    seconds = _seconds_per_call(partial(matmul, left, right, DTYPES[precision]), device)
    return float(f"{2 * m * k * n / seconds / 1e12:.3g}")


def _random_operand(height: int, width: int, device: torch.device, precision: str) -> Rows:
    values = torch.randn(height, width, device=device, dtype=DTYPES[precision])
    if precision == "fp8":
        return Rows(values.to(FP8), torch.ones((), device=device))
    return Rows(values)


def _measure_bandwidth(device: torch.device) -> float:
    source = torch.ones(_BYTES_COPIED[device.type] // 4, device=device)
    seconds = _seconds_per_call(partial(torch.neg, source, out=torch.empty_like(source)), device)
    return 2 * source.nbytes / seconds


def _seconds_per_call(work: Callable[[], object], device: torch.device) -> float:
    """Time `work` for two stretches, of which the first only warms up."""
    for _ in range(2):
        began = time.perf_counter()
        num_calls = 0
        while time.perf_counter() - began < _SECONDS[device.type]:
            for _ in range(_CALLS_BETWEEN_SYNCS[device.type]):
                work()
                num_calls += 1
            synchronize(device)
    return (time.perf_counter() - began) / num_calls
