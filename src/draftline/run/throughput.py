"""How fast each role works and how much it waits, and which split of the ranks that calls for."""

import time
from typing import NamedTuple

from draftline.distributed.exchange import TargetUsage
from draftline.distributed.group import RankGroup
from draftline.distributed.layout import Layout

_WARM_UP_STEPS = 2
_MIN_GAIN_TO_ADVISE = 1.1


class _Reading(NamedTuple):
    """The running totals at one moment."""

    clock: float
    tokens: float  # that the drafters have been through
    waited: float  # seconds, by one drafter rank, on average
    peak_memory: float  # bytes
    usage: TargetUsage


class Throughput:
    """The speed figures in a run's metrics.

    They are means since the warm-up: a round can span many steps, so one step's own would swing widely. A role's rate
    is that of all its ranks while they work.
    """

    def __init__(self, layout: Layout, drafters: RankGroup | None = None, *, has_engines: bool = False) -> None:
        """Start the clock.

        Given `drafters`, all of which must then make the same calls, waiting is measured at the very moments when the
        clock is read. Without them, the first step's waiting cannot be told from start-up's, and counts as work.

        With `has_engines`, features are computed ahead in other processes. The time that a rank takes to get them is
        then waiting, and says nothing of the target's rate.
        """
        self.layout = layout
        self._drafters = drafters
        self._has_engines = has_engines
        self._num_steps = 0
        waited = 0.0
        if drafters:
            drafters.gather()  # the wait for the slowest rank's start-up ends here
            waited = _mean_seconds_waited(drafters)
        self._last = _Reading(time.perf_counter(), 0, waited, 0, TargetUsage())
        self._first = self._last

    def record(self, tokens: float, waited: float, peak_memory: float, usage: TargetUsage) -> dict[str, float]:
        """Take one step's tokens and the running totals of the rest, and return the columns for its row of metrics.

        Call this straight after a collective of the drafter ranks.
        """
        self._num_steps += 1
        previous = self._last
        if self._drafters:
            waited = _mean_seconds_waited(self._drafters)  # with the wait in that collective
        elif self._num_steps == 1:
            previous = previous._replace(waited=waited)
        self._last = _Reading(time.perf_counter(), previous.tokens + tokens, waited, peak_memory, usage)
        if self._num_steps <= _WARM_UP_STEPS + 1:
            self._first = previous
        step_seconds = round(self._last.clock - previous.clock, 4)
        return {"seconds": step_seconds, **self._figures()}

    def describe(self) -> str:
        """Return a line on the speed so far, with advice on the layout if there is any."""
        figures = self._figures()
        text = f"Speed: {figures['tokens_per_second']:,.0f} tokens/s"
        for role in ("target", "drafter"):
            rate = figures.get(f"{role}_tokens_per_second")
            if not rate:
                continue
            text += f"; the {role} alone {rate:,.0f}"
            if waiting := figures.get(f"{role}_waiting"):
                text += f", waiting {waiting:.0%} of the time"
        text += "."
        if "target_waiting" in figures:
            text += advise(self.layout, figures["target_tokens_per_second"], figures["drafter_tokens_per_second"])
        return text

    def _figures(self) -> dict[str, float]:
        """Return the figures for the time from the first reading to the last."""
        seconds = self._last.clock - self._first.clock
        tokens = self._last.tokens - self._first.tokens
        waited = self._last.waited - self._first.waited
        feature_seconds = self._last.usage.seconds - self._first.usage.seconds
        drafter_seconds = seconds - waited
        if self.layout.num_targets == 0:
            drafter_seconds -= feature_seconds
        if self._has_engines:
            waited += feature_seconds
        if drafter_seconds <= 0:  # the totals include time from before the first reading, so they say nothing
            drafter_seconds = seconds
            waited = 0.0

        figures = {
            "tokens_per_second": tokens / seconds,
            "drafter_tokens_per_second": tokens / drafter_seconds,
            "drafter_waiting": waited / seconds,
        }
        if target_rate := self._target_rate():
            figures["target_tokens_per_second"] = target_rate
            if self.layout.num_targets:
                figures["target_waiting"] = max(0.0, 1 - tokens / seconds / target_rate)
        if self._last.peak_memory:
            figures["drafter_memory_gib"] = self._last.peak_memory / 2**30
        if self._last.usage.peak_memory:
            figures["target_memory_gib"] = self._last.usage.peak_memory / 2**30
        return {name: round(value, 4) for name, value in figures.items()}

    def _target_rate(self) -> float | None:
        """Return the tokens/s of all ranks that run the target, or None if none does or has reported yet."""
        if self._has_engines:
            return None
        start = self._first.usage
        end = self._last.usage
        if end.seconds <= start.seconds:  # target ranks report once in a round, and none has begun since
            start = TargetUsage()
        if end.seconds == 0:
            return None
        num_ranks = self.layout.num_targets or self.layout.size
        return (end.tokens - start.tokens) / (end.seconds - start.seconds) * num_ranks


def _mean_seconds_waited(drafters: RankGroup) -> float:
    return float(drafters.gather([drafters.watchdog.seconds_waited]).mean())


def advise(layout: Layout, target_rate: float, drafter_rate: float) -> str:
    """Return a sentence on the best split of the same ranks, if it is clearly faster, and otherwise nothing."""

    def rate_with(num_targets: int) -> float:
        """The slower role sets a split's rate."""
        num_drafters = layout.size - num_targets
        rate_of_targets = target_rate * num_targets / layout.num_targets
        rate_of_drafters = drafter_rate * num_drafters / layout.num_drafters
        return min(rate_of_targets, rate_of_drafters)

    best = max(range(1, layout.size), key=rate_with)
    gain = rate_with(best) / rate_with(layout.num_targets)
    if gain < _MIN_GAIN_TO_ADVISE:
        return ""
    return f" --target-ranks {best} --drafter-ranks {layout.size - best} should be {gain:.1f} times as fast."
