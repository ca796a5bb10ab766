"""Several copies of vLLM on one GPU, for a target so small that one copy leaves the GPU mostly idle.

vLLM's scheduler is one Python thread, which spends about as long on a token of any model. Copies take turns on the GPU.
"""

from typing import NamedTuple

from draftline.engine.model import ServedModel
from draftline.engine.vllm_arguments import (
    MEMORY_SHARE,
    WORKSPACE_SHARE,
    given_max_sequences,
    offline_batch_limits,
    sets_memory,
)
from draftline.generate.cost import AnswerWork, vllm_cost
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import count_cores

_MAX_COPIES = 4  # on all GPUs together, since one Python process makes all of their requests
_CORES_PER_COPY = 3  # its scheduler, its API server, and its part of our own work
_MAX_SEQUENCES = 512  # more would save little on the host, and take memory from the other copies


class Sharing(NamedTuple):
    """How copies share each GPU."""

    copies_per_gpu: int
    max_sequences: int  # of each copy
    cache_bytes: int  # of each copy
    memory_share: float  # that its weights and cache take

    def arguments(self) -> list[str]:
        """vLLM's flags for memory. A fixed cache skips the profiling, which the others' allocations would upset."""
        return [
            *("--kv-cache-memory-bytes", str(self.cache_bytes)),
            *("--gpu-memory-utilization", f"{self.memory_share:.3g}"),
        ]


def share_gpus(
    work: AnswerWork,
    model: ServedModel,
    device: DeviceSpec,
    precision: str | None,
    num_gpus: int,
    engine_arguments: list[str],
) -> Sharing | None:
    """As many copies as a GPU can keep busy and hold. None if that is one, or if --engine-args set the memory."""
    if not device.is_gpu or model.has_recurrent_layers or sets_memory(engine_arguments):
        return None
    default_sequences = min(_MAX_SEQUENCES, offline_batch_limits(device).max_sequences)
    max_sequences = given_max_sequences(engine_arguments) or default_sequences
    full_batch_bytes = max_sequences * model.cache_bytes(work.prompt_tokens + work.answer_tokens, precision)
    cache_bytes = int(max(full_batch_bytes, model.cache_bytes(model.max_positions or 0, precision)))
    memory_share = (model.weight_bytes(precision) + cache_bytes) / device.memory

    cost = vllm_cost(model, device, precision)
    gpu_seconds = cost.device_seconds(max_sequences, work.mean_context)
    copies_per_gpu = min(
        int(cost.host_seconds(max_sequences) / gpu_seconds),
        int(MEMORY_SHARE / (memory_share + WORKSPACE_SHARE)),
        work.num_answers // (num_gpus * max_sequences),
        count_cores() // (num_gpus * _CORES_PER_COPY),
        _MAX_COPIES // num_gpus,
    )
    if copies_per_gpu < 2:
        return None
    return Sharing(copies_per_gpu, max_sequences, cache_bytes, memory_share)
