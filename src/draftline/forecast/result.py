"""What `draftline plan` returns."""

from dataclasses import dataclass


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
