"""Put the estimates of a run together into the forecast that the user sees."""

import math
from pathlib import Path

from draftline.config import TrainConfig
from draftline.forecast.estimate import Estimate, Estimator, recommend
from draftline.forecast.result import Forecast, LayoutForecast
from draftline.forecast.workload import Workload
from draftline.system.files import free_disk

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
    notes = [*notes, *_notes_on_layouts(estimator, estimates, best, num_nodes), *_notes_on_disk(config, disk)]
    if best is None:
        notes.insert(0, estimator.shortfall(allowed))
    disk["target"] = estimator.target.stored_bytes
    disk["total"] = sum(disk.values())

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
        epochs=_count_epochs(config, workload, best or allowed[0]),
        disk_gib={name: _round(count / _GIB) for name, count in disk.items()},
        layouts=list(layouts.values()),
        recommended=layouts[best.layout] if best else None,
        notes=notes,
    )


def _forecast_layout(estimator: Estimator, estimate: Estimate, workload: Workload) -> LayoutForecast:
    layout = estimate.layout
    steps = _count_steps(estimator.config, workload, estimate)
    hours = steps * estimate.step_seconds / 3600
    num_gpus = layout.size if estimator.cluster.device.is_gpu else 0
    return LayoutForecast(
        target_ranks=layout.num_targets,
        drafter_ranks=layout.num_drafters,
        target_memory_gib=_round(estimate.target_bytes / _GIB) if layout.num_targets else None,
        drafter_memory_gib=_round(estimate.drafter_bytes / _GIB),
        fits=estimate.fits,
        steps=steps,
        step_seconds=_round(estimate.step_seconds),
        tokens_per_second=_round(estimate.batches_per_second * workload.tokens_per_batch),
        hours=_round(hours),
        gpu_hours=_round(hours * num_gpus),
    )


def _count_steps(config: TrainConfig, workload: Workload, estimate: Estimate) -> int:
    return config.steps or max(1, math.ceil(workload.num_batches / estimate.batches_per_step))


def _count_epochs(config: TrainConfig, workload: Workload, estimate: Estimate) -> float:
    num_batches = _count_steps(config, workload, estimate) * estimate.batches_per_step
    return round(num_batches / workload.batches_per_epoch, 2)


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


def _round(value: float) -> float:
    """To three significant digits."""
    return float(f"{value:.3g}")
