"""What a run folder says about its run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.config import TrainConfig, read_toml
from draftline.run.folder import RunFolder


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    config: TrainConfig
    counts: dict[str, Any]  # of the data
    rows: list[dict[str, Any]]
    validation: dict[str, Any]  # of the exported drafter; empty before the first
    measured: float | None  # by real decoding, once the run has ended

    @property
    def step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    @property
    def seconds(self) -> float:
        return sum(row["seconds"] for row in self.rows)


def read_run(folder: RunFolder) -> Run:
    config = TrainConfig(**read_toml(folder.config, TrainConfig))
    counts, measured = _read(folder.identity)["counts"], _read(folder.result).get("acceptance_length")
    return Run(folder, config, counts, folder.read_metrics(), _read(folder.validation), measured)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
