"""Where a launch starts: from which checkpoint, and what must be made good before it trains."""

from typing import NamedTuple

from draftline.run import checkpoints, metrics, outputs
from draftline.run.exported import read_export
from draftline.run.job import Job
from draftline.run.launches import record_launch
from draftline.run.paths import RunPaths
from draftline.run.result import read_result
from draftline.system.files import remove, remove_scratch
from draftline.system.progress import log


class Start(NamedTuple):
    """All are whole numbers, so that the main rank can send them to the others."""

    steps_done: int = 0
    lacks_validation: int = 0  # 1 if the last step done has no validation, which is then made if it was due
    restore_step: int = 0  # the checkpoint from which to export the best drafter again; 0 if there is no need
    is_over: int = 0  # 1 if there is nothing left to train or export


def prepare_start(job: Job) -> Start:
    """Find where to start, and put the folder into the state that it had there. The main rank calls this."""
    folder = job.folder
    if _has_finished_without_checkpoints(folder, job.recipe.steps):
        log.info(f"The run has finished its {job.recipe.steps:,} steps. Its checkpoints are gone; its drafter stays.")
        record_launch(folder, job.launch, job.recipe.steps)
        return Start(steps_done=job.recipe.steps, is_over=1)

    steps_done = checkpoints.find_newest(folder, known_sound=job.sound_checkpoint)
    record_launch(folder, job.launch, steps_done)
    remove_scratch(folder.path)
    checkpoints.clear_way(folder, steps_done)
    metrics.rewind(folder, steps_done)

    export = read_export(folder)
    if steps_done:
        log.info(f"Resuming after step {steps_done:,} of {job.recipe.steps:,}.")
    elif export and folder.drafter_weights.exists():
        log.warning(
            f"There is no checkpoint in {folder.checkpoints}, so training starts again from step 1. "
            f"The drafter ({export.describe()}) stays until a better one is found."
        )
    return Start(
        steps_done=steps_done,
        lacks_validation=int(_lacks_validation(folder, steps_done)),
        restore_step=_settle_missing_drafter(folder, steps_done),
    )


def _has_finished_without_checkpoints(folder: RunPaths, num_steps: int) -> bool:
    if folder.saved_steps() or not folder.drafter_weights.exists():
        return False
    rows = metrics.read_rows(folder)
    if rows and rows[-1]["step"] != num_steps:  # the result is that of an earlier pass over the same steps
        return False
    return read_result(folder).get("steps") == num_steps


def _lacks_validation(folder: RunPaths, step: int) -> bool:
    """A stop saves without waiting for its step's validation. Step 0 has no row, and is always validated anew."""
    if step == 0:
        return True
    rows = metrics.read_rows(folder)
    return bool(rows) and rows[-1]["step"] == step and "validation_acceptance_length" not in rows[-1]


def _settle_missing_drafter(folder: RunPaths, steps_done: int) -> int:
    """If the export has been moved away, the step of the checkpoint that holds it. Otherwise 0.

    Where none does, the run goes on and says so: the user has most likely taken the drafter to serve it, and a
    refusal would strand a run whose drafter cannot be put back.
    """
    export = read_export(folder)
    if export is None or folder.drafter_weights.exists():
        return 0
    if export.step in folder.saved_steps() and (export.step == steps_done or checkpoints.is_sound(folder, export.step)):
        return export.step
    log.warning(
        f"The best drafter so far ({export.describe()}) is no longer in {folder.drafter}, and no checkpoint holds it. "
        "Keep your copy of it: what this run exports from here on may be worse."
    )
    outputs.discard(folder, folder.validation)
    outputs.discard(folder, folder.result)
    remove(folder.export)
    return 0
