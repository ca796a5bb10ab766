"""The device to compute on, and the number formats that go with it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from draftline.errors import InputError
from draftline.system.gpus import GPUS, DeviceSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}  # FP8 is for products only


def pick_device(kind: str | None) -> torch.device:
    """The CPU or this process's GPU. Without a `kind`, a GPU if there is one."""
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_device(device: torch.device) -> DeviceSpec:
    """Its own name, memory and number formats, with nominal speeds: an H100's if the card is not a known one."""
    if device.type != "cuda":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return DeviceSpec("this CPU", memory, {"fp32": 0.1, "bf16": 0.1}, bandwidth=2e10, link=2e9, is_gpu=False)
    own = torch.cuda.get_device_properties(device)
    known = next((card for name, card in GPUS.items() if name in own.name.lower()), None)
    like = known or replace(GPUS["h100"], link=GPUS["l40s"].link)
    least = {"fp32": (0, 0), "bf16": (8, 0), "fp8": (8, 9)}  # FP8 products with a scale for each row need Ada
    tflops = {name: rate for name, rate in like.tflops.items() if (own.major, own.minor) >= least[name]}
    return replace(like, name=own.name, memory=own.total_memory, tflops=tflops)


def usable(free: int) -> int:
    """Of `free` bytes on a GPU, those that tensors can count on. Libraries and fragments take the rest."""
    return int(0.9 * free) - (1 << 30)


def free_memory(device: torch.device) -> int | None:
    """None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on its GPU. 0 on a CPU."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0


class Stopwatch:
    """Adds up the time that a device spends on some work, without making the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._seconds = device, 0.0
        self._laps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.device.type == "cuda":
            self._laps.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
            self._laps[-1][0].record()
            yield
            self._laps[-1][1].record()
        else:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began

    def read(self) -> float:
        """Seconds so far. This does wait."""
        while self._laps:
            start, end = self._laps.pop()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds
