"""A drafter rank's loop: batches, update, validation, metrics, checkpoint."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from draftline.drafter.layout import export
from draftline.errors import RunError, Stopped
from draftline.evaluate.walk import walk
from draftline.hardware import peak_memory, synchronize
from draftline.progress import advance, log
from draftline.train import checkpoints
from draftline.train.checkpoints import Position
from draftline.train.exchange import Effort, Feed
from draftline.train.job import Job
from draftline.train.optimizer import Optimizer
from draftline.train.pace import Pace
from draftline.train.placement import Item, Stream
from draftline.train.step import Step
from draftline.train.stopping import StopRequest

_MOST_SKIPPED_IN_A_ROW = 5
_SECONDS_BETWEEN_CHECKPOINTS = 600


class Sums(NamedTuple):
    """Over some batches and all drafter ranks."""

    loss: float
    weight: float
    correct: float
    slots: float
    squared_norm: float
    tokens: float
    walked_tokens: float
    walked_rounds: float

    def figures(self, prefix: str = "") -> dict[str, float | None]:
        """Batches without an anchor have a loss of 0. JSON has no number for one that is not finite."""
        loss = self.loss / (self.weight or 1)
        return {
            f"{prefix}loss": loss if math.isfinite(loss) else None,
            f"{prefix}accuracy": self.correct / (self.slots or 1),
        }


@dataclass
class Loop:
    job: Job
    stream: Stream
    feed: Feed
    step: Step
    optimizer: Optimizer
    position: Position
    stop: StopRequest

    def run(self) -> None:
        job, position, team = self.job, self.position, self.optimizer.team
        pace, saved_at, first_step, signal_number = Pace(job.layout), time.monotonic(), position.step + 1, 0
        start = {f"start_{key}": value for key, value in self._validate()[0].items()} if position.step == 0 else {}
        while position.step < job.recipe.steps and not signal_number:
            position.step += 1
            row, tokens = self._train()
            validation, validation_tokens = self._validate()
            row, tokens, start = row | start | validation, tokens + validation_tokens, {}
            is_due = self._is_checkpoint_due(time.monotonic() - saved_at)
            readings = team.watchdog.seconds_waited, peak_memory(self.step.totals.device), *self.feed.effort()
            table = team.gather([self.stop.signal_number, is_due, *readings])
            signal_number, is_due = int(table[:, 0].max()), bool(table[0, 1])
            waited, memory, *effort = table[:, 2:].mean(0).tolist()
            self._report(row | pace.record(tokens, waited, memory, Effort(*effort)))
            if position.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
                raise RunError(
                    f"The loss or its gradient was not finite in {position.skipped_in_a_row} steps in a row, up to "
                    f"step {position.step}. Start a new run with a lower --learning-rate, or with --precision fp32."
                )
            if is_due or signal_number:
                checkpoints.save(job.folder, self.optimizer, position)
                saved_at = time.monotonic()
                self._say(f"Saved step {position.step:,}. {pace.describe()}")
            if (position.step - first_step) * job.recipe.batches_per_step >= job.layout.size:
                team.watchdog.started_up()
        self.feed.close()
        if team.index == 0 and (position.best_step is None or not job.folder.drafter.exists()):
            export(self.step.drafter, job.folder.drafter)
        if position.step < job.recipe.steps:
            raise Stopped(signal_number)

    def _train(self) -> tuple[dict[str, Any], float]:
        position = self.position
        sums = self._go_through(self.stream.training(position.step), is_training=True)
        rate, norm = self.job.recipe.rate_at(position.step), math.sqrt(sums.squared_norm) / (sums.weight or 1)
        row: dict[str, Any] = {"step": position.step, **sums.figures(), "learning_rate": rate}
        is_finite = math.isfinite(sums.loss) and math.isfinite(norm)
        if is_finite and sums.weight:
            self.optimizer.update(rate, sums.weight, norm)
            self.step.weights_changed()
        else:
            self.optimizer.clear_gradients()
        if is_finite:
            position.skipped_in_a_row = 0
            row["gradient_norm"] = norm
        else:
            position.skipped += 1
            position.skipped_in_a_row += 1
            self._say(f"Skipped step {position.step}: its loss or gradient is not finite ({position.skipped} so far).")
        return row | {"skipped_steps": position.skipped}, sums.tokens

    def _validate(self) -> tuple[dict[str, Any], float]:
        """If it is due. The best drafter so far is exported at once."""
        position, items = self.position, self.stream.validation(self.position.step)
        if not items:
            return {}, 0
        sums = self._go_through(items, is_training=False)
        if not sums.walked_rounds:
            return {}, sums.tokens
        length, drafter = sums.walked_tokens / sums.walked_rounds, self.job.folder.drafter
        self._say(f"Step {position.step:,}: acceptance length {length:.3f} on held-out answers.")
        if self.optimizer.team.index == 0 and (length >= position.best_acceptance_length or not drafter.exists()):
            position.best_step, position.best_acceptance_length = position.step, length
            export(self.step.drafter, drafter)
        return sums.figures("validation_") | {"validation_acceptance_length": length}, sums.tokens

    def _go_through(self, items: list[Item], *, is_training: bool) -> Sums:
        team, tokens, walked = self.optimizer.team, 0, np.zeros(2)
        for item in items:
            self.feed.reach(item)
            if self.job.layout.drafter_of(item) == team.ranks[team.index]:
                batch = self.stream.batch(item)
                self.feed.fill(item, batch, self.step.features)
                if is_training:
                    self.step.run(batch)
                else:
                    walked += walk(batch.anchors, self.step.validate(batch))
                tokens += batch.num_tokens
                team.watchdog.progress()
                if self.job.layout.size > 1:  # so that this rank's own work is not counted as waiting for others
                    synchronize(self.step.totals.device)
        team.gather()
        squared_norm = self.optimizer.reduce() if is_training else self.step.totals.new_zeros(())
        own = torch.cat([self.step.totals, squared_norm[None]]).tolist()
        self.step.totals.zero_()
        return Sums(*team.gather([*own, tokens, *walked]).sum(0).tolist())

    def _is_checkpoint_due(self, seconds: float) -> bool:
        every, step = self.job.config.checkpoint_every, self.position.step
        return step == self.job.recipe.steps or (step % every == 0 if every else seconds > _SECONDS_BETWEEN_CHECKPOINTS)

    def _report(self, row: dict[str, Any]) -> None:
        if self.optimizer.team.index == 0:
            self.job.folder.add_metrics(row)
            loss = math.nan if row["loss"] is None else row["loss"]
            advance(
                "Training",
                row["step"],
                self.job.recipe.steps,
                f"loss {loss:.3f}  {row['tokens_per_second']:,.0f} tokens/s",
            )

    def _say(self, text: str) -> None:
        if self.optimizer.team.index == 0:
            log.info(text)
