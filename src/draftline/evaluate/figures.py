"""Figures pooled over the answers to many prompts."""

from collections.abc import Sequence

from draftline.evaluate.decode import Answer


def acceptance_length(answers: Sequence[Answer]) -> float | None:
    """Tokens produced after the first, over verification rounds. None if every answer ended at its first token."""
    rounds = [count for answer in answers for count in answer.rounds]
    return sum(rounds) / len(rounds) if rounds else None


def share_by_slot(rounds: Sequence[int], block_size: int) -> list[float]:
    """For slots 1 and up, the share of rounds that got past the slot. The shares add up to acceptance length - 1."""
    return [sum(count > slot for count in rounds) / len(rounds) for slot in range(1, block_size)]


def tokens_per_second(answers: Sequence[Answer]) -> float:
    return sum(sum(answer.rounds) for answer in answers) / sum(answer.seconds for answer in answers)
