"""Clocks, profiles and reports that the benchmarks share."""

import gc
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# A kernel belongs to the first kind that lists a part of its name.
_KINDS = {
    "matmuls": ("nvjet", "gemm", "cutlass", "cublas", "_matmul_kernel", "_gate_up_kernel", "_down_kernel"),
    "attention": ("span_attention", "flex", "flash", "fmha", "sdpa"),
    "delta rule": ("chunk_", "_short_conv", "_delta_gates"),
    "softmax": ("_cross_entropy_kernel", "_distil"),
    "quantising": ("_quantise", "_transpose"),
    "norms and activations": ("_norm", "_swiglu", "_gated"),
}


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(*parts: Callable[[], object], repeats: int = 10, warm_up: int = 3) -> list[float]:
    """The median time of each part, the parts being run in turn, as they are in training."""
    rounds = []
    for _ in range(warm_up + repeats):
        marks = [now()]
        for part in parts:
            part()
            marks.append(now())
        rounds.append([end - start for start, end in pairwise(marks)])
    return [round(1000 * statistics.median(times), 2) for times in zip(*rounds[warm_up:], strict=True)]


def profile(work: Callable[[], object]) -> dict[str, dict[str, float]]:
    """Milliseconds on the GPU by kind of kernel, and for the costliest kernels by name."""
    if DEVICE.type != "cuda":
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        now()
    kinds: Counter[str] = Counter()
    kernels: Counter[str] = Counter()
    for event in profiler.key_averages():
        kind = next((kind for kind, words in _KINDS.items() if any(word in event.key for word in words)), "other")
        kinds[kind] += event.device_time_total
        kernels[event.key[:160]] += event.device_time_total
    tables = {"kinds": kinds.most_common(), "kernels": kernels.most_common(24)}
    return {name: {key: round(total / 1000, 2) for key, total in table} for name, table in tables.items()}


def start_afresh() -> None:
    """Free what the last measurement left, and forget its peak."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float:
    return round(torch.cuda.max_memory_allocated() / 2**30, 2) if DEVICE.type == "cuda" else 0.0


def report(results: dict[str, Any], path: Path | None) -> None:
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    wanted = ("torch", "triton", "transformers", "fla-core", "specforge", "liger-kernel", "speculators")
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    text = json.dumps(
        {"card": card, "versions": {n: installed[n] for n in wanted if n in installed}, **results}, indent=1
    )
    print(text)
    if path:
        path.write_text(text + "\n")
