"""How fast each role works and how much it waits, and which split of the ranks that calls for."""

import time
from typing import NamedTuple

from draftline.distributed.exchange import TargetUsage
from draftline.distributed.layout import Layout

_STEPS_OF_WARM_UP = 2
_WORTH_SAYING = 1.1


class _Reading(NamedTuple):
    """Running totals."""

    clock: float
    tokens: float  # that the drafters have been through
    waited: float  # by one drafter rank, on average
    peak_memory: float
    usage: TargetUsage


class Throughput:
    """Figures are means since the warm-up: a round can span many steps, so one step's own would swing widely."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._num_steps = layout, 0
        self._first = self._last = _Reading(time.perf_counter(), 0, 0, 0, TargetUsage())

    def record(self, tokens: float, waited: float, peak_memory: float, usage: TargetUsage) -> dict[str, float]:
        """Take one step's tokens, and the totals so far of the others. Returns the columns for its row of metrics."""
        self._num_steps += 1
        previous = self._last
        self._last = _Reading(time.perf_counter(), previous.tokens + tokens, waited, peak_memory, usage)
        if self._num_steps <= _STEPS_OF_WARM_UP + 1:
            self._first = previous
        return {"seconds": round(self._last.clock - previous.clock, 4), **self._figures()}

    def _figures(self) -> dict[str, float]:
        """A role's rate is that of all its ranks while they work."""
        layout, first, last = self.layout, self._first, self._last
        seconds, tokens, waited = last.clock - first.clock, last.tokens - first.tokens, last.waited - first.waited
        target_seconds = last.usage.seconds - first.usage.seconds
        drafter_seconds = max(1e-9, seconds - waited - (0 if layout.num_targets else target_seconds))
        figures = {
            "tokens_per_second": tokens / seconds,
            "drafter_tokens_per_second": tokens / drafter_seconds,
            "drafter_waiting": waited / seconds,
        }
        if target_seconds > 0:
            rate = (last.usage.tokens - first.usage.tokens) / target_seconds * (layout.num_targets or layout.size)
            figures["target_tokens_per_second"] = rate
            if layout.num_targets:
                figures["target_waiting"] = max(0.0, 1 - tokens / seconds / rate)
        for role, size in (("drafter", last.peak_memory), ("target", last.usage.peak_memory)):
            if size:
                figures[f"{role}_memory_gib"] = size / 2**30
        return {name: round(value, 4) for name, value in figures.items()}

    def describe(self) -> str:
        figures = self._figures()
        text = f"Speed: {figures['tokens_per_second']:,.0f} tokens/s"
        for role in ("target", "drafter"):
            if rate := figures.get(f"{role}_tokens_per_second"):
                waiting = figures.get(f"{role}_waiting")
                text += f"; the {role} alone {rate:,.0f}" + (f", waiting {waiting:.0%} of the time" if waiting else "")
        if "target_waiting" not in figures:
            return f"{text}."
        return (
            f"{text}.{advise(self.layout, figures['target_tokens_per_second'], figures['drafter_tokens_per_second'])}"
        )


def advise(layout: Layout, target_rate: float, drafter_rate: float) -> str:
    """A sentence on the best split of the same ranks, if it is clearly faster. The slower role sets a split's rate."""

    def rate(num_targets: int) -> float:
        num_drafters = layout.size - num_targets
        return min(target_rate * num_targets / layout.num_targets, drafter_rate * num_drafters / layout.num_drafters)

    best = max(range(1, layout.size), key=rate)
    gain = rate(best) / rate(layout.num_targets)
    if gain < _WORTH_SAYING:
        return ""
    return f" --target-ranks {best} --drafter-ranks {layout.size - best} should be {gain:.1f} times as fast."
