"""`draftline plan`: what `train` would need and take, from the target's config and the data. No weights are read."""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from draftline.config import PlanConfig, longest_answer
from draftline.data.prepare import prepare
from draftline.data.read.inputs import check_inputs, find_files
from draftline.data.read.layouts import Columns
from draftline.data.split import split_by_record
from draftline.data.store import Documents
from draftline.data.tokenise import Tokeniser
from draftline.forecast.estimate import Batches, Cluster, Estimate, Estimator, recommend
from draftline.forecast.measure import measure_device
from draftline.forecast.precision import with_hardware_defaults
from draftline.forecast.result import Forecast, LayoutForecast
from draftline.run.recipe import DEFAULT_EPOCHS, Recipe, choose_recipe, fit_documents
from draftline.system.files import free_disk
from draftline.system.gpus import GPUS
from draftline.system.hardware import pick_device
from draftline.target.features import check_servable
from draftline.target.source import Source

_USUAL_CARD = "h100"
_USUAL_ANSWER = 1024  # tokens
_GIB = 2**30


class _Data(NamedTuple):
    tokens: int
    num_batches: int  # in the whole run, unless --steps is given
    batches_per_epoch: int
    tokens_per_batch: float
    batches: Batches


def plan(config: PlanConfig) -> Forecast:
    check_inputs(config.data)
    notes: list[str] = []
    source = Source.open(config)
    cluster, is_measured = _find_cluster(config, notes)
    card = cluster.card
    check_servable(source, card.is_gpu and is_measured)
    settled = with_hardware_defaults(config, source, card)
    recipe, spec = choose_recipe(settled, source, card.is_gpu)
    recipe, data = _read_data(config, source, recipe, card.is_gpu, notes)
    estimator = Estimator(settled, source, recipe, spec, cluster, data.batches)
    allowed = estimator.candidates()
    best, size = recommend(allowed), allowed[0].layout.size
    estimates = estimator.all_layouts(size) if card.is_gpu else allowed
    layouts = {one.layout: _forecast(one, config, data, card.is_gpu) for one in estimates}
    nodes = math.ceil(size / cluster.devices_per_node)
    notes = [estimator.shortfall(allowed)] * (best is None) + notes + _remarks(config, estimates, best, nodes)
    disk = {"documents": 5 * data.tokens, **estimator.disk_bytes()}
    if (free := free_disk(Path(config.out).expanduser().absolute())) < sum(disk.values()):
        notes.append(f"The run folder takes {sum(disk.values()) / _GIB:.1f} GiB, and {free / _GIB:.1f} are free there.")
    disk["target"] = estimator.target.stored_bytes
    return Forecast(
        card=card.name,
        card_memory_gib=round(card.memory / _GIB, 1),
        card_tflops=card.tflops,
        is_measured=is_measured,
        gpus=size * card.is_gpu,
        nodes=nodes,
        is_projection=nodes > 1,
        precision=str(settled.precision),
        target_precision=str(settled.target_precision),
        drafter_weights=estimator.drafter.census.num_weights,
        tokens=data.tokens,
        epochs=_epochs(config, data, best or allowed[0]),
        disk_gib={name: _figure(count / _GIB) for name, count in (disk | {"total": sum(disk.values())}).items()},
        layouts=list(layouts.values()),
        recommended=layouts[best.layout] if best else None,
        notes=notes,
    )


def _remarks(config: PlanConfig, estimates: list[Estimate], best: Estimate | None, nodes: int) -> list[str]:
    remarks, fastest = [], recommend(estimates)
    if fastest and fastest.batches_per_second > 1.1 * (best.batches_per_second if best else 0):
        remarks.append("Other rank counts than those given would do better. Without any, `train` chooses.")
    if config.batches_per_step and config.batches_per_step < estimates[0].layout.size:
        remarks.append(f"With --batches-per-step {config.batches_per_step}, any more drafter ranks than that idle.")
    if nodes > 1:
        remarks.append(f"A projection: {nodes} nodes, each with {config.network_gbps:g} Gbit/s to the others.")
    elif len(estimates) > 1:
        remarks.append("Speed across several GPUs is worked out from one card's and from the link's nominal bandwidth.")
    return remarks


def _find_cluster(config: PlanConfig, notes: list[str]) -> tuple[Cluster, bool]:
    """And whether its card was measured."""
    name, num_present = config.card, 0 if config.device == "cpu" else torch.cuda.device_count()
    if not name and not num_present and (config.gpus or config.device == "cuda"):
        name = _USUAL_CARD
        notes.append(f"There is no GPU here, so this is for an {name}. --card names another.")
    card = GPUS[name.lower()] if name else measure_device(pick_device(config.device))
    count = config.gpus or max(1, num_present)
    per_node = config.gpus_per_node if card.is_gpu else (config.target_ranks or 0) + (config.drafter_ranks or 1)
    return Cluster(card, count, per_node, config.network_gbps * 1e9 / 8), not name


def _read_data(
    config: PlanConfig, source: Source, recipe: Recipe, on_gpu: bool, notes: list[str]
) -> tuple[Recipe, _Data]:
    chat = source.chat.with_options(config.template_variables())
    columns = Columns(config.prompt_column, config.answer_column, ignores_answers=config.regenerate)
    epochs = config.epochs or DEFAULT_EPOCHS
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        prepared = prepare(find_files(config.data), Tokeniser(chat, columns, recipe.max_length), Path(scratch))
        documents = Documents(prepared.folder)
        recipe = fit_documents(recipe, documents, may_shrink=not (on_gpu or config.token_budget))
        training, lengths = (
            recipe.schedules(documents, split_by_record(documents))[0],
            documents.lengths.astype(np.int64),
        )
        num_batches, per_epoch = training.count_batches(epochs), training.count_batches(1)
    num_unanswered, supervised = prepared.totals["unanswered"], prepared.totals["supervised_tokens"]
    if num_unanswered:
        answer = min(longest_answer(config, on_cpu=not on_gpu), _USUAL_ANSWER, recipe.max_length)
        notes.append(
            f"The target has {num_unanswered:,} answers to write first. They are taken to be {answer:,} tokens long "
            "(a lower --max-new-tokens changes that), and the time to write them is not counted."
        )
        lengths = np.minimum(lengths + answer * num_unanswered // len(lengths), recipe.max_length)
        supervised += int(lengths.sum()) - prepared.totals["tokens"]
        per_epoch = max(per_epoch, math.ceil(lengths.sum() / recipe.token_budget))
        num_batches = math.ceil(epochs * per_epoch)
    fill = float(lengths[training.numbers].sum() / per_epoch)
    context = float((lengths * lengths).sum() / lengths.sum() / 2)
    batches = Batches(max(1, supervised / per_epoch), context, int(lengths.max()))
    return recipe, _Data(int(lengths.sum()), num_batches, per_epoch, fill, batches)


def _steps(config: PlanConfig, data: _Data, estimate: Estimate) -> int:
    return config.steps or max(1, math.ceil(data.num_batches / estimate.batches_per_step))


def _epochs(config: PlanConfig, data: _Data, estimate: Estimate) -> float:
    return round(_steps(config, data, estimate) * estimate.batches_per_step / data.batches_per_epoch, 2)


def _forecast(estimate: Estimate, config: PlanConfig, data: _Data, on_gpu: bool) -> LayoutForecast:
    layout, steps = estimate.layout, _steps(config, data, estimate)
    hours = steps * estimate.step_seconds / 3600
    return LayoutForecast(
        target_ranks=layout.num_targets,
        drafter_ranks=layout.num_drafters,
        target_memory_gib=_figure(estimate.target_bytes / _GIB) if layout.num_targets else None,
        drafter_memory_gib=_figure(estimate.drafter_bytes / _GIB),
        fits=estimate.fits,
        steps=steps,
        step_seconds=_figure(estimate.step_seconds),
        tokens_per_second=_figure(estimate.batches_per_second * data.tokens_per_batch),
        hours=_figure(hours),
        gpu_hours=_figure(hours * layout.size * on_gpu),
    )


def _figure(value: float) -> float:
    return float(f"{value:.3g}")
