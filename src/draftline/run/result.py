"""What `draftline train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    drafter: Path
    report: Path
    steps: int
    acceptance_length: float | None  # None if the target ended every held-out answer at its first token
    serve_commands: dict[str, str]  # by engine
