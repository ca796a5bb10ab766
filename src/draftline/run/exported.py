"""The drafter in drafter/: which step it is from, and how it is replaced."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from draftline.errors import InputError
from draftline.run import metrics, outputs
from draftline.run.paths import RunPaths
from draftline.system.files import publish_folder, remove, scratch, write_json
from draftline.system.progress import log


@dataclass(frozen=True)
class Export:
    """A step whose weights were exported, or could be."""

    step: int
    acceptance_length: float | None  # on held-out answers; None if it was not validated

    def replaces(self, other: "Export | None") -> bool:
        """Validation decides where it can. Otherwise, and in a tie, the one that has trained longer wins."""
        if other is None:
            return True
        if other.acceptance_length is None:
            return self.step >= other.step
        if self.acceptance_length is None:
            return False
        return (self.acceptance_length, self.step) >= (other.acceptance_length, other.step)

    def describe(self) -> str:
        if self.acceptance_length is None:
            return f"step {self.step:,}"
        return f"step {self.step:,}, acceptance length {self.acceptance_length:.3f}"


def read_export(paths: RunPaths) -> Export | None:
    """What the run last exported, even if that has since been moved away.

    A checkpoint cannot say this: exports also happen after the newest one, and checkpoints get deleted.
    """
    for record in (paths.export, paths.validation):  # the first release wrote only the second
        try:
            stored = json.loads(record.read_bytes())
            return Export(stored["step"], stored["acceptance_length"])
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return None


def infer_export(paths: RunPaths) -> Export | None:
    """What a run that left no record must have exported, by its metrics."""
    best = None
    for row in metrics.read_rows(paths):
        candidates = [Export(row["step"], row.get("validation_acceptance_length"))]
        if "start_validation_acceptance_length" in row:
            candidates.append(Export(0, row["start_validation_acceptance_length"]))
        for candidate in sorted(candidates, key=lambda export: export.step):
            if candidate.replaces(best):
                best = candidate
    return best


def record_export(paths: RunPaths, export: Export) -> None:
    paths.state.mkdir(exist_ok=True)
    write_json(paths.export, asdict(export))


def check_replaceable(paths: RunPaths) -> None:
    """Refuse a drafter/ that is not a real folder. What a link leads to may be the copy that the user has put by."""
    if paths.drafter.is_symlink() or paths.drafter.is_file():
        raise InputError(
            f"{paths.drafter} is a link or a file, and the run would export its drafter there. "
            "Put the drafter's folder itself in its place, or remove it."
        )


def staging_folder(paths: RunPaths) -> Path:
    """Where to write the drafter that `install` then moves into drafter/."""
    return scratch(paths.drafter)


def install(paths: RunPaths) -> None:
    """Make the staged drafter the one in drafter/. The user's files there stay.

    A run's config.json hardly changes, so the one rename of the weights swaps one whole drafter for another.
    """
    staged_weights = staging_folder(paths) / paths.drafter_weights.name
    staged_config = staging_folder(paths) / paths.drafter_config.name
    if paths.drafter.is_symlink():  # it was made while the run trained
        outputs.set_aside(paths, paths.drafter)
    if not paths.drafter.exists():
        outputs.claim(paths, paths.drafter_weights, staged_weights)
        outputs.claim(paths, paths.drafter_config, staged_config)
        publish_folder(paths.drafter)
        return

    # An edit to config.json, as for some engine, also suits later weights. Another drafter's config.json does not.
    keeps_config = outputs.is_edited(paths, paths.drafter_config) and outputs.is_ours(paths, paths.drafter_weights)
    if not keeps_config:
        outputs.move_in(paths, paths.drafter_config, staged_config)
    outputs.move_in(paths, paths.drafter_weights, staged_weights)
    remove(staging_folder(paths))

    others = set(paths.drafter.iterdir()) - {paths.drafter_weights, paths.drafter_config, paths.model_card}
    others.discard(scratch(paths.model_card))
    if others:
        names = ", ".join(sorted(path.name for path in others))
        log.warning(f"{paths.drafter} has new weights. Your files there are as they were: {names}.")
