"""Teacher-forced acceptance on the held-out answers: overall, by slot, by source and by context, with a sample."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from draftline.data.schedule import Batch
from draftline.evaluate.figures import share_by_slot
from draftline.evaluate.teacher_forcing import teacher_forced_rounds

_MIN_CONTEXT_BOUND = 64
_SAMPLE_TOKENS = 200

Decode = Callable[[list[int]], str]


class Validation:
    """The rounds of drafting and verification that decoding the held-out answers would take."""

    def __init__(self, batches: Sequence[Batch], accepted: np.ndarray, sources: Sequence[Sequence[str]]) -> None:
        """`accepted` is [batches, anchors], the drafts accepted at each anchor. `sources` name a batch's documents."""
        self._first_batch = batches[0]
        self._first_accepted = accepted[0]

        lengths = []
        contexts = []
        round_sources = []
        for batch, counts, names in zip(batches, accepted, sources, strict=True):
            rounds = teacher_forced_rounds(batch.anchors, counts)
            documents = np.searchsorted(batch.bounds, rounds.anchors, "right") - 1
            lengths.append(rounds.lengths)
            contexts.append(batch.positions[rounds.anchors])
            round_sources.append(np.array(names)[documents])

        # Each is [rounds]: the tokens that a round yields, the tokens before it, and its document's source.
        self._lengths = np.concatenate(lengths)
        self._contexts = np.concatenate(contexts)
        self._sources = np.concatenate(round_sources)

    @property
    def acceptance_length(self) -> float | None:
        """None if no held-out answer has an anchor."""
        if not len(self._lengths):
            return None
        return float(self._lengths.mean())

    def details(self, max_length: int, decode: Decode) -> dict[str, Any]:
        """The figures of validation.json. Contexts are grouped by the next power of two."""
        exponents = np.ceil(np.log2(np.maximum(self._contexts, _MIN_CONTEXT_BOUND))).astype(int)
        return {
            "acceptance_length": self.acceptance_length,
            "rounds": len(self._lengths),
            "by_slot": share_by_slot(self._lengths.tolist(), max_length),
            "by_source": self._grouped(self._sources),
            "by_context": self._grouped(1 << exponents),
            "sample": self._sample(decode),
        }

    def _grouped(self, keys: np.ndarray) -> dict[str, dict[str, float]]:
        """The figures of the rounds that share a key. `keys` is [rounds]."""
        groups = {}
        for key in np.unique(keys):
            lengths = self._lengths[keys == key]
            groups[str(key)] = {"acceptance_length": float(lengths.mean()), "rounds": len(lengths)}
        return groups

    def _sample(self, decode: Decode) -> dict[str, Any] | None:
        """The first answer, as pairs: a round's accepted drafts, and the token that the target adds."""
        batch = self._first_batch
        if not len(batch.anchors):
            return None
        start = int(batch.anchors[0])
        is_in_first_answer = batch.anchors == start + np.arange(len(batch.anchors))
        anchors = batch.anchors[: int(is_in_first_answer.sum())]

        ends = [0, 1]  # of the pieces; the first token comes from the prompt alone
        for length in teacher_forced_rounds(anchors, self._first_accepted).lengths:
            if ends[-1] < _SAMPLE_TOKENS:
                ends += [ends[-1] + length - 1, ends[-1] + length]

        # A character may be spread over tokens, so each piece is what it adds to the text before it.
        texts = [""]
        for end in ends:
            texts.append(decode(batch.tokens[start : start + end].tolist()).rstrip("\ufffd"))
        pieces = [after[len(before) :] for before, after in pairwise(texts)]

        prompt_length = min(batch.positions[start], _SAMPLE_TOKENS)
        prompt = batch.tokens[start - prompt_length : start]
        return {"prompt": decode(prompt.tolist()), "rounds": list(zip(pieces[::2], pieces[1::2], strict=True))}
