"""What `draftline eval` returns."""

from dataclasses import dataclass, field

from draftline.evaluate.local import Score
from draftline.evaluate.served import Served


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The result of `eval`. Its single figures are those of the first of `drafters` or, without any, of `served`."""

    acceptance_length: float | None = None  # servers do not tell theirs
    speedup: float
    speedup_measured: str  # "in process" or "served"
    lossless: bool | None
    by_slot: list[float] = field(default_factory=list)
    by_source: dict[str, float | None] = field(default_factory=dict)
    prompts: int
    drafters: list[Score]
    served: list[Served]
