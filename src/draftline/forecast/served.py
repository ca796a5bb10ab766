"""What a drafter will cost when vLLM serves it, and so the acceptance length from which it gains."""

from dataclasses import replace

from draftline.config import TrainConfig
from draftline.drafter.spec import DrafterSpec
from draftline.engine.model import ServedModel
from draftline.engine.vllm_arguments import gpus_per_copy
from draftline.forecast.estimate import Cluster
from draftline.forecast.result import ServedForecast, rounded
from draftline.generate.cost import DecodingCost, vllm_cost

_CONCURRENCIES = (1, 16)
_CONTEXT_TOKENS = 512
_OTHER_LAYERS = (1, 3, 5)
_OTHER_BLOCK_SIZES = (8, 16)
# Estimates of the GPU's time in small kernels.
_SECONDS_PER_DRAFTER_LAYER = 60e-6
_SECONDS_PER_ROUND = 0.5e-3  # the context's keys and values, and rejection sampling
# What drafting adds on the host, which sets the pace for a small target. Fitted to SmolLM2 in vLLM 0.26.
_HOST_SECONDS_PER_ROUND = 1.8e-3
_HOST_SECONDS_PER_SLOT = 14e-6


def forecast_serving(
    config: TrainConfig, model: ServedModel, spec: DrafterSpec, cluster: Cluster
) -> list[ServedForecast]:
    """Forecast the planned drafter, and then those of other usual depths and block sizes."""
    if not cluster.device.is_gpu:
        return []
    precision = config.target_precision
    tensor_parallel = gpus_per_copy(model, cluster.device, precision, cluster.num_local_devices, config.tensor_parallel)
    target = vllm_cost(model, cluster.device, precision, tensor_parallel)

    shapes = [(len(spec.patterns), spec.block_size)]
    shapes += [(layers, block_size) for layers in _OTHER_LAYERS for block_size in _OTHER_BLOCK_SIZES]
    forecasts = []
    for layers, block_size in dict.fromkeys(shapes):
        shaped = replace(spec, patterns=spec.patterns[:1] * layers, block_size=block_size)
        for concurrency in _CONCURRENCIES:
            ratio = _round_seconds(target, shaped, concurrency) / target.step_seconds(concurrency, _CONTEXT_TOKENS)
            forecasts.append(ServedForecast(layers, block_size, concurrency, rounded(ratio)))
    return forecasts


def _round_seconds(target: DecodingCost, spec: DrafterSpec, concurrency: int) -> float:
    """Draft a block for each request, and verify it."""
    verifying = target.step_seconds(concurrency, _CONTEXT_TOKENS, tokens_per_sequence=spec.num_drafts + 1)
    on_device = verifying + _drafting_seconds(target, spec, concurrency) + _SECONDS_PER_ROUND
    launching = len(spec.patterns) * target.overheads.host_seconds_per_layer
    scheduling = _HOST_SECONDS_PER_ROUND + concurrency * spec.block_size * _HOST_SECONDS_PER_SLOT
    return max(on_device, target.host_seconds(concurrency) + launching + scheduling)


def _drafting_seconds(target: DecodingCost, spec: DrafterSpec, concurrency: int) -> float:
    """A roofline of the drafter's 16-bit matmuls and the target's head, plus each layer's small kernels."""
    query_width, key_width, _ = spec.qkv_sizes
    layer_width = 2 * query_width + 2 * key_width + 3 * spec.intermediate_size
    num_weights = spec.hidden_size * (len(spec.patterns) * layer_width + spec.feature_size + spec.vocab_size)
    weights_per_gpu = num_weights / target.tensor_parallel
    tflops = target.device.tflops.get("bf16") or target.device.tflops["fp32"]
    reading = 2 * weights_per_gpu / target.device.bandwidth
    multiplying = 2 * weights_per_gpu * concurrency * spec.block_size / (tflops * 1e12)
    return max(reading, multiplying) + len(spec.patterns) * _SECONDS_PER_DRAFTER_LAYER
