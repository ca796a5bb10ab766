"""Runs whose features come from vLLM: when they do, and how engines and drafters are placed.

In these forecasts, a layout's `num_targets` counts the GPUs that engines have to themselves, over all nodes. Every node
is divided alike. Without such GPUs, the engines share those of the drafter ranks.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from draftline.config import TrainConfig
from draftline.distributed.layout import Layout
from draftline.drafter.spec import DrafterSpec
from draftline.engine.export import Export
from draftline.engine.vllm_arguments import cache_room
from draftline.errors import InputError
from draftline.forecast.costs import TargetCost
from draftline.forecast.estimate import BatchStats, Cluster, Estimate, Estimator
from draftline.generate.cost import vllm_cost
from draftline.run.recipe import Recipe
from draftline.system.gpus import DeviceSpec
from draftline.system.progress import log
from draftline.target.exported.start import describe_export
from draftline.target.features import can_run_in_fp8, why_not_builtin
from draftline.target.serving import describe_served_model
from draftline.target.source import Source

_EXPORT_SHARE = 0.9  # of vLLM's plain prefill rate
_EXPORT_BYTES_PER_SECOND = 4e9  # through one copy's files
_HOST_TO_DEVICE_BYTES_PER_SECOND = 20e9
_GIB = 2**30


class _Placement(NamedTuple):
    """The engines of one node."""

    num_copies: int
    tensor_parallel: int


def with_feature_source(config: TrainConfig, source: Source, device: DeviceSpec, gpus_per_node: int) -> TrainConfig:
    """Turn `--features auto` into vllm, and say why, if vLLM can run a target that we cannot."""
    if config.features != "auto" or not device.is_gpu:
        return config
    reason = why_not_builtin(source)
    if reason is None:
        try:
            reason = _why_too_large(config, source, device, gpus_per_node)
        except InputError:
            raise
        except Exception:  # an unusual config may defeat the cost model, which must not cost the run
            log.debug("The forecast's traceback:", exc_info=True)
    if reason is None:
        return config
    log.info(f"{reason} Its features will come from vLLM.")
    return replace(config, features="vllm")


def _why_too_large(config: TrainConfig, source: Source, device: DeviceSpec, gpus_per_node: int) -> str | None:
    """A reason, if the target fits one GPU in no precision that we have for it, but vLLM may do better."""
    precision = "bf16"
    if "fp8" in device.tflops and can_run_in_fp8(source):
        precision = "fp8"
    resident_bytes = _builtin_bytes(source, precision, device)
    if resident_bytes < device.memory:
        return None
    if gpus_per_node == 1 and cache_room(describe_served_model(source), device, config.target_precision) <= 0:
        return None
    return (
        f"The target {source.name} would take {resident_bytes / _GIB:.0f} GiB in {precision}, "
        f"and one {device.name} has {device.memory / _GIB:.0f}."
    )


def _builtin_bytes(source: Source, precision: str, device: DeviceSpec) -> int:
    """What all the target's layers take as we load them, which may be unpacked."""
    last_layer = source.text.num_hidden_layers - 1
    return TargetCost(source, last_layer, precision, device).resident_bytes


def why_not_decodable(source: Source, device: DeviceSpec) -> str | None:
    """Why this process cannot load the whole target and decode with it, as a sentence, or None if it may."""
    if reason := why_not_builtin(source):
        return reason
    if _builtin_bytes(source, "bf16", device) >= device.memory:
        return f"The target {source.name} does not fit one {device.name}."
    return None


def make_estimator(
    config: TrainConfig,
    source: Source,
    recipe: Recipe,
    spec: DrafterSpec,
    cluster: Cluster,
    batches: BatchStats | None = None,
) -> Estimator:
    """The estimator for the run's feature source."""
    if config.features == "vllm":
        return EngineEstimator(config, source, recipe, spec, cluster, batches)
    return Estimator(config, source, recipe, spec, cluster, batches)


def ranks_beside_engines(forecast_layout: Layout, cluster: Cluster) -> Layout:
    """The ranks to start for a forecast's layout. Engines are no ranks."""
    return Layout(0, forecast_layout.num_drafters, engine_gpus=forecast_layout.num_targets // cluster.num_nodes)


class EngineEstimator(Estimator):
    """Estimates the ways to divide each node between copies of vLLM and drafter ranks."""

    target_name = "each of vLLM's GPUs"

    @cached_property
    def export(self) -> Export:
        spec = self.shape.spec
        taps = list(spec.taps)
        if self.shape.needs_teacher:
            taps.append(spec.num_target_layers - 1)
        precision = str(self.config.target_precision)
        return describe_export(self.source, self.cluster.device, precision, taps, self.batches.longest_document)

    def all_layouts(self, size: int) -> list[Estimate]:
        """Estimate shared GPUs, and each division of a node that leaves no engine's GPU idle."""
        num_nodes = self.cluster.num_nodes
        layouts = [Layout(num_gpus, size - num_gpus) for num_gpus in range(0, size, num_nodes)]
        chosen = self._given_layout()
        return [self.estimate(layout) for layout in layouts if layout == chosen or self._fills_its_gpus(layout)]

    def candidates(self) -> list[Estimate]:
        layout = self._given_layout()
        if layout is None:
            return self.all_layouts(self.cluster.num_devices)
        num_nodes = self.cluster.num_nodes
        if layout.num_targets % num_nodes or layout.num_drafters % num_nodes:
            raise InputError(
                f"Each of the {num_nodes} nodes runs its own vLLM, so {layout.num_targets} GPUs for vLLM and "
                f"{layout.num_drafters} drafter ranks must both divide among them. Change --drafter-ranks."
            )
        return [self.estimate(layout)]

    def notes(self, layout: Layout) -> list[str]:
        placement = self._place(layout)
        num_ranks = layout.num_drafters // self.cluster.num_nodes
        gpus = "GPU(s) of its own" if layout.num_targets else "GPU(s) that it shares"
        note = (
            f"Features come from vLLM. A node runs {placement.num_copies} x vLLM, each on {placement.tensor_parallel} "
            f"{gpus}, and {num_ranks} drafter rank(s). --target-ranks counts vLLM's own GPUs."
        )
        if self.cluster.num_nodes > 1:
            note += f" Start only the drafter ranks: torchrun --nproc-per-node {num_ranks}."
        return [note]

    def _given_layout(self) -> Layout | None:
        """What the user's rank counts fix, if anything. Engines get the GPUs that the drafter ranks leave."""
        config = self.config
        num_devices = self.cluster.num_devices
        if not self.cluster.device.is_gpu:
            return Layout(0, config.drafter_ranks or 1)
        if config.target_ranks is None and config.drafter_ranks is None:
            return None
        num_drafters = config.drafter_ranks or max(1, num_devices - (config.target_ranks or 0))
        num_spare = max(0, num_devices - num_drafters)
        return Layout(min(config.target_ranks or num_spare, num_spare), num_drafters)

    def _count_engine_gpus(self, layout: Layout) -> int:
        """On one node, whether shared or not."""
        num_gpus = layout.num_targets or min(layout.num_drafters, self.cluster.num_devices)
        return max(1, num_gpus // self.cluster.num_nodes)

    def _fills_its_gpus(self, layout: Layout) -> bool:
        if not layout.num_targets:
            return True
        num_gpus = self._count_engine_gpus(layout)
        if self.config.tensor_parallel:
            return num_gpus % self.config.tensor_parallel == 0
        placement = self._place(layout)
        return placement.num_copies * placement.tensor_parallel == num_gpus

    def _place(self, layout: Layout) -> _Placement:
        num_gpus = self._count_engine_gpus(layout)
        is_shared = not layout.num_targets
        tensor_parallel = self.export.gpus_per_copy(num_gpus, self.config.tensor_parallel, is_shared=is_shared)
        return _Placement(num_gpus // tensor_parallel, tensor_parallel)

    def _fixed_bytes(self, layout: Layout) -> tuple[int, int]:
        engine_bytes = self.export.min_gpu_bytes(self._place(layout).tensor_parallel)
        drafter_bytes = self.drafter.resident_bytes(layout.num_drafters)
        if layout.num_targets:
            return engine_bytes, drafter_bytes
        return 0, drafter_bytes + engine_bytes

    def _load(self, layout: Layout, target_bytes: int, drafter_bytes: int) -> float:
        engine_load = self.export.load(self._place(layout).tensor_parallel)
        return max(engine_load, super()._load(layout, 0, drafter_bytes))

    def _target_seconds(self, layout: Layout) -> float:
        """The engines' GPU-seconds for a batch, with those of any GPU that a copy cannot use."""
        export = self.export
        num_copies, tensor_parallel = self._place(layout)
        num_tokens = self.shape.token_budget
        prefill_seconds = vllm_cost(export.model, export.device, export.precision, tensor_parallel).prefill_seconds
        file_seconds = num_tokens * export.bytes_per_token / _EXPORT_BYTES_PER_SECOND
        copy_seconds = max(prefill_seconds(num_tokens) / _EXPORT_SHARE, file_seconds)
        return copy_seconds * self._count_engine_gpus(layout) / num_copies

    def _feature_transfer_seconds(self, layout: Layout, num_batches: int) -> float:
        """Each rank copies its own batches from the host."""
        batches_per_drafter = math.ceil(num_batches / layout.num_drafters)
        return batches_per_drafter * self.shape.feature_bytes / _HOST_TO_DEVICE_BYTES_PER_SECOND

    def _spans_nodes(self, layout: Layout) -> bool:
        return self.cluster.num_nodes > 1

    def _remedies(self, nearest: Estimate) -> list[str]:
        remedies = ["more GPUs in a node", "GPUs with more memory"]
        if not self.export.model.quantisation:
            remedies.insert(0, "a quantised checkpoint")
        return remedies
