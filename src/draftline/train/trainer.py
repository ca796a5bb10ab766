"""One training step or one validation, over all drafter ranks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.distributed.exchange import Feed
from draftline.distributed.layout import WorkItem
from draftline.run.checkpoints import Position
from draftline.run.job import Job
from draftline.run.metrics import Row
from draftline.system.hardware import synchronize
from draftline.train.feature_scales import FeatureScales, measure_exponents
from draftline.train.optimizer import Optimizer
from draftline.train.step import Step
from draftline.train.stream import WorkStream
from draftline.train.validation import Validation


class Sums(NamedTuple):
    """Totals over some batches and all drafter ranks."""

    loss: float
    weight: float
    correct: float
    slots: float
    squared_norm: float  # of the summed gradient
    tokens: float

    def columns(self, prefix: str = "") -> Row:
        """The loss and the accuracy. Batches without an anchor have a loss of 0."""
        loss = self.loss / (self.weight or 1)
        return {
            f"{prefix}loss": loss if math.isfinite(loss) else None,  # JSON has no number for the others
            f"{prefix}accuracy": self.correct / (self.slots or 1),
        }


class Outcome(NamedTuple):
    """What a training step or a validation gave. Every drafter rank gets the same."""

    columns: Row  # for the step's row of metrics
    tokens: float
    validation: Validation | None = None  # None for a training step, or if no held-out answer has an anchor


@dataclass
class Trainer:
    """Runs batches through the drafter. Every drafter rank makes the same calls, in the stream's order."""

    job: Job
    stream: WorkStream
    feed: Feed
    step: Step
    optimizer: Optimizer
    position: Position
    scales: FeatureScales

    def train_step(self) -> Outcome:
        """Go on to the next step. Its update is skipped if the loss or the gradient is not finite."""
        position = self.position
        position.step += 1
        sums = self._run_batches(self.stream.training(position.step))
        learning_rate = self.job.recipe.rate_at(position.step)
        gradient_norm = math.sqrt(sums.squared_norm) / (sums.weight or 1)
        is_finite = math.isfinite(sums.loss) and math.isfinite(gradient_norm)
        if is_finite and sums.weight:
            self.optimizer.update(learning_rate, sums.weight, gradient_norm)
            self.step.weights_changed()
        else:
            self.optimizer.clear_gradients()

        columns = {"step": position.step, **sums.columns(), "learning_rate": learning_rate}
        if is_finite:
            position.skipped_in_a_row = 0
            columns["gradient_norm"] = gradient_norm
        else:
            position.skipped += 1
            position.skipped_in_a_row += 1
        columns["skipped_steps"] = position.skipped
        return Outcome(columns, sums.tokens)

    def is_validation_due(self) -> bool:
        return bool(self.stream.validation(self.position.step))

    def validate(self) -> Outcome:
        """Go through the held-out batches. Call only when that is due."""
        items = self.stream.validation(self.position.step)
        accepted = torch.zeros(len(items), self.job.recipe.token_budget, dtype=torch.int64)
        sums = self._run_batches(items, accepted)
        self.optimizer.rank_group.add_up(accepted)
        batches = [self.stream.batch(item) for item in items]
        sources = [self.stream.sources(item) for item in items]
        validation = Validation(batches, accepted.numpy(), sources)
        if validation.acceptance_length is None:
            return Outcome({}, sums.tokens)
        columns = sums.columns("validation_") | {"validation_acceptance_length": validation.acceptance_length}
        return Outcome(columns, sums.tokens, validation)

    def _run_batches(self, items: list[WorkItem], accepted: Tensor | None = None) -> Sums:
        """Train on this rank's items or, given `accepted` [items, anchors], validate them and fill their rows of it."""
        rank_group = self.optimizer.rank_group
        own_rank = rank_group.ranks[rank_group.index]
        tokens = 0
        for item in items:
            self.feed.reach(item)
            batch = None
            if self.job.layout.drafter_of(item) == own_rank:
                batch = self.stream.batch(item)
                self.feed.fill(item, batch, self.step.features)
            if self.job.recipe.feature_scaling and self.position.feature_exponents is None:
                self._settle_scales(item, batch)
            if batch is not None:
                self._run_batch(item, batch, accepted)
                tokens += batch.num_tokens
        rank_group.gather()

        squared_norm = self.optimizer.reduce() if accepted is None else self.step.totals.new_zeros(())
        own_sums = torch.cat([self.step.totals, squared_norm[None]]).tolist()
        self.step.totals.zero_()
        return Sums(*rank_group.gather([*own_sums, tokens]).sum(0).tolist())

    def _settle_scales(self, item: WorkItem, batch: Batch | None) -> None:
        """Measure the feature scales on the run's first item, for all ranks. Only its own rank has its `batch`."""
        rank_group = self.optimizer.rank_group
        features = self.step.features[:, : self.job.spec.feature_size]
        exponents = features.new_zeros(features.shape[1], dtype=torch.float32)
        if batch is not None:
            exponents = measure_exponents(batch, features)
        rank_group.broadcast(rank_group.ranks.index(self.job.layout.drafter_of(item)), exponents)
        self.position.feature_exponents = exponents.int().tolist()
        self.scales.set(self.position.feature_exponents)
        if self.job.recipe.init_from:  # whose weights are made for plain features
            self.optimizer.load(self._read_unfolded, self.optimizer.num_updates)
            self.step.weights_changed()

    def _read_unfolded(self, name: str, part: str) -> Tensor | None:
        """For `Optimizer.load`: the master of `fc` for scaled features. All else stays."""
        if (name, part) != ("fc.weight", "master"):
            return None
        assert self.scales.values is not None
        return self.optimizer.state[name][part] / self.scales.values

    def _run_batch(self, item: WorkItem, batch: Batch, accepted: Tensor | None) -> None:
        """Run the batch whose features have just been filled."""
        self.scales.apply(self.step.features)
        if accepted is None:
            self.step.run(batch)
        else:
            accepted[item.number, : len(batch.anchors)] = torch.from_numpy(self.step.validate(batch))
        self.optimizer.rank_group.watchdog.progress()
        if self.job.layout.size > 1:  # so that this rank's own work is not counted as waiting for others
            synchronize(self.step.totals.device)
