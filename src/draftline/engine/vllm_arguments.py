"""The flags that any `vllm serve` of a target needs, and how many GPUs and sequences a copy of it takes.

`precision` is `--target-precision` throughout: "fp32", "bf16", "fp8", or None for the checkpoint's own.
"""

import argparse
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from draftline.engine.model import ServedModel
from draftline.errors import InputError
from draftline.system.gpus import DeviceSpec

MEMORY_SHARE = 0.9  # for --gpu-memory-utilization; it leaves room for the CUDA contexts of our own processes
WORKSPACE_SHARE = 0.08  # of a GPU, for activations, logits and CUDA graphs

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp8": "bfloat16"}
_MIN_CACHE_SHARE = 0.15  # of a copy's GPUs; with less, too few sequences run at a time
_LARGE_GPU_BYTES = 70 << 30
_BLOCK_TOKENS = 16


class BatchLimits(NamedTuple):
    """The values of --max-num-seqs and --max-num-batched-tokens."""

    max_sequences: int
    max_tokens: int


def model_arguments(model: ServedModel, precision: str | None, tensor_parallel: int = 1) -> list[str]:
    """The arguments after `vllm serve` that load this model as we run it, beginning with its name.

    An adapter is refused if vLLM would not apply it, and is applied only to requests for `model.request_name`.
    """
    arguments = [model.name]
    if precision:
        arguments += ["--dtype", _DTYPES[precision]]
    if precision == "fp8" and not model.quantisation:
        arguments += ["--quantization", "fp8_per_channel"]  # scales for each row and token, as in our own FP8
    if model.trust_remote_code:
        arguments.append("--trust-remote-code")
    if model.has_vision_tower:
        arguments.append("--language-model-only")
    if model.adapter:
        model.adapter.check(precision)
        arguments += model.adapter.arguments()
    if tensor_parallel > 1:
        arguments += ["--tensor-parallel-size", str(tensor_parallel)]
    # Otherwise generation_config.json fills in what a request omits, and a penalty changes even greedy text.
    return [*arguments, "--generation-config", "vllm"]


def offline_batch_limits(device: DeviceSpec) -> BatchLimits:
    """The limits that vLLM's offline API chooses on this GPU. Its server's favour latency."""
    if device.memory >= _LARGE_GPU_BYTES and "a100" not in device.name.lower():
        return BatchLimits(max_sequences=1024, max_tokens=16384)
    return BatchLimits(max_sequences=256, max_tokens=8192)


def cache_room(model: ServedModel, device: DeviceSpec, precision: str | None, tensor_parallel: int = 1) -> int:
    """About how many bytes one copy has for keys, values and recurrent state. Negative if the weights do not fit."""
    usable = (MEMORY_SHARE - WORKSPACE_SHARE) * device.memory * tensor_parallel
    return int(usable) - model.weight_bytes(precision)


def sequences_that_fit(
    model: ServedModel,
    device: DeviceSpec,
    precision: str | None,
    tensor_parallel: int = 1,
    *,
    num_tokens: float,
    num_draft_tokens: int = 0,
    drafter_bytes: int = 0,
) -> int:
    """About how many sequences of `num_tokens` one copy can hold, and at least 1.

    A target with recurrent layers does not start if --max-num-seqs is far above this. Each drafted token costs a
    sequence one more recurrent state.
    """
    room = cache_room(model, device, precision, tensor_parallel) - drafter_bytes
    block_size = _tokens_per_block(model)
    sequence_bytes = model.cache_bytes(block_size * math.ceil(num_tokens / block_size), precision)
    sequence_bytes += num_draft_tokens * model.state_bytes_per_sequence
    return max(1, int(room / max(1.0, sequence_bytes)))


def round_to_graph_size(num_sequences: int) -> int:
    """The largest batch within `num_sequences` for which vLLM captures a CUDA graph.

    It captures none above --max-num-seqs, so with a limit between two sizes, a full batch would have no graph.
    """
    if num_sequences < 8:
        return 1 << (num_sequences.bit_length() - 1)
    stride = 8 if num_sequences < 256 else 16
    return num_sequences - num_sequences % stride


def _tokens_per_block(model: ServedModel) -> float:
    """Beside recurrent layers, vLLM makes a block of one layer's keys and values as large as one layer's state."""
    if not model.state_bytes_per_sequence or not model.kv_bytes_per_token:
        return _BLOCK_TOKENS
    state_bytes_per_layer = model.state_bytes_per_sequence / model.num_recurrent_layers
    kv_bytes_per_layer = model.kv_bytes_per_token / (model.num_layers - model.num_recurrent_layers)
    return state_bytes_per_layer / kv_bytes_per_layer


def gpus_per_copy(
    model: ServedModel, device: DeviceSpec, precision: str | None, num_gpus: int, given: int | None = None
) -> int:
    """`given`, which is --tensor-parallel, or else the fewest GPUs that leave a useful cache, or else the most."""
    if given is None:
        counts = usual_splits(model, num_gpus)
        for count in counts:
            if cache_room(model, device, precision, count) >= _MIN_CACHE_SHARE * count * device.memory:
                return count
        return counts[-1]
    allowed = _possible_splits(model, num_gpus)
    if given not in allowed:
        raise InputError(
            f"--tensor-parallel {given} cannot be used with {num_gpus} GPUs and the {model.num_heads} heads "
            f"({model.num_kv_heads} for keys and values) of {model.name}. Choose from {', '.join(map(str, allowed))}."
        )
    return given


def usual_splits(model: ServedModel, num_gpus: int) -> list[int]:
    """The sizes of a copy that we choose from, ascending: powers of two, since these divide the other widths too."""
    return [count for count in _possible_splits(model, num_gpus) if count.bit_count() == 1]


def _possible_splits(model: ServedModel, num_gpus: int) -> list[int]:
    return [count for count in range(1, max(1, num_gpus) + 1) if _can_split(model, count)]


def _can_split(model: ServedModel, num_gpus: int) -> bool:
    """Query heads are divided among the GPUs. KV heads are divided or repeated."""
    if model.num_heads % num_gpus:
        return False
    return model.num_kv_heads % num_gpus == 0 or num_gpus % model.num_kv_heads == 0


def visible_gpus(num_gpus: int) -> list[str]:
    """The names of this process's GPUs, as a child's CUDA_VISIBLE_DEVICES takes them."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in visible.split(",")[:num_gpus]]
    return [str(index) for index in range(num_gpus)]


def gpu_sets(num_gpus: int, tensor_parallel: int) -> list[list[str] | None]:
    """The GPUs of each copy, for `running_vllm`. Without a GPU, there is one copy, which takes what it finds."""
    return divide_gpus(visible_gpus(num_gpus), tensor_parallel)


def divide_gpus(names: Sequence[str], tensor_parallel: int) -> list[list[str] | None]:
    """`gpu_sets` for only these GPUs. Those that do not make a whole copy stay idle."""
    if not names:
        return [None]
    starts = range(0, len(names) - tensor_parallel + 1, tensor_parallel)
    return [list(names[start : start + tensor_parallel]) for start in starts]


def sets_memory(engine_arguments: list[str]) -> bool:
    """Whether the user's --engine-args say how much of a GPU a copy takes."""
    flags = {argument.partition("=")[0].replace("_", "-") for argument in engine_arguments}
    return not flags.isdisjoint({"--gpu-memory-utilization", "--kv-cache-memory-bytes", "--num-gpu-blocks-override"})


def given_max_sequences(engine_arguments: list[str]) -> int | None:
    """The --max-num-seqs among the user's --engine-args. A bad value is left for vLLM to refuse."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--max-num-seqs", "--max_num_seqs", nargs="?")
    given, _ = parser.parse_known_args(engine_arguments)
    if given.max_num_seqs and given.max_num_seqs.isdecimal():
        return int(given.max_num_seqs)
    return None
