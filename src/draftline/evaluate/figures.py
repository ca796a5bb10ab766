"""Figures pooled over the answers to many prompts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from draftline.evaluate.decode import Answer

# The 97.5% quantile of Student's t with n degrees of freedom is Σ c_k / n^k (Cornish-Fisher), to 0.2% from n = 3 on.
_T_SERIES = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953)
_T_OF_FEW = {1: 12.706, 2: 4.303}
_MIN_CONTEXT_BOUND = 256  # so that short prompts with short answers make one group


@dataclass(frozen=True)
class Interval:
    """The ends of a 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class ContextScore:
    """The figures of the rounds whose contexts are of about one length."""

    acceptance_length: float
    acceptance_interval: Interval | None
    rounds: int
    prompts: int  # whose answers have such a round


# By the max context length of a group, which is a power of two, as a JSON key. They ascend.
ByContext = dict[str, ContextScore]


def all_rounds(answers: Sequence[Answer]) -> list[int]:
    """How many tokens each verification produced, in all the answers."""
    return [length for answer in answers for length in answer.rounds]


def acceptance_length(answers: Sequence[Answer]) -> float | None:
    """Tokens produced after the first, over verification rounds. None if every answer ended at its first token."""
    rounds = all_rounds(answers)
    if not rounds:
        return None
    return sum(rounds) / len(rounds)


def acceptance_interval(answers: Sequence[Answer]) -> Interval | None:
    """The 95% interval of the acceptance length over prompts. None unless at least two answers have rounds.

    The rounds of one answer are far from independent, so the sample is the n answers, each with t tokens in r rounds.
    By the delta method, the ratio L = Σt / Σr has the standard error sqrt(n / (n - 1) · Σ(t - L·r)²) / Σr.
    """
    samples = [answer.rounds for answer in answers if answer.rounds]
    if len(samples) < 2:
        return None
    rounds = all_rounds(answers)
    length = sum(rounds) / len(rounds)
    squared_residuals = sum((sum(sample) - length * len(sample)) ** 2 for sample in samples)
    degrees_of_freedom = len(samples) - 1
    standard_error = math.sqrt(squared_residuals * len(samples) / degrees_of_freedom) / len(rounds)
    margin = _t_quantile(degrees_of_freedom) * standard_error
    return Interval(max(1.0, length - margin), length + margin)  # every round produces a token


def _t_quantile(degrees_of_freedom: int) -> float:
    if degrees_of_freedom in _T_OF_FEW:
        return _T_OF_FEW[degrees_of_freedom]
    return sum(coefficient / degrees_of_freedom**power for power, coefficient in enumerate(_T_SERIES))


def acceptance_by_source(answers: Sequence[Answer], sources: Sequence[str | None]) -> dict[str, float | None]:
    """The acceptance length for each named source. `sources` has an entry for each answer."""
    groups: dict[str, list[Answer]] = {}
    for answer, source in zip(answers, sources, strict=True):
        if source is not None:
            groups.setdefault(source, []).append(answer)
    return {source: acceptance_length(group) for source, group in groups.items()}


def acceptance_by_context(answers: Sequence[Answer], prompt_lengths: Sequence[int]) -> ByContext:
    """Group the rounds by the tokens before their anchor, so that a long answer counts in several groups."""
    groups: dict[int, list[Answer]] = defaultdict(list)
    for answer, prompt_length in zip(answers, prompt_lengths, strict=True):
        for bound, rounds in _split_by_context(answer.rounds, prompt_length).items():
            groups[bound].append(Answer(tokens=[], rounds=rounds, seconds=0.0))
    scores = {}
    for bound, parts in sorted(groups.items()):
        rounds = all_rounds(parts)
        scores[str(bound)] = ContextScore(
            sum(rounds) / len(rounds), acceptance_interval(parts), len(rounds), len(parts)
        )
    return scores


def _split_by_context(rounds: list[int], prompt_length: int) -> dict[int, list[int]]:
    """One answer's rounds, by the power of two that their context's length rounds up to."""
    parts = defaultdict(list)
    context_length = prompt_length
    for num_produced in rounds:
        bound = 1 << (context_length - 1).bit_length()
        parts[max(bound, _MIN_CONTEXT_BOUND)].append(num_produced)
        context_length += num_produced
    return parts


def share_by_slot(rounds: Sequence[int], max_length: int) -> list[float]:
    """For each draft of a block, the share of rounds that accepted it. The shares add up to acceptance length - 1.

    `max_length` is the most tokens that a round can produce: all its drafts, and one from the target.
    """
    shares = []
    for num_drafts in range(1, max_length):
        num_reached = sum(length > num_drafts for length in rounds)
        shares.append(num_reached / len(rounds))
    return shares


def tokens_per_second(answers: Sequence[Answer]) -> float:
    """The speed of decoding, without the prompts' prefill."""
    return sum(all_rounds(answers)) / sum(answer.seconds for answer in answers)
