"""`draftline train`: check the input, plan the run, train, measure the export, and write the report."""

import gc
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from draftline.config import TrainConfig
from draftline.data.prepare import Prepared
from draftline.data.store import Documents
from draftline.distributed.layout import Layout
from draftline.drafter.spec import DrafterSpec
from draftline.engine.families import serving_warning
from draftline.engine.serving import serve_commands
from draftline.errors import InputError
from draftline.forecast.assemble import assemble_forecast
from draftline.forecast.engines import make_estimator, ranks_beside_engines, with_feature_source
from draftline.forecast.estimate import Cluster
from draftline.forecast.placement import choose_layout
from draftline.forecast.precision import with_hardware_defaults
from draftline.forecast.workload import count_workload, tokenised_as_given
from draftline.formats.warm_start import describe_rope_change
from draftline.kernels.compiling import LOCK
from draftline.report.forecast import describe_bill
from draftline.report.publish import publish
from draftline.report.trackers import Trackers
from draftline.run.documents import check_data
from draftline.run.folder import RunFolder
from draftline.run.job import Job, find_recipe
from draftline.run.metrics import Row
from draftline.run.ownership import check_can_take
from draftline.run.recipe import Recipe, fit_documents
from draftline.run.result import ClosingScore, TrainResult, write_result
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import describe_device, pick_device
from draftline.system.progress import log
from draftline.target.exported.start import check_exportable
from draftline.target.features import check_checkpoint, check_servable
from draftline.target.serving import describe_served_model
from draftline.target.source import Source
from draftline.train.launch import Hooks, train_on_this_node, train_under_torchrun
from draftline.train.score import score

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


class _Plan(NamedTuple):
    """What is known before the run folder is touched."""

    config: TrainConfig  # with the defaults that depend on the hardware
    source: Source
    layout: Layout
    recipe: Recipe
    spec: DrafterSpec
    cluster: Cluster


def train(config: TrainConfig) -> TrainResult | None:
    """Train a drafter, export it and measure its acceptance length.

    Under torchrun, every process calls this; the first drafter rank gets the result and the others None.
    """
    folder = RunFolder(config.out)
    trackers = Trackers(config)

    # 1. Refuse what can be refused before anything is fetched or written.
    check_data(config)
    check_can_take(folder)

    # 2. Open the target, and choose the number formats and the ranks.
    plan = _make_plan(config)

    # 3. With the folder locked: show the bill, make the documents (`resolve_job`), train (`play_role`), measure the
    #    export, and write the report and the model card.
    try:
        return _launch(plan, trackers)
    finally:
        trackers.close()


def _make_plan(config: TrainConfig) -> _Plan:
    """Refuses a run that cannot fit the memory or the disk, and a checkpoint that would be read wrongly."""
    device = describe_device(pick_device(config.device))
    with LOCK:
        source = Source.open(config)
        source.chat  # noqa: B018 (a target without a template is refused before its weights are fetched)
        check_servable(source, device.is_gpu)
        if warning := serving_warning(source.config.model_type):
            log.warning(warning)
        config = with_feature_source(config, source, device, torch.cuda.device_count())
        config = with_hardware_defaults(config, source, device)
        recipe, spec = find_recipe(config, source, device.is_gpu)
        _report_rope_change(config, recipe, spec)
        cluster = _find_cluster(device)
        if config.features == "vllm":
            return _plan_with_engines(config, source, recipe, spec, cluster)
        layout = _forecast_layout(config, source, recipe, spec, cluster)
        check_checkpoint(source)  # last, since it fetches the weights
    return _Plan(config, source, layout, recipe, spec, cluster)


def _report_rope_change(config: TrainConfig, recipe: Recipe, spec: DrafterSpec) -> None:
    """A run that resumes no longer needs its initial checkpoint, which may be gone."""
    is_new = not RunFolder(config.out).has_results()
    if is_new and recipe.init_from and (change := describe_rope_change(recipe.init_from, spec)):
        log.info(change)


def _plan_with_engines(
    config: TrainConfig, source: Source, recipe: Recipe, spec: DrafterSpec, cluster: Cluster
) -> _Plan:
    """vLLM reads the checkpoint by its own rules. torchrun starts only drafter ranks, and leaves it the other GPUs."""
    if _is_under_torchrun():
        config = replace(config, drafter_ranks=config.drafter_ranks or cluster.num_devices)
        if cluster.device.is_gpu:
            gpus_per_node = max(cluster.devices_per_node, torch.cuda.device_count())
            cluster = Cluster(cluster.device, cluster.num_nodes * gpus_per_node, gpus_per_node)
    layout = ranks_beside_engines(_forecast_layout(config, source, recipe, spec, cluster), cluster)
    check_exportable(config, source)
    return _Plan(config, source, layout, recipe, spec, cluster)


def _forecast_layout(
    config: TrainConfig, source: Source, recipe: Recipe, spec: DrafterSpec, cluster: Cluster
) -> Layout:
    """The layout that the forecast recommends. A forecast may refuse the run, but its own failure does not end it."""
    folder = RunFolder(config.out)
    try:
        estimator = make_estimator(config, source, recipe, spec, cluster)
        layout = choose_layout(estimator)
        if not folder.has_results():
            estimator.check_disk(folder.path)
    except InputError:
        raise
    except Exception as error:
        log.warning(f"The forecast failed ({error!r}), so the run starts with no check that it fits.")
        log.debug("The forecast's traceback:", exc_info=True)
        num_targets = config.target_ranks or 0
        return Layout(num_targets, config.drafter_ranks or max(1, cluster.num_devices - num_targets))
    return layout


def _is_under_torchrun() -> bool:
    return all(name in os.environ for name in _TORCHRUN_VARIABLES)


def _find_cluster(device: DeviceSpec) -> Cluster:
    """The processes that torchrun has started, or else this node's GPUs."""
    if _is_under_torchrun():
        return Cluster(device, int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    num_devices = max(1, torch.cuda.device_count()) if device.is_gpu else 1
    return Cluster(device, num_devices, sys.maxsize)


def _launch(plan: _Plan, trackers: Trackers) -> TrainResult | None:
    """Run the ranks. Each step goes to the trackers, and each checkpoint renews the report."""
    folder = RunFolder(plan.config.out)

    def listen(row: Row, is_saved: bool) -> None:
        trackers.add(row)
        if is_saved:
            publish(folder)

    def finish(job: Job, source: Source) -> TrainResult:
        trackers.close()
        result = _measure_export(job, source)
        publish(folder)
        return result

    hooks = Hooks(partial(_show_bill, plan), listen, finish)
    on_gpu = plan.cluster.device.is_gpu
    if _is_under_torchrun():
        return train_under_torchrun(plan.config, plan.source, plan.layout, on_gpu, hooks)
    return train_on_this_node(plan.config, plan.source, plan.layout, on_gpu, hooks)


def _show_bill(plan: _Plan, as_given: Prepared | None) -> None:
    """Log what `plan` would forecast for the chosen layout. A forecast that fails does not end the run."""
    layout = plan.layout
    num_targets = layout.num_targets + layout.engine_gpus * plan.cluster.num_nodes  # as --target-ranks counts them
    config = replace(plan.config, target_ranks=num_targets, drafter_ranks=layout.num_drafters)
    on_gpu = plan.cluster.device.is_gpu
    data = nullcontext(as_given) if as_given else tokenised_as_given(config, plan.source, plan.recipe.max_length)
    try:
        with data as prepared, LOCK:
            may_shrink = not (on_gpu or config.token_budget)
            recipe = fit_documents(plan.recipe, Documents(prepared.folder), may_shrink)
            workload = count_workload(config, recipe, prepared, on_gpu)
            estimator = make_estimator(config, plan.source, recipe, plan.spec, plan.cluster, workload.batches)
            forecast = assemble_forecast(estimator, workload, is_measured=False, notes=[])
    except Exception:  # what is wrong with the data is reported by the stage that needs it
        log.debug("The forecast's traceback:", exc_info=True)
        return
    log.info(f"Forecast, from the nominal speed of {forecast.card}:\n{describe_bill(forecast)}")


def _measure_export(job: Job, source: Source) -> TrainResult:
    """The main rank's closing work: measure the exported drafter, and write result.json."""
    with LOCK:  # the whole target is about to be loaded, where the training state was
        gc.collect()
        torch.cuda.empty_cache()
    folder = job.folder
    log.info(f"Exported the drafter to {folder.drafter}.")
    closing = _try_to_score(job, source)
    write_result(folder, job.recipe.steps, closing)
    commands = serve_commands(
        job.config.target,
        folder.drafter,
        job.spec.block_size,
        describe_served_model(source),
        architecture=job.spec.architecture.name,
        num_drafts=job.spec.num_drafts,
    )
    return TrainResult(
        drafter=folder.drafter,
        report=folder.report,
        steps=job.recipe.steps,
        acceptance_length=closing.acceptance_length,
        serve_commands=commands,
        acceptance_interval=closing.acceptance_interval,
        ngram_acceptance_length=closing.ngram_acceptance_length,
        prompts=closing.prompts,
        by_context=closing.by_context,
    )


def _try_to_score(job: Job, source: Source) -> ClosingScore:
    """The export's figures, which are empty if measuring fails. The drafter is whole either way."""
    try:
        return score(job, source)
    except torch.OutOfMemoryError:
        log.warning(
            "The whole target does not fit this GPU, so the drafter is unmeasured. Run `draftline eval` elsewhere."
        )
    except Exception as error:
        log.warning(f"The closing evaluation failed ({error!r}), so the drafter is unmeasured. Try `draftline eval`.")
        log.debug("The closing evaluation's traceback:", exc_info=True)
    return ClosingScore()
