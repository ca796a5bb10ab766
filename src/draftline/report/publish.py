"""Write a run's report and its model card."""

from draftline.report.card import model_card
from draftline.report.page import render_page
from draftline.report.run import read_run
from draftline.run.folder import RunFolder
from draftline.system.files import write_text
from draftline.system.progress import log


def publish(folder: RunFolder) -> None:
    """A run is worth more than its report, so a failure here is only a warning."""
    try:
        run = read_run(folder)
        write_text(folder.report, render_page(run))
        if folder.drafter.exists():
            write_text(folder.drafter / "README.md", model_card(run))
    except (OSError, ValueError) as error:
        log.warning(f"Could not write {folder.report} or the model card: {error}")
