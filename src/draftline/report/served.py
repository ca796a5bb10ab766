"""served.json: what `eval --engine vllm` measured for a run's drafter, for its report and its model card.

The figures are tied to the bytes of the drafter that was measured. They name no path, and no other drafter.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from draftline.config import EvalConfig
from draftline.evaluate.result import Best, EngineComparison, Evaluation, Speed, Trial
from draftline.evaluate.speeds import choose_best
from draftline.run import outputs
from draftline.run.folder import RunFolder
from draftline.run.identity import find_identity
from draftline.system.files import json_text
from draftline.system.hub import repeatable_name
from draftline.system.progress import log
from draftline.target.source import Source

FORMAT_VERSION = 1

_FILE_NAME = "served.json"
_OWN_NAME = "this drafter"


class RunDrafter(NamedTuple):
    """One of --drafter that is the drafter/ of a run."""

    name: str  # as it was given
    folder: RunFolder
    checksum: str  # before it is measured, since a run that is still training may replace it
    has_engine_args: bool


@dataclass(frozen=True)
class ServedFigures:
    """The content of served.json."""

    checksum: str
    prompts: int
    has_engine_args: bool
    engine: EngineComparison


def find_run_drafters(config: EvalConfig) -> list[RunDrafter]:
    """Those of the drafters that a run exported, if it did so for the target that is now measured."""
    found = []
    for name in dict.fromkeys(config.drafter or ()):
        path = Path(name).expanduser().resolve()
        folder = RunFolder(path.parent)
        if path != folder.drafter:
            folder = RunFolder(path)  # a run folder stands for its drafter
        if not (folder.drafter_weights.is_file() and folder.drafter_config.is_file()):
            continue
        identity = find_identity(folder)
        if identity is None:
            continue
        trained_for = _name_target(identity.target_name, identity.adapter_name)
        source = Source.open(config)
        if trained_for != _name_target(source.name, source.adapter.name if source.adapter else None):
            log.warning(f"{folder.path} was trained for {trained_for}, so its report is left as it is.")
            continue
        found.append(RunDrafter(name, folder, _checksum(folder), bool(config.engine_args)))
    return found


def _name_target(base: str, adapter: str | None) -> str:
    if adapter is None:
        return _resolved(base)
    return f"{_resolved(base)} with the adapter {_resolved(adapter)}"


def write_served(run_drafter: RunDrafter, result: Evaluation) -> None:
    """Store the trials of the run's own drafter, and those of the baselines."""
    assert result.engine
    trials = []
    for trial in result.engine.trials:
        if trial.drafter is None:
            trials.append(replace(trial, command=""))
        elif trial.drafter == run_drafter.name:
            trials.append(replace(trial, command="", drafter=_OWN_NAME))
    engine = replace(result.engine, trials=trials, best=choose_best(trials), warnings=[], logs="")
    figures = ServedFigures(run_drafter.checksum, result.prompts, run_drafter.has_engine_args, engine)
    folder = run_drafter.folder
    outputs.write(folder, folder.path / _FILE_NAME, json_text({"format_version": FORMAT_VERSION, **asdict(figures)}))


def read_served(folder: RunFolder) -> ServedFigures | None:
    """The figures of the drafter that is now in drafter/. None if there are none, or none that we can read."""
    try:
        stored = json.loads((folder.path / _FILE_NAME).read_bytes())
        if stored["format_version"] != FORMAT_VERSION or stored["checksum"] != _checksum(folder):
            return None
        engine = _read_comparison(stored["engine"])
        return ServedFigures(stored["checksum"], stored["prompts"], stored["has_engine_args"], engine)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _read_comparison(stored: dict[str, Any]) -> EngineComparison:
    trials = []
    for trial in stored["trials"]:
        speeds = [Speed(**speed) for speed in trial["speeds"]]
        trials.append(Trial(**trial | {"speeds": speeds}))
    best = [Best(**entry) for entry in stored["best"]]
    return replace(EngineComparison(**stored), trials=trials, best=best)


def _resolved(target: str) -> str:
    """One spelling for a folder. A Hugging Face name stays as it is."""
    name = repeatable_name(target)
    if Path(name).is_absolute():
        return str(Path(name).resolve())
    return name


def _checksum(folder: RunFolder) -> str:
    checksums = []
    for path in (folder.drafter_config, folder.drafter_weights):
        with path.open("rb") as file:
            checksums.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())  # type: ignore[arg-type]
    return "-".join(checksums)
