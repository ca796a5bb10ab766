"""What `draftline plan` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LayoutForecast:
    """The memory and time of training with one layout of ranks."""

    target_ranks: int  # 0 is the colocated layout
    drafter_ranks: int
    target_memory_gib: float | None  # of one rank; None when colocated, where the drafter's figure holds both
    drafter_memory_gib: float
    fits: bool
    steps: int
    step_seconds: float
    tokens_per_second: float
    hours: float
    gpu_hours: float


@dataclass(frozen=True)
class StageForecast:
    """One stage's part of the bill."""

    gpu_hours: float | None  # 0 on a CPU; None if the stage cannot run on this hardware
    hours: float | None  # features and training go on together, so theirs are the same hours


@dataclass(frozen=True)
class AnswersForecast(StageForecast):
    """The writing of answers, by the writer that `train` would use, and by the other for comparison."""

    writer: str  # "vllm", "builtin" or "server"; a server is priced as vLLM on this hardware
    answers: int
    tokens: int
    gpu_hours_with_vllm: float | None
    gpu_hours_builtin: float | None


@dataclass(frozen=True)
class Stages:
    """The whole bill, with the recommended layout or, if none fits, the nearest."""

    answers: AnswersForecast
    features: StageForecast
    training: StageForecast


@dataclass(frozen=True)
class ServedForecast:
    """What a drafter of one shape costs in vLLM. Its speed-up is its acceptance length over `break_even`."""

    layers: int
    block_size: int
    concurrency: int
    break_even: float  # the time of drafting and verifying a block, in decoding steps without a drafter


@dataclass(frozen=True)
class Fp8Saving:
    """What FP8 would save."""

    options: list[str]  # the flags to add
    share: float  # of the GPU-hours of features and training


@dataclass(frozen=True)
class Forecast:
    """What a run would need and take. Keys that begin with `card` describe one GPU, or the CPU."""

    card: str
    card_memory_gib: float
    card_tflops: dict[str, float]
    is_measured: bool  # the device's speed was measured just now, and is not its nominal one
    gpus: int  # 0 on a CPU
    nodes: int
    is_projection: bool  # over several nodes
    precision: str
    target_precision: str
    drafter_weights: int
    tokens: int  # in the data, with the answers that are yet to be written
    epochs: float
    disk_gib: dict[str, float]
    layouts: list[LayoutForecast]
    recommended: LayoutForecast | None  # None if nothing fits
    notes: list[str]
    stages: Stages | None = None
    served: list[ServedForecast] = field(default_factory=list)  # the planned shape first; empty on a CPU
    nearest_options: list[str] = field(default_factory=list)  # if nothing fits, flags with which the run would
    fp8_saving: Fp8Saving | None = None  # None if FP8 cannot run, is in use, or would save little


def rounded(value: float) -> float:
    """Round a figure of a forecast to three significant digits."""
    return float(f"{value:.3g}")
