"""The plan: seed, documents and budgets give every batch from its number alone, on any rank and after any restart."""

import zlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from draftline.data.store import Documents

_OPEN_BATCHES = 16  # first fit among this many fills a batch well and leaves the order all but random


@dataclass(frozen=True)
class Batch:
    """Documents laid end to end and padded to the token budget T."""

    tokens: np.ndarray  # [T] int64
    supervised: np.ndarray  # [T] bool
    positions: np.ndarray  # [T] int64, from 0 in each document
    bounds: tuple[int, ...]  # where each document starts, then where the padding starts
    anchors: np.ndarray  # [at most the anchor count] int64, ascending indices into the batch

    @property
    def num_tokens(self) -> int:
        return self.bounds[-1]

    def extents(self) -> list[tuple[int, int]]:
        return list(pairwise(self.bounds))

    def checksum(self) -> int:
        return zlib.crc32(self.tokens.tobytes())


def assemble(documents: list[tuple[np.ndarray, np.ndarray]], token_budget: int) -> Batch:
    """Lay out (tokens, supervised) pairs, with an anchor at every position that can be one."""
    tokens, positions = np.zeros(token_budget, np.int64), np.zeros(token_budget, np.int64)
    supervised = np.zeros(token_budget, bool)
    bounds = [0]
    for document_tokens, document_supervised in documents:
        where = slice(bounds[-1], bounds[-1] + len(document_tokens))
        tokens[where], supervised[where] = document_tokens, document_supervised
        positions[where] = np.arange(len(document_tokens))
        bounds.append(where.stop)
    # In serving, an anchor is a token that the target wrote and that another follows.
    anchors = np.flatnonzero(supervised[:-1] & supervised[1:] & (positions[1:] > 0))
    return Batch(tokens, supervised, positions, tuple(bounds), anchors)


def pack(numbers: np.ndarray, lengths: np.ndarray, token_budget: int) -> list[list[int]]:
    """Share documents out into batches, roughly in the order given."""
    batches: list[list[int]] = []
    room: dict[int, int] = {}  # tokens left in each open batch
    for number, length in zip(numbers.tolist(), lengths[numbers].tolist(), strict=True):
        chosen = next((index for index, left in room.items() if left >= length), len(batches))
        if chosen == len(batches):
            if len(room) == _OPEN_BATCHES:
                del room[min(room, key=room.__getitem__)]
            batches.append([])
            room[chosen] = token_budget
        batches[chosen].append(number)
        room[chosen] -= length
    return batches


class BatchSchedule:
    """An endless sequence of batches over some documents, each document once an epoch.

    Draws use NumPy's `RandomState`, whose streams are frozen, so that a run resumes alike after an upgrade.
    """

    def __init__(
        self, documents: Documents, numbers: np.ndarray, token_budget: int, num_anchors: int, seed: int
    ) -> None:
        self.documents, self.numbers = documents, numbers
        self.token_budget, self.num_anchors, self.seed = token_budget, num_anchors, seed
        self._sizes: dict[int, int] = {}
        self._packed: tuple[int, list[list[int]]] | None = None

    def epoch(self, epoch: int) -> list[list[int]]:
        if self._packed is None or self._packed[0] != epoch:
            order = self._random(0, epoch).permutation(self.numbers)
            self._packed = epoch, pack(order, self.documents.lengths, self.token_budget)
        return self._packed[1]

    def count_batches(self, epochs: float) -> int:
        whole = int(epochs)
        return sum(map(self._size, range(whole))) + round((epochs - whole) * self._size(whole))

    def batch(self, number: int) -> Batch:
        epoch, index = 0, number
        while index >= self._size(epoch):
            index -= self._size(epoch)
            epoch += 1
        chosen = self.epoch(epoch)[index]
        batch = assemble([(self.documents.tokens(n), self.documents.supervised(n)) for n in chosen], self.token_budget)
        anchors = np.sort(self._random(1, number).permutation(batch.anchors)[: self.num_anchors])
        return Batch(batch.tokens, batch.supervised, batch.positions, batch.bounds, anchors)

    def _size(self, epoch: int) -> int:
        if epoch not in self._sizes:
            self._sizes[epoch] = len(self.epoch(epoch))
        return self._sizes[epoch]

    def _random(self, purpose: int, number: int) -> np.random.RandomState:
        return np.random.RandomState([*divmod(self.seed % 2**64, 2**32), purpose, number])
