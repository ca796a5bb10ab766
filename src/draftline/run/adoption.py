"""Give a run folder the records in .draftline/ that it lacks: the first release kept none, and a copy may lose them.

A file is claimed as ours only if its content shows that. The rest is treated as the user's, and so is kept.
"""

import json
from pathlib import Path
from typing import Any

from draftline.config import TrainConfig, read_toml, to_toml
from draftline.errors import InputError
from draftline.run import outputs
from draftline.run.config_file import is_config_of
from draftline.run.exported import infer_export, read_export, record_export
from draftline.run.identity import Identity
from draftline.run.paths import RunPaths
from draftline.system.files import is_plain_file, is_plain_folder

_REPORT_TITLE = "· draftline</title>".encode()


def adopt(paths: RunPaths, identity: Identity) -> None:
    """Call with the folder locked, before anything in it is replaced."""
    if paths.checksums.exists() and not paths.adopting.exists():
        return
    paths.state.mkdir(exist_ok=True)
    paths.adopting.touch()
    _finish_interrupted_export(paths, identity)
    export = read_export(paths) or infer_export(paths)
    # A step that was not validated is exported only when a launch ends, which a killed one never did.
    if export and (export.acceptance_length is not None or paths.drafter.exists() or paths.result.exists()):
        record_export(paths, export)

    ours = []
    if _is_resolved_config(paths.config, identity):
        ours.append(paths.config)
    if _is_drafter_of(paths.drafter, identity):
        ours += [paths.drafter_config, paths.drafter_weights]
    for path in (paths.validation, paths.result):
        if _read_json(path).keys() >= {"format_version", "acceptance_length"}:
            ours.append(path)
    if is_plain_file(paths.report) and _REPORT_TITLE in paths.report.read_bytes():
        ours.append(paths.report)
    for path in ours:
        outputs.claim(paths, path)
    paths.adopting.unlink()


def _finish_interrupted_export(paths: RunPaths, identity: Identity) -> None:
    """The first release swapped drafters in two renames. Killed between them, it left the old one under this name."""
    replaced = paths.path / "drafter.old.partial"
    if identity.format_version == 1 and not paths.drafter.exists() and _is_drafter_of(replaced, identity):
        replaced.rename(paths.drafter)


def _is_resolved_config(path: Path, identity: Identity) -> bool:
    """Whether it has this run's options, with no comment or line that we would not write."""
    try:
        options = read_toml(path, TrainConfig)
        written = to_toml(TrainConfig(**options))
    except (InputError, TypeError):
        return False
    lines = path.read_text(encoding="utf-8").splitlines()
    return is_config_of(identity, options) and set(lines) <= set(written.splitlines())


def _is_drafter_of(folder: Path, identity: Identity) -> bool:
    config = _read_json(folder / "config.json")
    config.pop("dtype", None)
    return is_plain_folder(folder) and config == identity.drafter


def _read_json(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
