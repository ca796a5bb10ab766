"""The config.toml that a run writes, which belongs to its folder wherever that is moved or copied."""

from pathlib import Path
from typing import Any

from draftline.run.identity import Identity, find_identity
from draftline.run.paths import RunPaths


def follow_folder(file: Path, options: dict[str, Any]) -> dict[str, Any]:
    """The `options` that were read from `file`, with a run's own paths pointing to where its folder is now.

    A file that no run wrote, or in which the user has set another `out`, keeps its meaning.
    """
    file = file.resolve()
    paths = RunPaths(file.parent)
    if file != paths.config:
        return options
    identity = find_identity(paths)
    if identity is None or not is_config_of(identity, options):
        return options

    old_folder = Path(options["out"])
    if old_folder.resolve() == paths.path:
        return options
    moved = options | {"out": str(paths.path)}
    for key in ("data", "validation_data"):  # the demo's data is in its run folder
        if isinstance(options.get(key), list):
            moved[key] = [_move(name, old_folder, paths.path) for name in options[key]]
    return moved


def is_config_of(identity: Identity, options: dict[str, Any]) -> bool:
    """Whether `options` are those that this run wrote, as far as run.json can tell."""
    if not isinstance(options.get("out"), str):
        return False
    if identity.out is not None:
        return options["out"] == identity.out
    # Format 1 does not record `out`. Nobody writes the whole resolved recipe by hand.
    return all(options.get(name) == value for name, value in identity.recipe.items())


def _move(name: Any, old_folder: Path, new_folder: Path) -> Any:
    if not isinstance(name, str) or not Path(name).is_relative_to(old_folder):
        return name
    return str(new_folder / Path(name).relative_to(old_folder))
