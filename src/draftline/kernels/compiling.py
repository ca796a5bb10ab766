"""Wrappers for `torch.compile` and CUDA graph capture, neither of which is safe to enter from two threads.

All compilation and capture in the project goes through this module.
"""

import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Held around every call that may compile or capture. A replay does neither, and needs no lock.
LOCK = threading.RLock()


def compile_fixed(function: Function) -> Function:
    """Compile a plain function, one without a closure, for fixed shapes.

    Dynamo keeps at most a few variants for each code object, and then gives up. Compiling a copy of the code gives each
    caller its own allowance, however many runs this process has seen.
    """
    code_copy = function.__code__.replace()
    function_copy = types.FunctionType(code_copy, function.__globals__, function.__name__)
    function_copy.__defaults__ = function.__defaults__
    compiled = torch.compile(function_copy, dynamic=False, fullgraph=True)
    return cast(Function, compiled)


def capture(works: Sequence[Callable[[], None]], device: torch.device) -> list[torch.cuda.CUDAGraph]:
    """Capture a CUDA graph of each function in `works`.

    The graphs share one memory pool, so they must never run at the same time. The first function is run once as a
    warm-up, which must compile all that any of them needs. Each must read and write persistent buffers only.
    """
    graphs = []
    with LOCK, torch.cuda.device(device):
        stream = torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            works[0]()
        for work in works:
            graph = torch.cuda.CUDAGraph()
            # "thread_local" lets other threads, NCCL's watchdog among them, go on using the GPU during the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
            graphs.append(graph)
        torch.cuda.current_stream().wait_stream(stream)
    return graphs


def upload(buffer: torch.Tensor, value: torch.Tensor) -> None:
    """Copy `value` from the host into a persistent `buffer`, without waiting for the device."""
    if buffer.is_cuda:
        value = value.pin_memory()
    buffer.copy_(value, non_blocking=True)
