"""Put the estimates of a run together into the forecast that the user sees."""

import math
from pathlib import Path

from draftline.config import TrainConfig
from draftline.forecast.estimate import Estimate, Estimator, recommend
from draftline.forecast.fp8 import forecast_fp8_saving
from draftline.forecast.placement import nearest_options
from draftline.forecast.result import Forecast, LayoutForecast, rounded
from draftline.forecast.served import forecast_serving
from draftline.forecast.stages import forecast_stages
from draftline.forecast.workload import Workload
from draftline.system.files import free_disk
from draftline.target.serving import describe_served_model

_GIB = 2**30
_STORED_BYTES_PER_TOKEN = 5  # its id and its loss mask
_GAIN_WORTH_A_NOTE = 1.1


def assemble_forecast(estimator: Estimator, workload: Workload, *, is_measured: bool, notes: list[str]) -> Forecast:
    """Forecast every layout of the run's size. `notes` are the caller's own assumptions."""
    config = estimator.config
    device = estimator.cluster.device
    allowed = estimator.candidates()
    best = recommend(allowed)
    size = allowed[0].layout.size
    estimates = estimator.all_layouts(size) if device.is_gpu else allowed
    layouts = {estimate.layout: _forecast_layout(estimator, estimate, workload) for estimate in estimates}
    num_nodes = math.ceil(size / estimator.cluster.devices_per_node)

    disk = {"documents": _STORED_BYTES_PER_TOKEN * workload.tokens, **estimator.disk_bytes()}
    notes = [
        *notes,
        *_notes_on_answers(workload),
        *_notes_on_layouts(estimator, estimates, best, num_nodes),
        *_notes_on_disk(config, disk),
        _note_on_architecture(estimator),
    ]
    options_that_fit = []
    if best is None:
        options_that_fit = nearest_options(estimator)
        notes.insert(0, estimator.shortfall(allowed, options_that_fit))
    disk["target"] = estimator.target.stored_bytes
    disk["total"] = sum(disk.values())

    model = describe_served_model(estimator.source)
    priced = best or min(allowed, key=lambda estimate: estimate.load)
    notes += estimator.notes(priced.layout)
    steps = _count_steps(config, workload, priced)
    return Forecast(
        card=device.name,
        card_memory_gib=round(device.memory / _GIB, 1),
        card_tflops=device.tflops,
        is_measured=is_measured,
        gpus=size if device.is_gpu else 0,
        nodes=num_nodes,
        is_projection=num_nodes > 1,
        precision=str(config.precision),
        target_precision=str(config.target_precision),
        drafter_weights=estimator.drafter.census.num_weights,
        tokens=workload.tokens,
        epochs=_count_epochs(config, workload, priced),
        disk_gib={name: rounded(count / _GIB) for name, count in disk.items()},
        layouts=list(layouts.values()),
        recommended=layouts[best.layout] if best else None,
        notes=notes,
        stages=forecast_stages(config, model, estimator.cluster, workload.answers, priced, steps),
        served=forecast_serving(config, model, estimator.shape.spec, estimator.cluster),
        nearest_options=options_that_fit,
        fp8_saving=forecast_fp8_saving(estimator, best) if best else None,
    )


def _forecast_layout(estimator: Estimator, estimate: Estimate, workload: Workload) -> LayoutForecast:
    layout = estimate.layout
    steps = _count_steps(estimator.config, workload, estimate)
    hours = steps * estimate.step_seconds / 3600
    num_gpus = layout.size if estimator.cluster.device.is_gpu else 0
    return LayoutForecast(
        target_ranks=layout.num_targets,
        drafter_ranks=layout.num_drafters,
        target_memory_gib=rounded(estimate.target_bytes / _GIB) if layout.num_targets else None,
        drafter_memory_gib=rounded(estimate.drafter_bytes / _GIB),
        fits=estimate.fits,
        steps=steps,
        step_seconds=rounded(estimate.step_seconds),
        tokens_per_second=rounded(estimate.batches_per_second * workload.tokens_per_batch),
        hours=rounded(hours),
        gpu_hours=rounded(hours * num_gpus),
    )


def _count_steps(config: TrainConfig, workload: Workload, estimate: Estimate) -> int:
    return config.steps or max(1, math.ceil(workload.num_batches / estimate.batches_per_step))


def _count_epochs(config: TrainConfig, workload: Workload, estimate: Estimate) -> float:
    num_batches = _count_steps(config, workload, estimate) * estimate.batches_per_step
    return round(num_batches / workload.batches_per_epoch, 2)


def _note_on_architecture(estimator: Estimator) -> str:
    architecture = estimator.shape.spec.architecture
    note = f"A {architecture.title} drafter is served by {architecture.served_by}."
    if architecture.name == "dflash":
        note += " Another --architecture may be accepted more often, for a slower step, if your engine serves it."
    return note


def _notes_on_answers(workload: Workload) -> list[str]:
    answers = workload.answers
    if not answers.num_answers:
        return []
    return [
        f"The target has {answers.num_answers:,} answers to write first. They are taken to be "
        f"{answers.answer_tokens:,.0f} tokens long (a lower --max-new-tokens changes that)."
    ]


def _notes_on_layouts(
    estimator: Estimator, estimates: list[Estimate], best: Estimate | None, num_nodes: int
) -> list[str]:
    notes = []
    fastest = recommend(estimates)
    if fastest and (best is None or fastest.batches_per_second > _GAIN_WORTH_A_NOTE * best.batches_per_second):
        notes.append("Other rank counts than those given would do better. Without any, `train` chooses.")
    batches_per_step = estimator.config.batches_per_step
    if batches_per_step and batches_per_step < estimates[0].layout.size:
        notes.append(f"With --batches-per-step {batches_per_step}, any more drafter ranks than that idle.")
    if num_nodes > 1:
        gbps = estimator.cluster.network * 8 / 1e9
        notes.append(f"A projection: {num_nodes} nodes, each with {gbps:g} Gbit/s to the others.")
    elif len(estimates) > 1:
        notes.append("Speed across several GPUs is worked out from one GPU's and from the link's nominal bandwidth.")
    return notes


def _notes_on_disk(config: TrainConfig, disk: dict[str, int]) -> list[str]:
    needed = sum(disk.values())
    free = free_disk(Path(config.out).expanduser().absolute())
    if free >= needed:
        return []
    return [f"The run folder takes {needed / _GIB:.1f} GiB, and {free / _GIB:.1f} are free there."]
