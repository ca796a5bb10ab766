"""The device to compute on, and the number formats that go with it."""

import os

import torch

from draftline.errors import InputError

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


def free_memory(device: torch.device) -> int | None:
    """Bytes that a new tensor could have, less a margin for libraries and fragments. None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return int(0.9 * torch.cuda.mem_get_info(device)[0]) - (1 << 30)


def has_fp8(device: torch.device) -> bool:
    """Products with a scale for each row need Ada, Hopper or later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
