"""The checks that a launch continues the very run that its folder holds."""

from contextlib import suppress
from typing import NoReturn

from draftline.config import TrainConfig, flag
from draftline.data import store
from draftline.data.prepare import Prepared
from draftline.drafter.spec import design
from draftline.errors import InputError
from draftline.formats.zlab import from_config
from draftline.run.identity import Identity, read_identity
from draftline.run.paths import RunPaths
from draftline.run.recipe import Recipe, given_options
from draftline.target.fingerprint import describe_difference, fingerprint, format_1_fingerprint
from draftline.target.source import Source

# What a new drafter copies from its target's config: the names in a DrafterSpec, and in that config.
_COPIED_FROM_TARGET = {
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
    "num_target_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "vocab_size": "vocab_size",
}


def find_run_to_resume(paths: RunPaths) -> Identity | None:
    """What the folder's run was started with. A run that has saved nothing yet binds nobody."""
    if not paths.has_results():
        return None
    return read_identity(paths)


def refusal(paths: RunPaths, difference: str) -> InputError:
    return InputError(
        f"Cannot resume the run in {paths.path}: {difference}. "
        f"Repeat it with --config {paths.config}, or start a new one with another --out."
    )


def check_options(paths: RunPaths, recipe: Recipe, config: TrainConfig) -> None:
    """Refuse options that differ from the run's recipe. Those that are left open take its values.

    The run's length may differ, and is checked by run/extension.py.
    """
    changes = []
    for name, value in given_options(config).items():
        if name != "steps" and value != getattr(recipe, name):
            changes.append(f"{flag(name)} was {getattr(recipe, name)} and is {value}")
    if changes:
        raise refusal(paths, ", ".join(changes))


def check_data_options(paths: RunPaths, earlier: Identity, config: TrainConfig) -> None:
    """Refuse, before any data is read, options that choose other records than the run's did."""
    if config.max_records != earlier.max_records:
        was = earlier.max_records or "not given"
        raise refusal(paths, f"--max-records was {was} and is {config.max_records or 'not given'}")
    if config.validation_data and not earlier.validation_data:
        raise refusal(paths, "it was begun without --validation-data")
    if earlier.validation_data and not config.validation_data:
        raise refusal(paths, f"it was begun with --validation-data {' '.join(earlier.validation_names)}")


def check_documents(paths: RunPaths, earlier: Identity, data: Prepared, validation: Prepared | None) -> None:
    """Refuse documents that are not those that the run has trained and validated on."""
    if data.digest != earlier.data:
        _refuse_documents(paths, "--data", earlier.data_names, earlier.data)
    if validation and validation.digest != earlier.validation_data:
        _refuse_documents(paths, "--validation-data", earlier.validation_names, str(earlier.validation_data))


def _refuse_documents(paths: RunPaths, data_flag: str, earlier_names: list[str], earlier_digest: str) -> NoReturn:
    difference = f"{data_flag} gives other documents than {', '.join(earlier_names)} gave"
    if _has_sound_store(paths, earlier_digest):
        raise refusal(paths, difference)
    # The data may well be the same: a later release can read it by other rules.
    raise InputError(
        f"Cannot resume the run in {paths.path}: its own documents are missing or damaged, and {difference}. "
        f"Restore {paths.documents}, or start a new run with another --out and --init-from {paths.drafter}."
    )


def _has_sound_store(paths: RunPaths, digest: str) -> bool:
    for folder in paths.documents.glob("*"):
        with suppress(store.DamagedStore):
            if store.verify(folder)["content"] == digest:
                return True
    return False


def check_target(paths: RunPaths, earlier: Identity, source: Source) -> None:
    """Refuse a target that computes another function than the run's did."""
    difference = None
    if earlier.format_version == 1:
        difference = _find_format_1_difference(earlier, source)
    elif fingerprint(source) != earlier.target:
        difference = describe_difference(earlier.target, fingerprint(source))
    if difference:
        raise InputError(
            f"Cannot resume the run in {paths.path}: --target {source.name} has {difference} than "
            f"{earlier.target_name} had. Give the target as it was, or start a new run with another --out."
        )


def _find_format_1_difference(earlier: Identity, source: Source) -> str | None:
    """Format 1 stores a sample of the weights and nothing of the config, but its drafter has copied some of that."""
    if format_1_fingerprint(source) != earlier.target:
        return "other weights"
    if earlier.recipe["init_from"]:  # then the drafter has the settings of its initial checkpoint
        return None
    stored = from_config(earlier.drafter)
    present = design(source, stored.patterns, stored.block_size)
    for name, key in _COPIED_FROM_TARGET.items():
        if getattr(present, name) != getattr(stored, name):
            return f"another {key} ({getattr(present, name)}, not {getattr(stored, name)})"
    return None
