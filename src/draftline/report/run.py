"""What a run folder says about its run."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from draftline.config import TargetOptions, TrainConfig, read_toml
from draftline.engine.model import ServedModel
from draftline.errors import InputError
from draftline.evaluate.figures import Interval
from draftline.kernels.compiling import LOCK
from draftline.report.served import ServedFigures, read_served
from draftline.run.folder import RunFolder
from draftline.run.identity import read_identity
from draftline.run.metrics import Row
from draftline.run.result import read_result
from draftline.target.serving import describe_served_model
from draftline.target.source import Source


@dataclass(frozen=True)
class Run:
    """All that the report and the model card are made from."""

    folder: RunFolder
    config: TrainConfig
    counts: dict[str, Any]  # of the data
    rows: list[Row]  # of metrics, one for each step
    validation: dict[str, Any]  # of the exported drafter; empty before the first
    measured: float | None  # the acceptance length on held-out prompts, once the run has ended
    measured_interval: Interval | None  # the first release stored neither this nor the next
    measured_ngram: float | None
    measured_by_context: dict[str, Any]  # as result.json has it, if it does
    served: ServedFigures | None  # of the exported drafter, once `eval --engine vllm` has measured it
    served_model: ServedModel | None  # None if the target can no longer be opened

    @property
    def step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    @property
    def seconds(self) -> float:
        return sum(row["seconds"] for row in self.rows)


def read_run(folder: RunFolder) -> Run:
    config = TrainConfig(**read_toml(folder.config, TrainConfig))
    result = read_result(folder)
    return Run(
        folder=folder,
        config=config,
        counts=read_identity(folder).counts,
        rows=folder.read_metrics(),
        validation=_read_validation(folder),
        measured=result.get("acceptance_length"),
        measured_interval=_read_interval(result),
        measured_ngram=result.get("ngram_acceptance_length"),
        measured_by_context=result.get("by_context", {}),
        served=read_served(folder),
        served_model=_describe_target(config.target, config.adapter, config.trust_remote_code),
    )


def _read_interval(result: dict[str, Any]) -> Interval | None:
    if ends := result.get("acceptance_interval"):
        return Interval(ends["low"], ends["high"])
    return None


@cache  # the report is renewed at every checkpoint
def _describe_target(target: str, adapter: str | None, trust_remote_code: bool) -> ServedModel | None:
    options = TargetOptions(target=target, adapter=adapter, trust_remote_code=trust_remote_code)
    try:
        with LOCK:
            return describe_served_model(Source.open(options))
    except InputError:
        return None


def _read_validation(folder: RunFolder) -> dict[str, Any]:
    """Empty if the file is not there, as during an export, or if it is not ours."""
    try:
        figures = json.loads(folder.validation.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(figures, dict) or "by_slot" not in figures:
        return {}
    return figures
