"""Where things are in a run folder."""

import re
from pathlib import Path

_CHECKPOINT_NAME = re.compile(r"step-([0-9]{8})")


class RunPaths:
    """The paths of a run folder, which need not exist."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

        self.drafter = self.path / "drafter"
        self.drafter_weights = self.drafter / "model.safetensors"
        self.drafter_config = self.drafter / "config.json"
        self.model_card = self.drafter / "README.md"

        self.checkpoints = self.path / "checkpoints"
        self.documents = self.path / "documents"
        self.answers = self.path / "answers"
        self.logs = self.path / "logs"
        self.kept = self.path / "kept"  # the user's files that were in a run's way

        self.metrics = self.path / "metrics.jsonl"
        self.config = self.path / "config.toml"
        self.identity = self.path / "run.json"
        self.validation = self.path / "validation.json"
        self.report = self.path / "report.html"
        self.result = self.path / "result.json"

        self.lock = self.path / ".draftline-lock"
        self.state = self.path / ".draftline"
        self.checksums = self.state / "checksums"  # of the files that we wrote
        self.adopting = self.state / "adopting"  # there until the checksums of a folder without any are complete
        self.export = self.state / "export.json"  # which step's weights are in drafter/

    def log_of(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def checkpoint_of(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint, sound or not, newest first."""
        matches = [_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("step-*")]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def has_results(self) -> bool:
        """Whether a run has saved anything here. Until it has, the folder may be used with other options."""
        return self.drafter.exists() or bool(self.saved_steps())
