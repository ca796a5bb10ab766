"""What `draftline eval` returns."""

from dataclasses import dataclass, field

from draftline.engine.speculation import Speculation
from draftline.evaluate.figures import ByContext, Interval
from draftline.evaluate.local import NgramScore, Score
from draftline.evaluate.served import Served


@dataclass(frozen=True, kw_only=True)
class Speed:
    """One of our own servers at one concurrency. The times are None if it keeps no counters."""

    concurrency: int
    requests: int
    tokens_per_second: float  # of all answers, over the time from the first request to the last reply
    ms_per_token: float | None  # time per output token, as a request sees it after its first
    ms_per_step: float | None  # drafting and one verification; without a drafter, one token
    speedup: float  # over no drafter, in tokens/s
    speedup_low: float  # the ends of its 95% interval over the prompts
    speedup_high: float
    same_text: float | None  # the share of answers that equal those without a drafter; None when sampling


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One of our own servers: how it drafted, and how well."""

    method: str  # vLLM's name for it, or "none"
    drafter: str | None
    num_drafts: int
    speeds: list[Speed]  # for each concurrency
    acceptance_length: float | None  # tokens delivered after an answer's first, over steps, as everywhere in draftline
    engine_acceptance_length: float | None  # as vLLM logs it, with drafts that were accepted past an answer's end
    teacher_forced_acceptance_length: float | None  # our own drafter's, over the answers that the server gave
    by_slot: list[float]  # the share of verifications that accepted each draft, by vLLM's counters
    command: str  # to deploy it

    @property
    def label(self) -> str:
        return Speculation(self.method, self.num_drafts, self.drafter).label


@dataclass(frozen=True)
class Best:
    """What to deploy for one concurrency."""

    concurrency: int
    trial: int  # an index into `trials`


@dataclass(frozen=True, kw_only=True)
class EngineComparison:
    """The result of `--engine vllm`."""

    version: str  # vLLM's
    device: str
    tensor_parallel: int
    max_new_tokens: int
    temperature: float
    trials: list[Trial]  # the first has no drafter
    best: list[Best]
    warnings: list[str]
    logs: str  # the folder


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The result of `eval`. Its single figures are those of the first of `drafters` or, without any, of `served`."""

    acceptance_length: float | None = None  # someone else's servers do not tell theirs
    acceptance_interval: Interval | None = None  # in this process only
    speedup: float
    speedup_measured: str  # "in process" or "served"
    lossless: bool | None
    by_slot: list[float] = field(default_factory=list)
    by_source: dict[str, float | None] = field(default_factory=dict)
    by_context: ByContext = field(default_factory=dict)
    prompts: int
    drafters: list[Score]
    served: list[Served]
    ngram: NgramScore | None = None  # in this process only; `engine` has a trial of its own for it
    engine: EngineComparison | None = None
