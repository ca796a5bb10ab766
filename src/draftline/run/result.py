"""What `draftline train` returns, and what it leaves of that in result.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.run import outputs
from draftline.run.paths import RunPaths
from draftline.system.files import json_text

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainResult:
    drafter: Path
    report: Path
    steps: int
    acceptance_length: float | None  # None if the target ended every held-out answer at its first token
    serve_commands: dict[str, str]  # by engine


def write_result(paths: RunPaths, steps: int, acceptance_length: float | None) -> None:
    result = {"format_version": FORMAT_VERSION, "steps": steps, "acceptance_length": acceptance_length}
    outputs.write(paths, paths.result, json_text(result))


def read_result(paths: RunPaths) -> dict[str, Any]:
    """Empty until the run has finished, or if the file is damaged."""
    try:
        result = json.loads(paths.result.read_bytes())
    except (OSError, ValueError):
        return {}
    return result if isinstance(result, dict) else {}
