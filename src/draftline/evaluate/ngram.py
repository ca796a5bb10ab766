"""Prompt lookup (n-gram) drafting, which needs no training and so is the figure that a drafter has to beat.

It drafts as vLLM's n-gram proposer does: take the longest ending of the text so far that has occurred before, and
propose what followed its earliest occurrence. Its drafts depend only on the text, so recorded answers give its rounds.
"""

from draftline.engine.speculation import NGRAM_DRAFTS, NGRAM_MAX_LOOKUP, NGRAM_MIN_LOOKUP
from draftline.evaluate.decode import Answer
from draftline.evaluate.teacher_forcing import count_matching

_LOOKUP_SIZES = range(NGRAM_MAX_LOOKUP, NGRAM_MIN_LOOKUP - 1, -1)  # the longest first


class _Lookup:
    """A whole text, with the place where each of its n-grams first ends."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.first_ends: dict[tuple[int, ...], int] = {}
        for size in _LOOKUP_SIZES:
            for end in range(size, len(tokens) + 1):
                self.first_ends.setdefault(tuple(tokens[end - size : end]), end)

    def propose(self, length: int) -> list[int]:
        """The drafts that follow the first `length` tokens, taken from those tokens alone."""
        for size in _LOOKUP_SIZES:
            if size > length:
                continue
            end = self.first_ends[tuple(self.tokens[length - size : length])]
            if end < length:
                return self.tokens[end : min(end + NGRAM_DRAFTS, length)]
        return []


def replay_ngram(prompt: list[int], answer: list[int]) -> Answer:
    """The rounds in which n-gram drafting would have reached `answer`. A step without a draft is a round of 1."""
    tokens = prompt + answer
    lookup = _Lookup(tokens)
    rounds = []
    length = len(prompt) + 1
    while length < len(tokens):
        num_produced = 1 + count_matching(lookup.propose(length), tokens[length:-1])
        rounds.append(num_produced)
        length += num_produced
    return Answer(answer, rounds, seconds=0.0)
