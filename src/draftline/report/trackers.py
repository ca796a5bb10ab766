"""Pass rows of metrics on to TensorBoard and Weights & Biases. A tracker that fails is dropped, and the run goes on."""

import hashlib
import importlib.util
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

from draftline.config import TrainConfig
from draftline.errors import InputError
from draftline.report.run import read_run
from draftline.run.folder import RunFolder
from draftline.run.metrics import Row
from draftline.system.progress import log


class _Tracker(NamedTuple):
    """An open connection to one service."""

    add: Callable[[Row], None]
    close: Callable[[], None]


def _open_tensorboard(folder: RunFolder, first_step: int) -> _Tracker:
    """Events from `first_step` on, which a killed launch may have left, are hidden."""
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_step, flush_secs=10)

    def add(row: Row) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    return _Tracker(add, writer.close)


def _open_wandb(folder: RunFolder, first_step: int) -> _Tracker:
    """The id follows from the folder and from when its first run began, so a resumed run carries on its charts."""
    import wandb

    origin = f"{folder.path} {folder.lock.stat().st_mtime_ns}"
    run = wandb.init(
        id=hashlib.sha256(origin.encode()).hexdigest()[:16],
        resume="allow",
        name=folder.path.name,
        dir=folder.path,
        config=asdict(read_run(folder).config),
        allow_val_change=True,
        settings=wandb.Settings(console="off", login_timeout=30),
    )
    run.define_metric("*", step_metric="step")
    return _Tracker(run.log, run.finish)


class Trackers:
    """The trackers that the config asks for.

    They are opened by the first row, which under torchrun reaches one process only.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._folder = RunFolder(config.out)
        self._openers: dict[str, Callable[[RunFolder, int], _Tracker]] = {}
        if config.tensorboard:
            self._openers["tensorboard"] = _open_tensorboard
        if config.wandb:
            self._openers["wandb"] = _open_wandb
        self._open: dict[str, _Tracker] = {}
        for name in self._openers:
            if importlib.util.find_spec(name) is None:
                raise InputError(f"--{name} needs a package that is not installed. Run `pip install {name}`.")

    def add(self, row: Row) -> None:
        numbers = {key: value for key, value in row.items() if value is not None}
        for name, opener in list(self._openers.items()):
            try:
                if name not in self._open:
                    self._open[name] = opener(self._folder, row["step"])
                self._open[name].add(numbers)
            except Exception as error:
                del self._openers[name]
                log.warning(f"--{name} failed, and the run goes on without it: {error}")

    def close(self) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            try:
                tracker.close()
            except Exception as error:
                log.warning(f"--{name} may have lost its last rows: {error}")
