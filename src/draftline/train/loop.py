"""A drafter rank's loop: train a step, validate, record metrics, save a checkpoint."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from draftline.distributed.exchange import TargetUsage
from draftline.distributed.stopping import StopRequest
from draftline.errors import RunError, Stopped
from draftline.run import checkpoints, metrics
from draftline.run.metrics import Row
from draftline.run.throughput import Throughput
from draftline.system.hardware import peak_memory
from draftline.system.progress import advance, log
from draftline.train.best import BestDrafter
from draftline.train.trainer import Outcome, Trainer

_MAX_SKIPPED_IN_A_ROW = 5
_SECONDS_BETWEEN_CHECKPOINTS = 600

# Is handed each step's row of metrics, and whether a checkpoint has just been saved. Only the main rank calls it.
Listener = Callable[[Row, bool], None]


class Agreement(NamedTuple):
    """What the drafter ranks settle together at the end of a step."""

    signal_number: int  # 0 unless some rank has been asked to stop
    is_saving: bool
    speed: Row  # the step's columns of time and memory


class Loop:
    """Runs a job from the trainer's position to its last step, or until a signal comes."""

    def __init__(self, trainer: Trainer, best: BestDrafter | None, stop: StopRequest, listen: Listener) -> None:
        """`best` is None on all but the main rank."""
        self.trainer = trainer
        self.best = best
        self.stop = stop
        self.listen = listen
        self.job = trainer.job
        self.position = trainer.position
        self.rank_group = trainer.optimizer.rank_group
        self._is_main_rank = self.rank_group.index == 0
        self._throughput = Throughput(self.job.layout, self.rank_group, has_engines=self.job.config.features == "vllm")
        self._saved_at = time.monotonic()
        self._first_step = self.position.step + 1
        self._shown_length = self.position.best_acceptance_length
        self._has_put_off_validation = False

    def run(self, lacks_validation: bool) -> None:
        """`lacks_validation` says that the step at which the run stands has not been validated."""
        start_columns = {}
        if lacks_validation and self.trainer.is_validation_due():
            start_columns = self._validate_start()

        signal_number = 0
        while self.position.step < self.job.recipe.steps and not signal_number:
            trained = self.trainer.train_step()
            validated = self._validate_unless_stopping()
            agreement = self._agree(trained.tokens + validated.tokens)
            signal_number = agreement.signal_number
            row = trained.columns | start_columns | validated.columns | agreement.speed
            start_columns = {}
            self._record(row)
            self._check_finite()
            if agreement.is_saving:
                self._save()
            if self._is_main_rank:
                self.listen(row, agreement.is_saving)
            self._note_start_up()

        self.trainer.feed.close()
        self._export_if_unvalidated()
        if self.position.step < self.job.recipe.steps or self._has_put_off_validation:
            raise Stopped(signal_number)
        self._warn_if_no_gain()

    def _validate_start(self) -> Row:
        """Validate an initial checkpoint, or a step whose validation a stop put off. Returns the next row's share."""
        columns = self._validate().columns
        if self.position.step == 0:
            return {f"start_{name}": value for name, value in columns.items()}
        if self._is_main_rank:
            self.listen(metrics.extend_last_row(self.job.folder, columns), False)
        return {}

    def _validate_unless_stopping(self) -> Outcome:
        """Validate if that is due. A scheduler kills soon after its SIGTERM, so a stop leaves it to the next launch.

        All drafter ranks decide alike, and the exchange can be closed at any point of a round.
        """
        if not self.trainer.is_validation_due():
            return Outcome({}, 0)
        if self.rank_group.gather([self.stop.signal_number]).any():
            self._has_put_off_validation = True
            return Outcome({}, 0)
        return self._validate()

    def _validate(self) -> Outcome:
        """Validate, and export the drafter at once if it is the best so far."""
        outcome = self.trainer.validate()
        if outcome.validation is None or self.best is None:
            return outcome
        self._shown_length = outcome.columns["validation_acceptance_length"]
        log.info(f"Step {self.position.step:,}: acceptance length {self._shown_length:.3f} on held-out answers.")
        self.best.offer(self.position.step, outcome.validation)
        export = self.best.export
        if export and export.acceptance_length is not None:
            self.position.best_step = export.step
            self.position.best_acceptance_length = export.acceptance_length
        return outcome

    def _agree(self, tokens: float) -> Agreement:
        """Any rank's signal stops them all, and the main rank's clock decides on a checkpoint."""
        own_readings = [
            self.rank_group.watchdog.seconds_waited,
            peak_memory(self.trainer.step.totals.device),
            *self.trainer.feed.usage(),
        ]
        table = self.rank_group.gather([self.stop.signal_number, self._is_checkpoint_due(), *own_readings])
        signal_number = int(table[:, 0].max())
        is_due = bool(table[0, 1])
        waited, memory, *usage = table[:, 2:].mean(0).tolist()
        speed = self._throughput.record(tokens, waited, memory, TargetUsage(*usage))
        return Agreement(signal_number, is_saving=is_due or signal_number != 0, speed=speed)

    def _is_checkpoint_due(self) -> bool:
        if self.position.step == self.job.recipe.steps:
            return True
        if every := self.job.config.checkpoint_every:
            return self.position.step % every == 0
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def _record(self, row: Row) -> None:
        """Add the row to metrics.jsonl, and show it as progress."""
        if not self._is_main_rank:
            return
        if self.position.skipped_in_a_row:
            log.info(f"Skipped step {row['step']}: its loss or gradient is not finite ({row['skipped_steps']} so far).")
        metrics.add_row(self.job.folder, row)
        status = _describe_row(row, self._shown_length, has_peers=self.job.layout.size > 1)
        advance("Training", row["step"], self.job.recipe.steps, status)

    def _check_finite(self) -> None:
        if self.position.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The loss or its gradient was not finite in {self.position.skipped_in_a_row} steps in a row, up to "
                f"step {self.position.step}. Start a new run with a lower --learning-rate, or with --precision fp32."
            )

    def _save(self) -> None:
        checkpoints.save(self.job.folder, self.trainer.optimizer, self.position)
        self._saved_at = time.monotonic()
        if self._is_main_rank:
            log.info(f"Saved step {self.position.step:,}. {self._throughput.describe()}")

    def _note_start_up(self) -> None:
        """Once every rank has had a batch, compiling is over and the shorter timeout applies."""
        num_batches = (self.position.step - self._first_step) * self.job.recipe.batches_per_step
        if num_batches >= self.job.layout.size:
            self.rank_group.watchdog.started_up()

    def _export_if_unvalidated(self) -> None:
        """A launch always ends with a drafter: the present one, if validation has not chosen any."""
        if self.best:
            self.best.offer(self.position.step, None)

    def _warn_if_no_gain(self) -> None:
        if self.best and self.best.export and self.best.export.step == 0:
            log.warning(
                "Training did not beat --init-from on held-out answers, so the export has the initial checkpoint's "
                "weights. Try a longer run, or a lower --learning-rate."
            )


def _describe_row(row: Row, acceptance_length: float, has_peers: bool) -> str:
    """The text beside the progress bar. `acceptance_length` is the latest, or 0 before the first validation."""
    loss = math.nan if row["loss"] is None else row["loss"]
    parts = [f"loss {loss:.3f}"]
    if acceptance_length:
        parts.append(f"acceptance length {acceptance_length:.3f}")
    parts.append(f"{row['tokens_per_second']:,.0f} tokens/s")
    for role in ("target", "drafter"):
        if has_peers and f"{role}_waiting" in row:
            parts.append(f"{role}s wait {row[f'{role}_waiting']:.0%}")
    return "  ".join(parts)
