"""The whole bill of a run, stage by stage: answers, features and training."""

import math

from draftline.config import TrainConfig
from draftline.engine.model import ServedModel
from draftline.engine.vllm_arguments import cache_room, given_max_sequences, gpus_per_copy
from draftline.engine.vllm_process import find_vllm
from draftline.forecast.estimate import Cluster, Estimate
from draftline.forecast.result import AnswersForecast, StageForecast, Stages, rounded
from draftline.generate.cost import AnswerWork, builtin_seconds, vllm_seconds
from draftline.generate.sharing import share_gpus


def forecast_stages(
    config: TrainConfig, model: ServedModel, cluster: Cluster, work: AnswerWork, estimate: Estimate, steps: int
) -> Stages:
    """Price the answers in `work`, and `steps` steps of the layout of `estimate`."""
    hours = steps * estimate.step_seconds / 3600
    gpu_hours = hours * estimate.layout.size if cluster.device.is_gpu else 0
    # Answers are written before the ranks start, on the GPUs of the main rank's node.
    return Stages(
        answers=_forecast_answers(config, model, cluster, work, cluster.num_local_devices),
        features=StageForecast(rounded(gpu_hours * estimate.feature_share), rounded(hours)),
        training=StageForecast(rounded(gpu_hours * (1 - estimate.feature_share)), rounded(hours)),
    )


def _forecast_answers(
    config: TrainConfig, model: ServedModel, cluster: Cluster, work: AnswerWork, num_gpus: int
) -> AnswersForecast:
    device = cluster.device
    if not device.is_gpu:
        num_gpus = 0
    with_vllm = builtin = 0.0
    if work.num_answers:
        builtin = builtin_seconds(work, model, device, config.target_precision, num_gpus)
        with_vllm = _vllm_seconds(config, model, cluster, work, num_gpus)

    writer = _choose_writer(config, model, device.is_gpu)
    seconds = builtin if writer == "builtin" else with_vllm
    return AnswersForecast(
        gpu_hours=_hours(seconds, num_gpus),
        hours=_hours(seconds, 1),
        writer=writer,
        answers=work.num_answers,
        tokens=round(work.num_answers * work.answer_tokens),
        gpu_hours_with_vllm=_hours(with_vllm, num_gpus),
        gpu_hours_builtin=_hours(builtin, num_gpus),
    )


def _vllm_seconds(config: TrainConfig, model: ServedModel, cluster: Cluster, work: AnswerWork, num_gpus: int) -> float:
    """Infinite where vLLM cannot run: on a CPU, or on too few GPUs."""
    if not num_gpus:
        return math.inf
    precision = config.target_precision
    tensor_parallel = gpus_per_copy(model, cluster.device, precision, num_gpus, config.tensor_parallel)
    if cache_room(model, cluster.device, precision, tensor_parallel) <= 0:
        return math.inf
    setting = (work, model, cluster.device, precision, num_gpus)
    if tensor_parallel == 1 and (sharing := share_gpus(*setting, config.engine_arguments())):
        return vllm_seconds(*setting, tensor_parallel, sharing.max_sequences, sharing.copies_per_gpu)
    return vllm_seconds(*setting, tensor_parallel, given_max_sequences(config.engine_arguments()))


def _choose_writer(config: TrainConfig, model: ServedModel, on_gpu: bool) -> str:
    if config.server:
        return "server"
    if config.engine != "auto":
        return config.engine
    if model.adapter and model.adapter.why_not_in_vllm(config.target_precision):
        return "builtin"
    if on_gpu and find_vllm(config.vllm):
        return "vllm"
    return "builtin"


def _hours(seconds: float, num_devices: int) -> float | None:
    if math.isinf(seconds):
        return None
    return rounded(seconds * num_devices / 3600)
