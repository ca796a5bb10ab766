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
from draftline.target.source import Source

_CONTEXT_BYTES = 700 << 20  # CUDA's own, in each process
_WORTH_A_SPLIT = 1.05
_SAFE_LOAD = 0.95
_WORTH_A_TRY = 1.1  # the forecast is not exact enough to refuse a load below this


class Cluster(NamedTuple):
    card: DeviceSpec
    num_devices: int
    devices_per_node: int
    network: float = 50e9  # bytes a second in and out of a node


class Batches(NamedTuple):
    """What the data makes of a batch, on average."""

    num_anchors: float
    context: float  # tokens before a token in its document
    longest_document: int


@dataclass(frozen=True)
class Estimate:
    """Bytes are one rank's. Colocated, `drafter_bytes` holds the target too."""

    layout: Layout
    target_bytes: int
    drafter_bytes: int
    load: float  # the least share of its memory that the fullest device can do with
    batches_per_step: int
    step_seconds: float

    @property
    def fits(self) -> bool:
        return self.load < 1

    @property
    def batches_per_second(self) -> float:
        return self.batches_per_step / self.step_seconds


class Estimator:
    def __init__(
        self,
        config: TrainConfig,
        source: Source,
        recipe: Recipe,
        spec: DrafterSpec,
        cluster: Cluster,
        batches: Batches | None = None,
    ) -> None:
        """`config` has its number formats settled. Before the data is read, `batches` are guessed."""
        self.config, self.cluster, needs_teacher = config, cluster, recipe.loss_options.needs_teacher
        self.shape = StepShape(spec, recipe.token_budget, recipe.anchors, str(config.precision), needs_teacher)
        self.drafter = DrafterCost(self.shape, recipe.optimizer, cluster.card)
        last_tap = spec.num_target_layers - 1 if needs_teacher else max(spec.taps)
        self.target = TargetCost(source, last_tap, str(config.target_precision), cluster.card)
        self.recipe, self.batches = recipe, batches or Batches(recipe.anchors, recipe.max_length / 4, 0)

    def estimate(self, layout: Layout) -> Estimate:
        shape, card, batches = self.shape, self.cluster.card, self.batches
        passing = shape.target_activation_bytes(batches.longest_document)
        target, drafter = self.target.resident_bytes + passing, self.drafter.resident_bytes(layout.num_drafters)
        if layout.num_targets:
            target += layout.round_size // layout.num_targets * shape.feature_bytes
            drafter += layout.round_size // layout.num_drafters * shape.feature_bytes
        else:
            target, drafter = 0, drafter + target
        room = card.memory - _CONTEXT_BYTES
        memory_plan = shape.choose_memory_plan(usable(room - drafter), self.config.gradient_checkpointing)
        least = drafter + shape.activation_bytes(shape.choose_memory_plan(0, self.config.gradient_checkpointing))
        drafter += shape.activation_bytes(memory_plan)
        if card.is_gpu:
            load = max(target, least) / room
        else:  # the ranks of a node share its memory
            total = target * layout.num_targets + least * layout.num_drafters
            load = total * min(1, self.cluster.devices_per_node / layout.size) / card.memory
        count = self.recipe.batches_per_step or layout.num_drafters
        seconds = self._step_seconds(
            layout, count, self.drafter.batch_seconds(memory_plan, batches.num_anchors, batches.context)
        )
        return Estimate(layout, target, drafter, load, count, seconds)

    def _step_seconds(self, layout: Layout, num_batches: int, drafting: float) -> float:
        """Nothing is hidden behind a transfer: ranks wait for features, gradients and weights."""
        cluster, num_targets, num_drafters = self.cluster, layout.num_targets, layout.num_drafters
        featuring = self.target.batch_seconds(self.shape.token_budget, self.batches.context)
        turns, per_node = math.ceil(num_batches / num_drafters), cluster.devices_per_node
        rest = self.drafter.update_seconds(num_drafters)
        if num_drafters > 1:
            is_spread = layout.main_rank // per_node != (layout.size - 1) // per_node
            rest += self.drafter.exchanged_bytes / min(cluster.card.link, cluster.network if is_spread else math.inf)
        if not num_targets:
            return turns * (featuring + drafting) + rest
        fewest, link = min(num_targets, num_drafters), cluster.card.link
        if layout.size > per_node:  # a role's ranks sit together, and share their node's network
            link = min(link, cluster.network / min(per_node, fewest))
        sending = num_batches / fewest * self.shape.feature_bytes / link
        return max(num_batches / num_targets * featuring, turns * drafting + rest) + sending

    def all_layouts(self, size: int) -> list[Estimate]:
        """The colocated one, and each split."""
        return [self.estimate(Layout(count, size - count)) for count in range(size)]

    def candidates(self) -> list[Estimate]:
        """Those that the user's rank counts leave open."""
        config, size = self.config, self.cluster.num_devices
        if config.target_ranks is None and config.drafter_ranks is None and self.cluster.card.is_gpu:
            return self.all_layouts(size)
        num_targets = config.target_ranks or 0
        return [self.estimate(Layout(num_targets, config.drafter_ranks or max(1, size - num_targets)))]

    def shortfall(self, estimates: list[Estimate]) -> str:
        """Words for when none of them fits."""
        card, best = self.cluster.card, min(estimates, key=lambda one: one.load)
        role = "a target rank" if best.target_bytes > best.drafter_bytes else "a drafter rank"
        role = role if best.layout.num_targets else "the target and the drafter together"
        remedies = []
        if self.config.target_precision != "fp8" and "fp8" in card.tflops and self.target.has_fast_path:
            remedies.append("--target-precision fp8")
        if self.target.resident_bytes < card.memory:
            remedies += ["GPUs of the target's own (--target-ranks)"] * (card.is_gpu and not best.layout.num_targets)
            remedies.append("lower --layers or --token-budget")
        remedies.append("a device with more memory" if card.is_gpu else "fewer ranks, or more memory")
        need = max(best.target_bytes, best.drafter_bytes) / 2**30
        return (
            f"The run does not fit: {role} would need {need:.1f} GiB, and the run {best.load:.0%} of the memory of "
            f"{card.name}. Try {', or '.join(remedies)}."
        )

    def choose(self) -> Layout:
        estimates = self.candidates()
        if best := recommend(estimates):
            return best.layout
        nearest = min(estimates, key=lambda one: one.load)
        if nearest.load > _WORTH_A_TRY:
            raise InputError(f"{self.shortfall(estimates)} `draftline plan` tries options without loading anything.")
        log.warning(f"The run may not fit: it is forecast to take {nearest.load:.0%} of the memory.")
        return nearest.layout

    def disk_bytes(self) -> dict[str, int]:
        """At the most: each is written beside its forerunner."""
        export = self.drafter.census.num_weights * self.shape.element_size
        return {"checkpoints": (NUM_KEPT + 1) * self.drafter.checkpoint_bytes, "drafter": 2 * export}

    def check_disk(self, folder: Path) -> None:
        """For a new run."""
        free, disk = free_disk(folder), self.disk_bytes()
        words = f"The run takes up to {sum(disk.values()) / 2**30:.1f} GiB, and {folder} has {free / 2**30:.1f} free."
        if free < self.drafter.checkpoint_bytes + disk["drafter"] // 2:
            raise InputError(f"{words} Not even one checkpoint fits. Make room, or choose another --out.")
        if free < sum(disk.values()):
            log.warning(words)


def recommend(estimates: list[Estimate]) -> Estimate | None:
    """The fastest that fits, safely if possible. A split must be clearly faster: any error leaves one role waiting."""
    return max(
        (one for one in estimates if one.fits),
        key=lambda one: (
            one.load < _SAFE_LOAD,
            one.batches_per_second / _WORTH_A_SPLIT ** bool(one.layout.num_targets),
        ),
        default=None,
    )
