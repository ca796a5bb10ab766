"""The one door to `torch.compile` and CUDA graph capture, neither of which is safe to enter from two threads."""

import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Held around every call that may compile or capture. A replay does neither, and needs no lock.
LOCK = threading.RLock()


def compile_fixed(function: Function) -> Function:
    """Compile a plain function for fixed shapes.

    Dynamo keeps at most a few variants for each code object, and then gives up. Compiling a copy of the code gives each
    caller its own allowance, however many runs this process has seen.
    """
    copy = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    copy.__defaults__ = function.__defaults__
    return cast(Function, torch.compile(copy, dynamic=False, fullgraph=True))


def capture(works: Sequence[Callable[[], None]], device: torch.device) -> list[torch.cuda.CUDAGraph]:
    """A graph of each work, all in one pool of memory, so they must never run at the same time.

    The first is run once beforehand, which must compile all that any of them needs. Each must read and write
    persistent buffers only.
    """
    with LOCK, torch.cuda.device(device):
        stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            works[0]()
        for work in works:
            graphs.append(torch.cuda.CUDAGraph())
            # "thread_local" lets other threads, NCCL's watchdog among them, go on using the GPU during the capture.
            with torch.cuda.graph(graphs[-1], pool, stream, capture_error_mode="thread_local"):
                work()
        torch.cuda.current_stream().wait_stream(stream)
    return graphs


def upload(buffer: torch.Tensor, value: torch.Tensor) -> None:
    """Copy from the host into a persistent buffer, without waiting for the device."""
    buffer.copy_(value.pin_memory() if buffer.is_cuda else value, non_blocking=True)
