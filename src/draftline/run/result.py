"""What `draftline train` returns, and what it leaves of that in result.json."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from draftline.evaluate.figures import ByContext, Interval
from draftline.run import outputs
from draftline.run.paths import RunPaths
from draftline.system.files import json_text

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ClosingScore:
    """The export's figures on held-out prompts. Without arguments, those of a drafter that could not be measured."""

    acceptance_length: float | None = None
    acceptance_interval: Interval | None = None
    ngram_acceptance_length: float | None = None
    prompts: int = 0
    by_context: ByContext = field(default_factory=dict)


@dataclass(frozen=True)
class TrainResult:
    drafter: Path
    report: Path
    steps: int
    acceptance_length: float | None  # None if the target ended every held-out answer at its first token
    serve_commands: dict[str, str]  # by engine
    acceptance_interval: Interval | None = None  # None for fewer than two prompts
    ngram_acceptance_length: float | None = None  # of prompt lookup, on the same answers
    prompts: int = 0  # that these figures were measured on
    by_context: ByContext = field(default_factory=dict)


def write_result(paths: RunPaths, steps: int, closing: ClosingScore) -> None:
    result = {"format_version": FORMAT_VERSION, "steps": steps, **asdict(closing)}
    outputs.write(paths, paths.result, json_text(result))


def read_result(paths: RunPaths) -> dict[str, Any]:
    """Empty until the run has finished, or if the file is damaged."""
    try:
        result = json.loads(paths.result.read_bytes())
    except (OSError, ValueError):
        return {}
    return result if isinstance(result, dict) else {}
