"""What kernels with large matmul tiles share: the facts about a GPU that choose a tiling, and tensor descriptors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import runs_triton

_LARGE_SHARED_MEMORY = 200_000  # bytes for each multiprocessor: more than an A100 has, less than an H100


class Gpu(NamedTuple):
    """What a launch configuration may depend on."""

    num_multiprocessors: int
    shared_memory: int  # bytes for each multiprocessor, or 0 for the interpreter, which has no limit
    is_hopper: bool  # the only kind on which tilings were timed

    @property
    def has_large_shared_memory(self) -> bool:
        """True for Hopper and for a B200, which both have the tensor memory accelerator too."""
        return self.shared_memory > _LARGE_SHARED_MEMORY


@functools.cache
def describe_gpu(device: torch.device) -> Gpu:
    """Describe `device`. Triton's interpreter counts as a small GPU."""
    if device.type != "cuda":
        return Gpu(num_multiprocessors=3, shared_memory=0, is_hopper=False)
    properties = torch.cuda.get_device_properties(device)
    is_hopper = properties.major == 9
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_multiprocessor, is_hopper)


def runs_matmul_kernels(tensor: Tensor) -> bool:
    """Whether kernels that are written for tensor cores take `tensor`. On a GPU they would round fp32."""
    if tensor.is_cuda and tensor.dtype == torch.float32:
        return False
    return runs_triton(tensor)


def tiles_of(tensor: Tensor, *tile_shape: int) -> Any:
    """Return a descriptor through which a kernel loads or stores whole tiles of `tensor`.

    From Hopper on, the tensor memory accelerator (TMA) moves them, so addresses and masks take no registers.
    Elements past an edge read as zero and are not written. Every row must start at a multiple of 16 bytes.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, list(tile_shape))
