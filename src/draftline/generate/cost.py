"""How long answers take, in vLLM and in the built-in writer: a roofline of one decoding step, and of the prefill.

A step moves the weights, each sequence's keys and values and its recurrent state, and does the matmuls. The host works
at the same time, so the slower of the two sets the pace. The constants come from a few runs on Hopper
GPUs, and the host's vary with its CPU.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from draftline.engine.model import ServedModel
from draftline.engine.vllm_arguments import gpus_per_copy, offline_batch_limits, sequences_that_fit
from draftline.generate.graphed import GRAPHED_MODEL_TYPES
from draftline.system.gpus import DeviceSpec

BUILTIN_MAX_ROWS = {"cpu": 64, "cuda": 2048}

_TYPICAL_ANSWER_TOKENS = 1024
_CACHE_BANDWIDTH_SHARE = 0.8  # what attention and recurrent kernels reach
_BUILTIN_CPU_CACHE_BYTES = 2 << 30
_BUILTIN_SHARE_FOR_CACHE = 0.5  # of the GPU memory that the weights leave; prefill needs the rest
_BUILTIN_USEFUL_SHARE = 0.7  # of a batch; the rest is padding, finished rows and repeated prefill
_ALL_REDUCE_SECONDS = 15e-6


class AnswerWork(NamedTuple):
    """The answers to write. Lengths are in tokens."""

    num_answers: int
    prompt_tokens: float  # on average
    answer_tokens: float  # on average
    longest_answer: int = 0  # the last sequences run on nearly alone, up to this length

    @property
    def mean_context(self) -> float:
        """The tokens that a sequence holds in a typical step."""
        return self.prompt_tokens + self.answer_tokens / 2


class _Overheads(NamedTuple):
    """What a decoder pays beyond the arithmetic."""

    kv_passes: float  # how often a step moves each byte of keys and values
    state_passes: float  # the same for recurrent state
    expert_passes: float  # how often it moves a sequence's active weights, if it copies experts for each sequence
    activation_bytes: float  # moved for each token, layer and unit of the hidden size
    gpu_seconds_per_layer: float
    host_seconds_per_layer: float
    host_seconds_per_sequence: float


_VLLM = _Overheads(
    kv_passes=1,
    state_passes=2,
    expert_passes=0,
    activation_bytes=340,
    gpu_seconds_per_layer=25e-6,
    host_seconds_per_layer=90e-6,
    host_seconds_per_sequence=48e-6,
)
_BUILTIN = _Overheads(
    kv_passes=4,
    state_passes=60,
    expert_passes=3,
    activation_bytes=600,
    gpu_seconds_per_layer=100e-6,
    host_seconds_per_layer=650e-6,
    host_seconds_per_sequence=1e-6,
)
# The host only captures graphs, but the GPU waits meanwhile.
_BUILTIN_GRAPHED = _BUILTIN._replace(gpu_seconds_per_layer=200e-6, host_seconds_per_layer=0)


@dataclass(frozen=True)
class DecodingCost:
    """The seconds that one copy of a model takes. `vllm_cost` and `builtin_cost` make it."""

    model: ServedModel
    device: DeviceSpec
    precision: str
    overheads: _Overheads
    tensor_parallel: int = 1

    def step_seconds(self, num_sequences: float, context: float, tokens_per_sequence: int = 1) -> float:
        """One step of `num_sequences` that hold `context` tokens on average. Verifying takes several tokens each."""
        on_device = self.device_seconds(num_sequences, context, tokens_per_sequence)
        return max(on_device, self.host_seconds(num_sequences))

    def device_seconds(self, num_sequences: float, context: float, tokens_per_sequence: int = 1) -> float:
        """What the GPU spends on such a step."""
        model = self.model
        overheads = self.overheads
        state_bytes = model.state_bytes_per_sequence
        kv_bytes = model.cache_bytes(context, self.precision) - state_bytes
        state_passes = overheads.state_passes + tokens_per_sequence - 1  # the state after each draft is kept
        cache_traffic = num_sequences * (overheads.kv_passes * kv_bytes + state_passes * state_bytes)
        num_tokens = num_sequences * tokens_per_sequence
        # Near the roofline's ridge, a matmul reaches neither the bandwidth nor the peak rate.
        matmuls = math.hypot(self._weight_traffic(num_tokens) / self._bandwidth, self._arithmetic(num_tokens))
        on_device = (
            matmuls
            + cache_traffic / (_CACHE_BANDWIDTH_SHARE * self._bandwidth)
            + self._between_matmuls(num_tokens)
            + model.num_layers * overheads.gpu_seconds_per_layer
        )
        if self.tensor_parallel > 1:
            on_device += 2 * model.num_layers * _ALL_REDUCE_SECONDS
        return on_device

    def host_seconds(self, num_sequences: float) -> float:
        """What the CPU spends on a step: launching each layer's kernels, and keeping track of each sequence."""
        launching = self.model.num_layers * self.overheads.host_seconds_per_layer
        return launching + num_sequences * self.overheads.host_seconds_per_sequence

    def prefill_seconds(self, num_tokens: float) -> float:
        """Prompts of `num_tokens` in all, in large batches."""
        return self._arithmetic(num_tokens) + self._between_matmuls(num_tokens)

    def answer_seconds(self, work: AnswerWork, max_sequences: int) -> float:
        """All of `work`, with `max_sequences` at a time."""
        context = work.mean_context
        num_full_batches, num_left = divmod(work.num_answers, max_sequences)
        seconds_per_token = num_full_batches * self.step_seconds(max_sequences, context)
        if num_left:
            seconds_per_token += self.step_seconds(num_left, context)
        return work.answer_tokens * seconds_per_token + self.prefill_seconds(work.num_answers * work.prompt_tokens)

    def tail_seconds(self, work: AnswerWork) -> float:
        """The wait for the longest answer, once the others are done."""
        return max(0, work.longest_answer - work.answer_tokens) * self.step_seconds(1, work.longest_answer)

    @property
    def _bandwidth(self) -> float:
        return self.tensor_parallel * self.device.bandwidth

    def _arithmetic(self, num_tokens: float) -> float:
        rates = self.device.tflops
        tflops = rates.get(self.model.running_precision(self.precision)) or rates.get("bf16") or rates["fp32"]
        embedding = self.model.vocab_size * self.model.hidden_size
        num_in_matmuls = self.model.num_active_weights - self.model.num_embedding_weights + embedding
        return 2 * num_tokens * num_in_matmuls / (self.tensor_parallel * tflops * 1e12)

    def _between_matmuls(self, num_tokens: float) -> float:
        """Norms, activations and residuals, and the two all-reduces of a layer that is split over GPUs."""
        num_elements = num_tokens * self.model.num_layers * self.model.hidden_size
        seconds = num_elements * self.overheads.activation_bytes / self._bandwidth
        if self.tensor_parallel > 1:
            seconds += 8 * num_elements * (1 - 1 / self.tensor_parallel) / self.device.link
        return seconds

    def _weight_traffic(self, num_sequences: float) -> float:
        """The bytes of weights that a step reads. An expert is read if any sequence is routed to it."""
        model = self.model
        weight_bytes = model.weight_bytes(self.precision)
        if model.num_active_weights == model.num_weights:
            return weight_bytes
        active_share = (model.num_active_weights - model.num_embedding_weights) / model.num_weights
        touched_share = 1 - (1 - active_share) ** num_sequences
        return weight_bytes * (touched_share + self.overheads.expert_passes * num_sequences * active_share)


def typical_answer_tokens(max_new_tokens: int) -> int:
    """The length to assume of answers that are not written yet."""
    return min(max_new_tokens, _TYPICAL_ANSWER_TOKENS)


def vllm_cost(model: ServedModel, device: DeviceSpec, precision: str | None, tensor_parallel: int = 1) -> DecodingCost:
    """One copy of vLLM. `precision` is --target-precision."""
    return DecodingCost(model, device, model.running_precision(precision), _VLLM, tensor_parallel)


def builtin_cost(model: ServedModel, device: DeviceSpec, precision: str | None) -> DecodingCost:
    """One worker of the built-in writer."""
    overheads = _BUILTIN
    if device.is_gpu and model.model_type in GRAPHED_MODEL_TYPES:
        overheads = _BUILTIN_GRAPHED
    return DecodingCost(_as_loaded(model), device, builtin_precision(precision, device.is_gpu), overheads)


def vllm_seconds(
    work: AnswerWork,
    model: ServedModel,
    device: DeviceSpec,
    precision: str | None,
    num_gpus: int = 1,
    tensor_parallel: int | None = None,
    max_num_seqs: int | None = None,
    copies_per_gpu: int = 1,
) -> float:
    """The wall time of `work` in copies of vLLM on all GPUs, without their start-up."""
    tensor_parallel = gpus_per_copy(model, device, precision, num_gpus, tensor_parallel)
    num_copies = max(1, num_gpus // tensor_parallel) * copies_per_gpu
    share = work._replace(num_answers=math.ceil(work.num_answers / num_copies))
    num_tokens = work.prompt_tokens + work.answer_tokens
    num_that_fit = sequences_that_fit(model, device, precision, tensor_parallel, num_tokens=num_tokens)
    max_sequences = min(num_that_fit, max_num_seqs or offline_batch_limits(device).max_sequences)
    cost = vllm_cost(model, device, precision, tensor_parallel)
    return cost.answer_seconds(share, max_sequences) + cost.tail_seconds(work)


def builtin_seconds(
    work: AnswerWork, model: ServedModel, device: DeviceSpec, precision: str | None, num_gpus: int = 1
) -> float:
    """The wall time of `work` in the built-in writer on all GPUs. It is infinite if the weights do not fit one."""
    room = builtin_cache_room(model, device, precision)
    if room <= 0:
        return math.inf
    cost = builtin_cost(model, device, precision)
    share = work._replace(num_answers=math.ceil(work.num_answers / max(1, num_gpus)))
    num_that_fit = room / max(1.0, model.cache_bytes(work.prompt_tokens + work.answer_tokens, cost.precision))
    max_rows = max(1, min(int(num_that_fit), BUILTIN_MAX_ROWS["cuda" if device.is_gpu else "cpu"]))
    num_batches = math.ceil(share.num_answers / max_rows)
    return cost.answer_seconds(share, max_rows) / _BUILTIN_USEFUL_SHARE + num_batches * cost.tail_seconds(work)


def builtin_precision(precision: str | None, on_gpu: bool) -> str:
    """The precision in which the built-in writer runs under --target-precision. It has no FP8."""
    if precision == "fp32" or (precision is None and not on_gpu):
        return "fp32"
    return "bf16"


def builtin_cache_room(model: ServedModel, device: DeviceSpec, precision: str | None) -> int:
    """The bytes that the built-in writer gives to keys, values and recurrent state. Negative if there are none."""
    if not device.is_gpu:
        return _BUILTIN_CPU_CACHE_BYTES
    weight_bytes = _as_loaded(model).weight_bytes(builtin_precision(precision, on_gpu=True))
    return int(_BUILTIN_SHARE_FOR_CACHE * (device.memory - weight_bytes))


def _as_loaded(model: ServedModel) -> ServedModel:
    """transformers unpacks an FP8 or MXFP4 checkpoint."""
    if model.quantisation in ("fp8", "mxfp4"):
        return replace(model, quantisation=None)
    return model
