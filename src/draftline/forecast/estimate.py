"""Each way to lay a run out on the devices: its memory and its step time, and which is best."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from draftline.config import TrainConfig
from draftline.distributed.layout import Layout
from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.forecast.costs import DrafterCost, TargetCost
from draftline.forecast.memory import StepShape
from draftline.run.checkpoints import NUM_KEPT
from draftline.run.recipe import Recipe
from draftline.system.files import free_disk
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import usable
from draftline.system.progress import log
from draftline.target.features import can_run_in_fp8
from draftline.target.source import Source

_CUDA_CONTEXT_BYTES = 700 << 20  # in each process
_MIN_GAIN_OF_A_SPLIT = 1.05  # any error in the forecast leaves one of a split's roles waiting
_SAFE_LOAD = 0.95
_GIB = 2**30


class Cluster(NamedTuple):
    """The devices that a run may use, all of one kind."""

    device: DeviceSpec
    num_devices: int
    devices_per_node: int
    network: float = 50e9  # bytes a second in and out of a node

    @property
    def num_nodes(self) -> int:
        return math.ceil(self.num_devices / self.devices_per_node)

    @property
    def num_local_devices(self) -> int:
        """Those on one node. `devices_per_node` is only an upper limit."""
        return min(self.num_devices, self.devices_per_node)


class BatchStats(NamedTuple):
    """What the data makes of a batch, on average."""

    num_anchors: float
    context: float  # tokens before a token in its document
    longest_document: int


@dataclass(frozen=True)
class Estimate:
    """The memory and step time of one layout. Bytes are one rank's; colocated, `drafter_bytes` holds the target too."""

    layout: Layout
    target_bytes: int
    drafter_bytes: int
    load: float  # the smallest share of its memory that the fullest device can do with
    batches_per_step: int
    step_seconds: float
    feature_share: float  # of the layout's GPU time, what goes to the target

    @property
    def fits(self) -> bool:
        return self.load < 1

    @property
    def batches_per_second(self) -> float:
        return self.batches_per_step / self.step_seconds


class Estimator:
    """Estimates the layouts of one run on one cluster. forecast/engines.py has that for features from vLLM."""

    target_name = "a target rank"

    def __init__(
        self,
        config: TrainConfig,
        source: Source,
        recipe: Recipe,
        spec: DrafterSpec,
        cluster: Cluster,
        batches: BatchStats | None = None,
    ) -> None:
        """`config` must have its precisions filled in. Before the data is read, `batches` are guessed."""
        self.config = config
        self.source = source
        self.recipe = recipe
        self.cluster = cluster
        self.batches = batches or BatchStats(recipe.anchors, context=recipe.max_length / 4, longest_document=0)

        needs_teacher = recipe.loss_options.needs_teacher
        last_tap = spec.num_target_layers - 1 if needs_teacher else max(spec.taps)
        self.shape = StepShape(
            spec,
            recipe.token_budget,
            recipe.anchors,
            str(config.precision),
            needs_teacher,
            teacher_has_logits=recipe.loss_options.needs_teacher_logits,
        )
        self.drafter = DrafterCost(self.shape, recipe.optimizer, cluster.device)
        self.target = TargetCost(source, last_tap, str(config.target_precision), cluster.device)

    def estimate(self, layout: Layout) -> Estimate:
        """Estimate one layout, with the drafter taking the memory that it would really take."""
        shape = self.shape
        target_bytes, resident_bytes = self._fixed_bytes(layout)
        room = self.cluster.device.memory - _CUDA_CONTEXT_BYTES
        chosen_plan = shape.choose_memory_plan(usable(room - resident_bytes), self.config.gradient_checkpointing)
        smallest_plan = shape.choose_memory_plan(0, self.config.gradient_checkpointing)
        min_drafter_bytes = resident_bytes + shape.activation_bytes(smallest_plan)

        batches_per_step = self.recipe.batches_per_step or layout.num_drafters
        drafter_seconds = self.drafter.batch_seconds(chosen_plan, self.batches.num_anchors, self.batches.context)
        step_seconds = self._step_seconds(layout, batches_per_step, drafter_seconds)
        return Estimate(
            layout=layout,
            target_bytes=target_bytes,
            drafter_bytes=resident_bytes + shape.activation_bytes(chosen_plan),
            load=self._load(layout, target_bytes, min_drafter_bytes),
            batches_per_step=batches_per_step,
            step_seconds=step_seconds,
            feature_share=self._feature_share(layout, batches_per_step, step_seconds),
        )

    def _fixed_bytes(self, layout: Layout) -> tuple[int, int]:
        """All that a target rank holds, and all that a drafter rank holds except the drafter's activations."""
        target = self.target.resident_bytes + self.shape.target_activation_bytes(self.batches.longest_document)
        drafter = self.drafter.resident_bytes(layout.num_drafters)
        if not layout.num_targets:
            return 0, drafter + target
        target += layout.round_size // layout.num_targets * self.shape.feature_bytes
        drafter += layout.round_size // layout.num_drafters * self.shape.feature_bytes
        return target, drafter

    def _load(self, layout: Layout, target_bytes: int, drafter_bytes: int) -> float:
        device = self.cluster.device
        if device.is_gpu:
            return max(target_bytes, drafter_bytes) / (device.memory - _CUDA_CONTEXT_BYTES)
        # On a CPU, the ranks of a node share its memory.
        total = target_bytes * layout.num_targets + drafter_bytes * layout.num_drafters
        share_on_one_node = min(1, self.cluster.devices_per_node / layout.size)
        return total * share_on_one_node / device.memory

    def _step_seconds(self, layout: Layout, num_batches: int, drafter_seconds: float) -> float:
        """Nothing is hidden behind a transfer: ranks wait for features, gradients and weights."""
        target_seconds = self._target_seconds(layout)
        batches_per_drafter = math.ceil(num_batches / layout.num_drafters)
        update_seconds = self._update_seconds(layout)
        if not layout.num_targets:
            return batches_per_drafter * (target_seconds + drafter_seconds) + update_seconds
        targets_busy = num_batches / layout.num_targets * target_seconds
        drafters_busy = batches_per_drafter * drafter_seconds + update_seconds
        return max(targets_busy, drafters_busy) + self._feature_transfer_seconds(layout, num_batches)

    def _target_seconds(self, layout: Layout) -> float:
        """The time that one device takes for the features of a batch."""
        return self.target.batch_seconds(self.shape.token_budget, self.batches.context)

    def _feature_share(self, layout: Layout, num_batches: int, step_seconds: float) -> float:
        """A rank of the target's own counts in full, also while it waits."""
        if layout.num_targets:
            return layout.num_targets / layout.size
        return math.ceil(num_batches / layout.num_drafters) * self._target_seconds(layout) / step_seconds

    def _update_seconds(self, layout: Layout) -> float:
        """The optimizer's update, with the exchange of gradients and weights."""
        seconds = self.drafter.update_seconds(layout.num_drafters)
        if layout.num_drafters == 1:
            return seconds
        link = self.cluster.device.link
        if self._spans_nodes(layout):
            link = min(link, self.cluster.network)
        return seconds + self.drafter.exchanged_bytes / link

    def _spans_nodes(self, layout: Layout) -> bool:
        """Whether the drafter ranks are on several nodes."""
        first_node = layout.main_rank // self.cluster.devices_per_node
        last_node = (layout.size - 1) // self.cluster.devices_per_node
        return first_node != last_node

    def _feature_transfer_seconds(self, layout: Layout, num_batches: int) -> float:
        """The role with fewer ranks has fewer links to move the features through."""
        num_links = min(layout.num_targets, layout.num_drafters)
        link = self.cluster.device.link
        if layout.size > self.cluster.devices_per_node:  # a role's ranks sit together, and share their node's network
            link = min(link, self.cluster.network / min(self.cluster.devices_per_node, num_links))
        return num_batches / num_links * self.shape.feature_bytes / link

    def all_layouts(self, size: int) -> list[Estimate]:
        """Estimate the colocated layout of `size` ranks, and each split."""
        return [self.estimate(Layout(num_targets, size - num_targets)) for num_targets in range(size)]

    def candidates(self) -> list[Estimate]:
        """Estimate the layouts that the user's rank counts leave open."""
        config = self.config
        if config.target_ranks is None and config.drafter_ranks is None and self.cluster.device.is_gpu:
            return self.all_layouts(self.cluster.num_devices)
        num_targets = config.target_ranks or 0
        num_drafters = config.drafter_ranks or max(1, self.cluster.num_devices - num_targets)
        return [self.estimate(Layout(num_targets, num_drafters))]

    def notes(self, layout: Layout) -> list[str]:
        """What the user should know of a layout besides its figures."""
        return []

    def shortfall(self, estimates: list[Estimate], options_that_fit: list[str]) -> str:
        """Say what is missing, and what to try, when none of the estimates fits."""
        nearest = min(estimates, key=lambda estimate: estimate.load)
        if not nearest.layout.num_targets:
            role = "the target and the drafter together"
        elif nearest.target_bytes > nearest.drafter_bytes:
            role = self.target_name
        else:
            role = "a drafter rank"
        needed_gib = max(nearest.target_bytes, nearest.drafter_bytes) / _GIB
        remedy = f"Try {', or '.join(self._remedies(nearest))}."
        if options_that_fit:
            remedy = f"It would fit with {' '.join(options_that_fit)}."
        return (
            f"The run does not fit: {role} would need {needed_gib:.1f} GiB, and the run {nearest.load:.0%} of the "
            f"memory of {self.cluster.device.name}. {remedy}"
        )

    def _remedies(self, nearest: Estimate) -> list[str]:
        device = self.cluster.device
        remedies = []
        if self.config.target_precision != "fp8" and "fp8" in device.tflops and can_run_in_fp8(self.source):
            remedies.append("--target-precision fp8")
        if self.target.resident_bytes < device.memory:
            if device.is_gpu and not nearest.layout.num_targets:
                remedies.append("GPUs of the target's own (--target-ranks)")
            remedies.append("lower --layers or --token-budget")
        if device.is_gpu:
            remedies += ["--features vllm on several GPUs", "a device with more memory"]
        else:
            remedies.append("fewer ranks, or more memory")
        return remedies

    def disk_bytes(self) -> dict[str, int]:
        """Return the most that checkpoints and exports take: each is written beside the one that it replaces."""
        export_bytes = self.drafter.census.num_weights * self.shape.element_size
        return {"checkpoints": (NUM_KEPT + 1) * self.drafter.checkpoint_bytes, "drafter": 2 * export_bytes}

    def check_disk(self, folder: Path) -> None:
        """Refuse a new run that could not save even once, and warn of one that may fill the disk later."""
        free = free_disk(folder)
        needed = self.disk_bytes()
        total = sum(needed.values())
        finding = f"The run takes up to {total / _GIB:.1f} GiB, and {folder} has {free / _GIB:.1f} free."
        if free < self.drafter.checkpoint_bytes + needed["drafter"] // 2:
            raise InputError(f"{finding} Not even one checkpoint fits. Make room, or choose another --out.")
        if free < total:
            log.warning(finding)


def recommend(estimates: list[Estimate]) -> Estimate | None:
    """Return the fastest layout that fits, preferring those that fit with room to spare."""

    def merit(estimate: Estimate) -> tuple[bool, float]:
        speed = estimate.batches_per_second
        if estimate.layout.num_targets:
            speed /= _MIN_GAIN_OF_A_SPLIT
        return estimate.load < _SAFE_LOAD, speed

    return max((estimate for estimate in estimates if estimate.fits), key=merit, default=None)
