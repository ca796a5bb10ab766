"""--augment: make a document that has been seen before new, by swapping its repeated rare words for others.

Much of what a drafter can predict is copied from the context. From a few answers it learns their names and terms by
heart instead. With "Tom" turned into "Asia" throughout a document, only copying finds the label.
"""

import re
from collections.abc import Mapping

import numpy as np

_DOCUMENT_SHARE = 0.8
_TOKEN_SHARE = 0.5  # of a document's repeated rare tokens
_NUM_COMMON_TOKENS = 400  # which carry the grammar, and stay
_TOKENS_COUNTED = 1 << 22
# A token is swapped for one of its own kind. Byte-level BPE spells a leading space Ġ, and SentencePiece ▁.
_KINDS = tuple(map(re.compile, ("[Ġ▁][a-z]{3,}", "[Ġ▁][A-Z][a-z]+", "[a-z]{2,}", "[A-Z][a-z]+")))
_KEPT = -1


class WordSwaps:
    """Which tokens may stand for one another."""

    def __init__(self, vocabulary: Mapping[str, int], vocab_size: int, corpus: np.ndarray) -> None:
        """`vocabulary` is the tokenizer's, and `vocab_size` the embedding's. `corpus` shows which tokens are common."""
        counts = np.bincount(corpus[:_TOKENS_COUNTED])
        common = np.argsort(-counts, kind="stable")[: min(_NUM_COMMON_TOKENS, np.count_nonzero(counts))]
        self._kinds = np.full(vocab_size, _KEPT)
        for text, token in vocabulary.items():
            for kind, pattern in enumerate(_KINDS):
                if token < vocab_size and pattern.fullmatch(text):
                    self._kinds[token] = kind
        self._kinds[common] = _KEPT
        self._members = [np.flatnonzero(self._kinds == kind) for kind in range(len(_KINDS))]

    def apply(self, tokens: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """A variant of a document's `tokens`, in which equal tokens are still equal."""
        if random.rand() >= _DOCUMENT_SHARE:
            return tokens
        distinct, places, counts = np.unique(tokens, return_inverse=True, return_counts=True)
        kinds = self._kinds[distinct]
        is_swapped = (counts > 1) & (kinds != _KEPT) & (random.rand(len(distinct)) < _TOKEN_SHARE)
        for index in np.flatnonzero(is_swapped):
            members = self._members[kinds[index]]
            distinct[index] = members[random.randint(len(members))]
        return distinct[places]
