"""Write a run's report and its model card."""

from draftline.report.card import model_card
from draftline.report.page import render_page
from draftline.report.run import Run, read_run
from draftline.run import outputs
from draftline.run.folder import RunFolder
from draftline.system.progress import log


def publish(folder: RunFolder) -> None:
    """Renew report.html and the model card. A run is worth more than its report, so a failure is only a warning."""
    try:
        run = read_run(folder)
        outputs.write(folder, folder.report, render_page(run))
        if folder.drafter_weights.exists():
            _write_model_card(run)
    except (OSError, ValueError) as error:
        log.warning(f"Could not write {folder.report} or the model card: {error}")


def _write_model_card(run: Run) -> None:
    """A card is there to be edited before it is published, so an edited one stays where it is."""
    folder = run.folder
    if outputs.is_edited(folder, folder.model_card):
        log.warning(f"{folder.model_card} has been edited, so its figures are not renewed. Remove it to have them.")
    else:
        outputs.write(folder, folder.model_card, model_card(run))
