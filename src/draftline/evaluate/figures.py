"""Figures pooled over the answers to many prompts."""

from collections.abc import Sequence

from draftline.evaluate.decode import Answer


def all_rounds(answers: Sequence[Answer]) -> list[int]:
    """How many tokens each verification produced, in all the answers."""
    return [length for answer in answers for length in answer.rounds]


def acceptance_length(answers: Sequence[Answer]) -> float | None:
    """Tokens produced after the first, over verification rounds. None if every answer ended at its first token."""
    rounds = all_rounds(answers)
    if not rounds:
        return None
    return sum(rounds) / len(rounds)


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
