"""Write a run's report and its model card."""

from draftline.errors import InputError
from draftline.evaluate.result import Evaluation
from draftline.report.card import model_card
from draftline.report.page import render_page
from draftline.report.run import Run, read_run
from draftline.report.served import RunDrafter, write_served
from draftline.run import outputs
from draftline.run.adoption import adopt
from draftline.run.folder import RunFolder
from draftline.run.identity import read_identity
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


def publish_served(run_drafter: RunDrafter, result: Evaluation) -> None:
    """Add what `eval --engine vllm` measured to a run's report and model card, unless the run is still training."""
    folder = run_drafter.folder
    try:
        with folder.locked():
            adopt(folder, read_identity(folder))
            write_served(run_drafter, result)
            publish(folder)
    except (OSError, InputError) as error:
        reason = str(error).partition(". ")[0]  # the remedy that follows is one for `train`
        log.warning(f"The figures were not added to {folder.report}: {reason}.")
    else:
        log.info(f"Added the figures to {folder.report}.")


def _write_model_card(run: Run) -> None:
    """A card is there to be edited before it is published, so an edited one stays where it is."""
    folder = run.folder
    if outputs.is_edited(folder, folder.model_card):
        log.warning(f"{folder.model_card} has been edited, so its figures are not renewed. Remove it to have them.")
    else:
        outputs.write(folder, folder.model_card, model_card(run))
