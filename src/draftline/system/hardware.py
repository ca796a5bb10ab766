"""The device to compute on: which one it is, its memory, and the time that it spends."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from draftline.errors import InputError
from draftline.system.gpus import GPUS, DeviceSpec

# The dtype of weights and activations at each precision. FP8 is only for the operands of matmuls.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}

_MIN_COMPUTE_CAPABILITY = {"fp32": (0, 0), "bf16": (8, 0), "fp8": (8, 9)}  # FP8 with a scale for each row needs Ada


def pick_device(kind: str | None) -> torch.device:
    """Return the CPU or this process's GPU. Without a `kind`, a GPU if there is one."""
    if kind == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was given, but PyTorch sees no GPU. Check `nvidia-smi`, or use --device cpu.")
    if kind == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def synchronize(device: torch.device) -> None:
    """Wait for this thread's queued work, so that a clock read next means something."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def count_cores() -> int:
    """Count the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_device(device: torch.device) -> DeviceSpec:
    """Return the device's own name, memory and precisions, with speeds from the table of GPUs."""
    if device.type != "cuda":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return DeviceSpec("this CPU", memory, {"fp32": 0.1, "bf16": 0.1}, bandwidth=2e10, link=2e9, is_gpu=False)
    properties = torch.cuda.get_device_properties(device)
    listed = _look_up_gpu(properties.name)
    capability = (properties.major, properties.minor)
    tflops = {name: rate for name, rate in listed.tflops.items() if capability >= _MIN_COMPUTE_CAPABILITY[name]}
    return replace(listed, name=properties.name, memory=properties.total_memory, tflops=tflops)


def _look_up_gpu(full_name: str) -> DeviceSpec:
    """A GPU that the table lacks counts as an H100 on PCIe."""
    for name, gpu in GPUS.items():
        if name in full_name.lower():
            return gpu
    return replace(GPUS["h100"], link=GPUS["l40s"].link)


def usable(free: int) -> int:
    """Return how many of `free` bytes on a GPU tensors can count on. Libraries and fragmentation take the rest."""
    return int(0.9 * free) - (1 << 30)


def free_memory(device: torch.device) -> int | None:
    """Return the free bytes of a GPU, or None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return free


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held on its GPU, or 0 on a CPU."""
    if device.type != "cuda":
        return 0
    return torch.cuda.max_memory_reserved(device)


class Stopwatch:
    """Adds up the time that a device spends on some work, without making the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds = 0.0
        self._laps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the work that is queued within the block."""
        if self.device.type == "cuda":
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._laps.append((start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began

    def read(self) -> float:
        """Return the seconds so far. This does wait for the device."""
        while self._laps:
            start, end = self._laps.pop()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds
