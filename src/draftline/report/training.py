"""`train` as the user calls it: the run, with the report, the model card and the trackers listening."""

from typing import Any

from draftline.config import TrainConfig
from draftline.files import write_text
from draftline.progress import log
from draftline.report.card import model_card
from draftline.report.page import render_page
from draftline.report.run import read_run
from draftline.report.trackers import Trackers
from draftline.train.command import TrainResult, run_training
from draftline.train.folder import RunFolder


def train(config: TrainConfig) -> TrainResult | None:
    """Under torchrun, every process calls this; the first drafter rank gets the result and the others None."""
    folder, trackers = RunFolder(config.out), Trackers(config)

    def listen(row: dict[str, Any], is_saved: bool) -> None:
        trackers.add(row)
        if is_saved:
            _publish(folder)

    try:
        result = run_training(config, listen)
    finally:
        trackers.close()
    if result:
        _publish(folder)
    return result


def _publish(folder: RunFolder) -> None:
    """A run is worth more than its report, so a failure here is only a warning."""
    try:
        run = read_run(folder)
        write_text(folder.report, render_page(run))
        if folder.drafter.exists():
            write_text(folder.drafter / "README.md", model_card(run))
    except (OSError, ValueError) as error:
        log.warning(f"Could not write {folder.report} or the model card: {error}")
