"""`--extend`: move the end of a run further out, to train on from its last checkpoint.

The recipe keeps a record of each extension, from which the learning rate and the validations of every step follow.
So an extended run resumes exactly, even from a checkpoint that is older than the extension.
"""

from dataclasses import replace

from draftline.config import TrainConfig
from draftline.errors import InputError
from draftline.run import exported, resume
from draftline.run.paths import RunPaths
from draftline.run.recipe import Extension, Recipe
from draftline.system.progress import log


def no_run_to_extend(paths: RunPaths) -> InputError:
    return InputError(
        f"--extend trains a run further, but {paths.path} holds none that has saved anything. "
        "Check --out, or leave --extend out to start a run there."
    )


def check_length(paths: RunPaths, recipe: Recipe, config: TrainConfig, steps: int) -> None:
    """Refuse a launch that asks for `steps` in all, unless the run has that length or can be extended to it."""
    if steps == recipe.steps:
        return
    difference = f"--steps was {recipe.steps} and is {steps}"
    if config.epochs:
        difference = f"--steps was {recipe.steps}, and --epochs {config.epochs} makes {steps}"

    if steps < recipe.steps and config.extend:
        raise InputError(
            f"Cannot extend the run in {paths.path}: {difference}, which is fewer. Both flags count from the run's "
            f"first step, so give more than {recipe.steps} steps."
        )
    if steps < recipe.steps:
        raise resume.refusal(paths, f"{difference}, and --extend can only lengthen a run")
    if not config.extend:
        raise InputError(
            f"Cannot resume the run in {paths.path}: {difference}. Add --extend to train it further, repeat it with "
            f"--config {paths.config}, or start a new one with another --out."
        )
    if not paths.saved_steps():
        raise InputError(
            f"Cannot extend the run in {paths.path}: it has no checkpoint left. Restore {paths.checkpoints}, "
            f"or start a new run with another --out and --init-from {paths.drafter}."
        )
    exported.check_replaceable(paths)


def extend(paths: RunPaths, recipe: Recipe, config: TrainConfig, steps: int, steps_done: int) -> Recipe:
    """`recipe` with `steps` in all, of which those after `steps_done` are still to come. This changes no file."""
    check_length(paths, recipe, config, steps)
    if steps == recipe.steps:
        if config.extend and not recipe.extensions:
            log.warning(f"--extend adds nothing to a run of {steps:,} steps. Give more --steps or --epochs.")
        return recipe
    log.info(f"Extending the run from {recipe.steps:,} to {steps:,} steps.")
    extension = Extension(after_step=steps_done, former_steps=recipe.steps)
    return replace(recipe, steps=steps, extensions=(*recipe.extensions, extension))


def first_length(recipe: Recipe) -> int:
    """The steps that the run was begun with."""
    if recipe.extensions:
        return recipe.extensions[0]["former_steps"]
    return recipe.steps


def final_steps(recipe: Recipe) -> set[int]:
    """The run's last step, and each step at which it had ended before it was extended."""
    steps = {recipe.steps}
    for extension in recipe.extensions:
        if extension["after_step"] == extension["former_steps"]:
            steps.add(extension["after_step"])
    return steps
