"""Tiny runs whose validations and stops follow a script."""

import os
import signal
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

from draftline.cli import main
from draftline.run.result import ClosingScore
from draftline.train.trainer import Trainer
from draftline.train.validation import Validation
from tests.helpers import SMALL_RUN

STEPS = 6
PEAK_AT_2 = (2.0, 5.0, 3.0, 3.0, 4.0, 4.5)  # the acceptance length after each step
PEAK_AT_5 = (2.0, 5.0, 3.0, 3.0, 6.0, 4.5)
STOPPED = 143


def launch(*arguments, lengths=None, stop_at=None):
    """The exit status of `draftline train`. SIGTERM comes during the step `stop_at`. The closing score is left out."""
    steps = [stop_at]
    train_step = Trainer.train_step

    def watched(trainer):
        step = trainer.position.step + 1
        steps.append(step)
        if step == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(trainer)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(Trainer, "train_step", watched))
        patches.enter_context(mock.patch("draftline.commands.train.score", return_value=ClosingScore(1.5)))
        if lengths:
            scripted = property(lambda self: lengths[steps[-1] - 1] if len(steps) > 1 else 1.0)
            patches.enter_context(mock.patch.object(Validation, "acceptance_length", scripted))
        return main(["train", *map(str, arguments)])


@dataclass
class Command:
    """One command line, for any folder."""

    target: str
    data: str

    def flags(self, out):
        options = SMALL_RUN | {"layers": 1, "steps": STEPS, "validate_every": 1, "checkpoint_every": 1}
        options |= {"target": self.target, "data": self.data, "out": out}
        return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

    def __call__(self, out, *more, lengths=PEAK_AT_2, stop_at=None):
        return launch(*self.flags(out), *more, lengths=lengths, stop_at=stop_at)


def contents(folder):
    """Every entry below `folder`, with the bytes of each file."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def weights(folder):
    return (folder / "drafter/model.safetensors").read_bytes()
