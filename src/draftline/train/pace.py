"""How fast each role works and how much it waits, and which split of the ranks that calls for."""

import time
from typing import NamedTuple

from draftline.train.exchange import Effort
from draftline.train.placement import Layout

_STEPS_OF_WARM_UP = 2
_WORTH_SAYING = 1.1


class _Reading(NamedTuple):
    """Running totals."""

    clock: float
    tokens: float  # that the drafters have been through
    waited: float  # summed over the drafter ranks
    effort: Effort


class Pace:
    """Figures are means since the warm-up: a round can span many steps, so one step's own would swing widely."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._num_steps = layout, 0
        self._first = self._last = _Reading(time.perf_counter(), 0, 0, Effort())

    def record(self, tokens: float, waited: float, effort: Effort) -> dict[str, float]:
        """Take one step's tokens, and the totals so far of the others. Returns the columns for its row of metrics."""
        self._num_steps += 1
        previous, self._last = self._last, _Reading(time.perf_counter(), self._last.tokens + tokens, waited, effort)
        if self._num_steps <= _STEPS_OF_WARM_UP + 1:
            self._first = previous
        return {"seconds": round(self._last.clock - previous.clock, 4), **self._figures()}

    def _figures(self) -> dict[str, float]:
        """A role's rate is that of all its ranks while they work."""
        first, last = self._first, self._last
        seconds, tokens = last.clock - first.clock, last.tokens - first.tokens
        waiting = min(0.9999, max(0.0, (last.waited - first.waited) / self.layout.num_drafters / seconds))
        figures = {
            "tokens_per_second": tokens / seconds,
            "drafter_tokens_per_second": tokens / seconds / (1 - waiting),
            "drafter_waiting": waiting,
        }
        if last.effort.seconds > first.effort.seconds:
            busy = (last.effort.seconds - first.effort.seconds) / self.layout.num_targets
            rate = (last.effort.tokens - first.effort.tokens) / busy
            figures |= {"target_tokens_per_second": rate, "target_waiting": max(0.0, 1 - tokens / seconds / rate)}
        return {name: round(value, 4) for name, value in figures.items()}

    def describe(self) -> str:
        figures = self._figures()
        roles = [role for role in ("target", "drafter") if f"{role}_waiting" in figures]
        text = f"Speed: {figures['tokens_per_second']:,.0f} tokens/s."
        if self.layout.size > 1:
            for role in roles:
                rate, waiting = figures[f"{role}_tokens_per_second"], figures[f"{role}_waiting"]
                text += f" The {role} ranks do {rate:,.0f} tokens/s and wait {waiting:.0%} of the time."
        if "target" in roles:
            text += advise(self.layout, figures["target_tokens_per_second"], figures["drafter_tokens_per_second"])
        return text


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
