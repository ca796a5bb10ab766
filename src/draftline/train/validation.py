"""What a walk over the held-out answers shows: acceptance length overall, by slot, source and context, and a sample."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from draftline.data.schedule import Batch
from draftline.evaluate.figures import share_by_slot
from draftline.evaluate.teacher_forcing import teacher_forced_rounds

_SHORTEST_CONTEXT = 64
_SAMPLE_TOKENS = 200


class Validation:
    def __init__(self, batches: Sequence[Batch], accepted: np.ndarray, sources: Sequence[Sequence[str]]) -> None:
        """`accepted` has a row for each batch, with a count for each of its anchors. `sources` name its documents."""
        self._batch, self._accepted = batches[0], accepted[0]
        walks = [teacher_forced_rounds(batch.anchors, counts) for batch, counts in zip(batches, accepted, strict=True)]
        self._lengths = np.concatenate([rounds.lengths for rounds in walks])
        self._contexts = np.concatenate([b.positions[rounds.anchors] for b, rounds in zip(batches, walks, strict=True)])
        self._sources = np.concatenate(
            [
                np.array(names)[np.searchsorted(batch.bounds, rounds.anchors, "right") - 1]
                for batch, rounds, names in zip(batches, walks, sources, strict=True)
            ]
        )

    @property
    def acceptance_length(self) -> float | None:
        return float(self._lengths.mean()) if len(self._lengths) else None

    def details(self, block_size: int, decode: Callable[[list[int]], str]) -> dict[str, Any]:
        bounds = 1 << np.ceil(np.log2(np.maximum(self._contexts, _SHORTEST_CONTEXT))).astype(int)
        return {
            "acceptance_length": self.acceptance_length,
            "rounds": len(self._lengths),
            "by_slot": share_by_slot(self._lengths.tolist(), block_size),
            "by_source": self._grouped(self._sources),
            "by_context": self._grouped(bounds),
            "sample": self._sample(decode),
        }

    def _grouped(self, keys: np.ndarray) -> dict[str, dict[str, float]]:
        groups = {str(key): self._lengths[keys == key] for key in np.unique(keys)}
        return {key: {"acceptance_length": float(own.mean()), "rounds": len(own)} for key, own in groups.items()}

    def _sample(self, decode: Callable[[list[int]], str]) -> dict[str, Any] | None:
        """The first answer, as pairs: a round's accepted drafts, and the token that the target adds."""
        batch = self._batch
        if not len(batch.anchors):
            return None
        first = int(batch.anchors[0])
        count = int((batch.anchors == first + np.arange(len(batch.anchors))).sum())
        edges = [0, 1]  # the first token comes from the prompt alone
        for length in teacher_forced_rounds(batch.anchors[:count], self._accepted).lengths:
            if edges[-1] < _SAMPLE_TOKENS:
                edges += [edges[-1] + length - 1, edges[-1] + length]
        # A character may be spread over tokens, so each piece is what it adds to the text before it.
        texts = ["", *(decode(batch.tokens[first : first + edge].tolist()).rstrip("\ufffd") for edge in edges)]
        pieces = [after[len(before) :] for before, after in pairwise(texts)]
        prompt = batch.tokens[first - min(batch.positions[first], _SAMPLE_TOKENS) : first]
        return {"prompt": decode(prompt.tolist()), "rounds": list(zip(pieces[::2], pieces[1::2], strict=True))}
