"""A drafter rank's loop: batches, update, validation, metrics, checkpoint."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from draftline.distributed.exchange import Feed, TargetUsage
from draftline.distributed.layout import WorkItem
from draftline.distributed.stopping import StopRequest
from draftline.errors import RunError, Stopped
from draftline.formats.zlab import export
from draftline.run import checkpoints
from draftline.run.checkpoints import Position
from draftline.run.job import FORMAT_VERSION, Job
from draftline.run.throughput import Throughput
from draftline.system.files import write_json
from draftline.system.hardware import peak_memory, synchronize
from draftline.system.progress import advance, log
from draftline.target.source import Source
from draftline.train.optimizer import Optimizer
from draftline.train.step import Step
from draftline.train.stream import WorkStream
from draftline.train.validation import Validation

_MOST_SKIPPED_IN_A_ROW = 5
_SECONDS_BETWEEN_CHECKPOINTS = 600

# Is handed each step's row of metrics, and whether a checkpoint has just been saved. Only the lead calls it.
Listener = Callable[[dict[str, Any], bool], None]


class Sums(NamedTuple):
    """Over some batches and all drafter ranks."""

    loss: float
    weight: float
    correct: float
    slots: float
    squared_norm: float
    tokens: float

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
    stream: WorkStream
    feed: Feed
    step: Step
    optimizer: Optimizer
    position: Position
    stop: StopRequest
    source: Source
    listen: Listener
    _latest_length: float = 0.0

    @property
    def _is_main_rank(self) -> bool:
        return self.optimizer.rank_group.index == 0

    def run(self) -> None:
        job, position, rank_group = self.job, self.position, self.optimizer.rank_group
        throughput, saved_at, first_step, signal_number = Throughput(job.layout), time.monotonic(), position.step + 1, 0
        start = {f"start_{key}": value for key, value in self._validate()[0].items()} if position.step == 0 else {}
        while position.step < job.recipe.steps and not signal_number:
            position.step += 1
            row, tokens = self._train()
            validation, validation_tokens = self._validate()
            is_due = self._is_checkpoint_due(time.monotonic() - saved_at)
            readings = rank_group.watchdog.seconds_waited, peak_memory(self.step.totals.device), *self.feed.usage()
            table = rank_group.gather([self.stop.signal_number, is_due, *readings])
            signal_number = int(table[:, 0].max())
            is_saving = bool(table[0, 1] or signal_number)
            waited, memory, *usage = table[:, 2:].mean(0).tolist()
            row |= (
                start | validation | throughput.record(tokens + validation_tokens, waited, memory, TargetUsage(*usage))
            )
            start = {}
            self._record(row)
            self._check_finite()
            if is_saving:
                checkpoints.save(job.folder, self.optimizer, position)
                saved_at = time.monotonic()
                self._say(f"Saved step {position.step:,}. {throughput.describe()}")
            if self._is_main_rank:
                self.listen(row, is_saving)
            if (position.step - first_step) * job.recipe.batches_per_step >= job.layout.size:
                rank_group.watchdog.started_up()
        self.feed.close()
        if self._is_main_rank and (position.best_step is None or not job.folder.drafter.exists()):
            self._export(None)
        if position.step < job.recipe.steps:
            raise Stopped(signal_number)
        if self._is_main_rank and position.best_step == 0:
            log.warning(
                "Training did not beat --init-from on held-out answers, so the export has the seed's weights. "
                "Try a longer run, or a lower --learning-rate."
            )

    def _train(self) -> tuple[dict[str, Any], float]:
        position = self.position
        sums = self._go_through(self.stream.training(position.step))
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

    def _check_finite(self) -> None:
        if self.position.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The loss or its gradient was not finite in {self.position.skipped_in_a_row} steps in a row, up to "
                f"step {self.position.step}. Start a new run with a lower --learning-rate, or with --precision fp32."
            )

    def _validate(self) -> tuple[dict[str, Any], float]:
        """If it is due. The best drafter so far is exported at once."""
        position, stream, items = self.position, self.stream, self.stream.validation(self.position.step)
        if not items:
            return {}, 0
        accepted = torch.zeros(len(items), self.job.recipe.token_budget, dtype=torch.int64)
        sums = self._go_through(items, accepted)
        self.optimizer.rank_group.add_up(accepted)
        validation = Validation(list(map(stream.batch, items)), accepted.numpy(), list(map(stream.sources, items)))
        if (length := validation.acceptance_length) is None:
            return {}, sums.tokens
        self._latest_length = length
        self._say(f"Step {position.step:,}: acceptance length {length:.3f} on held-out answers.")
        if self._is_main_rank and (length >= position.best_acceptance_length or not self.job.folder.drafter.exists()):
            position.best_step, position.best_acceptance_length = position.step, length
            self._export(validation)
        return sums.figures("validation_") | {"validation_acceptance_length": length}, sums.tokens

    def _export(self, validation: Validation | None) -> None:
        folder = self.job.folder
        folder.validation.unlink(missing_ok=True)  # it describes the export, whatever moment a kill comes at
        export(self.step.drafter, folder.drafter)
        if validation:
            details = validation.details(self.job.spec.block_size, self.source.chat.template.decode)
            write_json(folder.validation, {"format_version": FORMAT_VERSION, "step": self.position.step, **details})

    def _go_through(self, items: list[WorkItem], accepted: torch.Tensor | None = None) -> Sums:
        """Train on this rank's items or, given `accepted`, validate them and fill their rows of it."""
        rank_group, tokens = self.optimizer.rank_group, 0
        for item in items:
            self.feed.reach(item)
            if self.job.layout.drafter_of(item) == rank_group.ranks[rank_group.index]:
                batch = self.stream.batch(item)
                self.feed.fill(item, batch, self.step.features)
                if accepted is None:
                    self.step.run(batch)
                else:
                    accepted[item.number, : len(batch.anchors)] = torch.from_numpy(self.step.validate(batch))
                tokens += batch.num_tokens
                rank_group.watchdog.progress()
                if self.job.layout.size > 1:  # so that this rank's own work is not counted as waiting for others
                    synchronize(self.step.totals.device)
        rank_group.gather()
        squared_norm = self.optimizer.reduce() if accepted is None else self.step.totals.new_zeros(())
        own = torch.cat([self.step.totals, squared_norm[None]]).tolist()
        self.step.totals.zero_()
        return Sums(*rank_group.gather([*own, tokens]).sum(0).tolist())

    def _is_checkpoint_due(self, seconds: float) -> bool:
        every, step = self.job.config.checkpoint_every, self.position.step
        return step == self.job.recipe.steps or (step % every == 0 if every else seconds > _SECONDS_BETWEEN_CHECKPOINTS)

    def _record(self, row: dict[str, Any]) -> None:
        if not self._is_main_rank:
            return
        self.job.folder.add_metrics(row)
        parts = [f"loss {math.nan if row['loss'] is None else row['loss']:.3f}"]
        if length := self._latest_length or self.position.best_acceptance_length:
            parts.append(f"acceptance length {length:.3f}")
        parts.append(f"{row['tokens_per_second']:,.0f} tokens/s")
        roles = [role for role in ("target", "drafter") if f"{role}_waiting" in row and self.job.layout.size > 1]
        parts += [f"{role}s wait {row[f'{role}_waiting']:.0%}" for role in roles]
        advance("Training", row["step"], self.job.recipe.steps, "  ".join(parts))

    def _say(self, text: str) -> None:
        if self._is_main_rank:
            log.info(text)
