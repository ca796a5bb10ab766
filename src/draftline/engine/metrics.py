"""vLLM's counters of decoding steps and drafts, from the Prometheus text of its /metrics."""

import re
from collections import Counter
from typing import NamedTuple

_SAMPLE = re.compile(r"^vllm:(?P<name>\w+)(?:\{(?P<labels>.*)\})? (?P<value>\S+)", re.MULTILINE)
_POSITION = re.compile(r'(?:^|,)position="(\d+)"')


class Counters(NamedTuple):
    """Totals over requests, and over a server's engines. All are zero under --disable-log-stats."""

    num_steps: float  # a request's outputs after its first; with a drafter, one output holds several tokens
    step_seconds: float  # what requests waited for those outputs
    num_verified: float  # steps that had drafts to verify
    accepted_by_position: Counter[int]  # steps that accepted the draft at this position, from 0

    def since(self, earlier: "Counters") -> "Counters":
        """What has been counted after the reading `earlier`."""
        return Counters(
            num_steps=self.num_steps - earlier.num_steps,
            step_seconds=self.step_seconds - earlier.step_seconds,
            num_verified=self.num_verified - earlier.num_verified,
            accepted_by_position=self.accepted_by_position - earlier.accepted_by_position,
        )


def parse_counters(text: str) -> Counters:
    """Sum each counter's series, of which there is one for each engine."""
    totals: dict[str, float] = {}
    by_position: Counter[int] = Counter()
    for sample in _SAMPLE.finditer(text):
        name = sample["name"]
        value = float(sample["value"])
        totals[name] = totals.get(name, 0) + value
        position = _POSITION.search(sample["labels"] or "")
        if position and name == "spec_decode_num_accepted_tokens_per_pos_total":
            by_position[int(position[1])] += int(value)
    return Counters(
        num_steps=totals.get("inter_token_latency_seconds_count", 0),
        step_seconds=totals.get("inter_token_latency_seconds_sum", 0),
        num_verified=totals.get("spec_decode_num_drafts_total", 0),
        accepted_by_position=by_position,
    )
