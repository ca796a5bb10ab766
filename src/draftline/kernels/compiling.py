"""The one door to `torch.compile` and CUDA graph capture, neither of which is safe to enter from two threads."""

import threading
import types
from collections.abc import Callable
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


def capture(work: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Run `work` once to compile it, and record it. `work` must read and write persistent buffers only."""
    with LOCK, torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        # "thread_local" lets other threads, NCCL's watchdog among them, go on using the GPU during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
        torch.cuda.current_stream().wait_stream(stream)
    return graph
