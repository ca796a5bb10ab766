"""`draftline plan`: what `train` would need and take, from the target's config and the data. No weights are read."""

import torch

from draftline.config import PlanConfig
from draftline.data.read.inputs import check_inputs
from draftline.data.store import Documents
from draftline.engine.families import serving_warning
from draftline.forecast.assemble import assemble_forecast
from draftline.forecast.engines import make_estimator, with_feature_source
from draftline.forecast.estimate import Cluster
from draftline.forecast.measure import measure_device
from draftline.forecast.precision import with_hardware_defaults
from draftline.forecast.result import Forecast
from draftline.forecast.workload import Workload, count_workload, tokenised_as_given
from draftline.run.recipe import Recipe, choose_recipe, fit_documents
from draftline.system.gpus import GPUS
from draftline.system.hardware import pick_device
from draftline.target.features import check_servable
from draftline.target.source import Source

_DEFAULT_GPU = "h100"


def plan(config: PlanConfig) -> Forecast:
    """Forecast the memory, disk and hours of `train` with the same options."""
    check_inputs(config.data)
    source = Source.open(config)
    notes: list[str] = []
    if warning := serving_warning(source.config.model_type):
        notes.append(warning)

    gpu_name = _name_gpu(config, notes)
    cluster = _describe_cluster(config, gpu_name)
    on_gpu = cluster.device.is_gpu
    is_measured = gpu_name is None
    check_servable(source, on_gpu and is_measured)

    resolved = with_feature_source(config, source, cluster.device, cluster.num_local_devices)
    resolved = with_hardware_defaults(resolved, source, cluster.device)
    recipe, spec = choose_recipe(resolved, source, on_gpu)
    recipe, workload = _read_data(config, source, recipe, on_gpu)
    estimator = make_estimator(resolved, source, recipe, spec, cluster, workload.batches)
    return assemble_forecast(estimator, workload, is_measured=is_measured, notes=notes)


def _name_gpu(config: PlanConfig, notes: list[str]) -> str | None:
    """Return the GPU of the table to plan for, or None to measure the present device."""
    if config.card:
        return config.card.lower()
    wants_gpu = config.gpus or config.device == "cuda"
    if wants_gpu and not torch.cuda.device_count():
        notes.append(f"There is no GPU here, so this is for an {_DEFAULT_GPU}. --card names another.")
        return _DEFAULT_GPU
    return None


def _describe_cluster(config: PlanConfig, gpu_name: str | None) -> Cluster:
    device = GPUS[gpu_name] if gpu_name else measure_device(pick_device(config.device))
    network = config.network_gbps * 1e9 / 8
    if device.is_gpu:
        num_gpus = config.gpus or max(1, torch.cuda.device_count())
        if config.card and not config.gpus and config.drafter_ranks:
            num_gpus = (config.target_ranks or 0) + config.drafter_ranks
        return Cluster(device, num_gpus, config.gpus_per_node, network)
    num_ranks = (config.target_ranks or 0) + (config.drafter_ranks or 1)
    return Cluster(device, num_devices=1, devices_per_node=num_ranks, network=network)


def _read_data(config: PlanConfig, source: Source, recipe: Recipe, on_gpu: bool) -> tuple[Recipe, Workload]:
    """The recipe's token budget may shrink to fit the documents."""
    with tokenised_as_given(config, source, recipe.max_length) as prepared:
        recipe = fit_documents(recipe, Documents(prepared.folder), may_shrink=not (on_gpu or config.token_budget))
        return recipe, count_workload(config, recipe, prepared, on_gpu)
