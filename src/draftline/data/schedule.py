"""Pack documents into batches, so that any batch follows from its number alone, on any rank and after any restart."""

import zlib
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from draftline.data.augmentation import WordSwaps
from draftline.data.store import Documents

_MAX_OPEN_BATCHES = 16  # first fit among this many fills a batch well and leaves the order all but random
# Independent streams of random numbers.
_ORDER_STREAM = 0
_ANCHOR_STREAM = 1
_SWAP_STREAM = 2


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
        """The count of tokens without the padding."""
        return self.bounds[-1]

    def extents(self) -> list[tuple[int, int]]:
        """Where each document starts and ends."""
        return list(pairwise(self.bounds))

    def checksum(self) -> int:
        """A hash of the tokens, by which two ranks can tell that they hold the same batch."""
        return zlib.crc32(self.tokens.tobytes())


def assemble(documents: list[tuple[np.ndarray, np.ndarray]], token_budget: int) -> Batch:
    """Lay out (tokens, supervised) pairs as a batch, with an anchor at every position that can be one."""
    tokens = np.zeros(token_budget, np.int64)
    supervised = np.zeros(token_budget, bool)
    positions = np.zeros(token_budget, np.int64)
    bounds = [0]
    for document_tokens, document_supervised in documents:
        start = bounds[-1]
        end = start + len(document_tokens)
        tokens[start:end] = document_tokens
        supervised[start:end] = document_supervised
        positions[start:end] = np.arange(end - start)
        bounds.append(end)
    # In serving, an anchor is a token that the target wrote and that another follows.
    next_is_in_document = positions[1:] > 0
    anchors = np.flatnonzero(supervised[:-1] & supervised[1:] & next_is_in_document)
    return Batch(tokens, supervised, positions, tuple(bounds), anchors)


def pack(numbers: np.ndarray, lengths: np.ndarray, token_budget: int) -> list[list[int]]:
    """Share the documents `numbers` out into batches by first fit, roughly in the order given.

    `lengths` are those of all the store's documents. When too many batches are open, the fullest is closed.
    """
    batches: list[list[int]] = []
    room: dict[int, int] = {}  # tokens left in each open batch, by its index
    for number, length in zip(numbers.tolist(), lengths[numbers].tolist(), strict=True):
        chosen = _first_fit(room, length)
        if chosen is None:
            if len(room) == _MAX_OPEN_BATCHES:
                fullest = min(room, key=lambda index: room[index])
                del room[fullest]
            chosen = len(batches)
            batches.append([])
            room[chosen] = token_budget
        batches[chosen].append(number)
        room[chosen] -= length
    return batches


def _first_fit(room: dict[int, int], length: int) -> int | None:
    for index, tokens_left in room.items():
        if tokens_left >= length:
            return index
    return None


class BatchSchedule:
    """An endless sequence of batches over the documents `numbers`, each document once an epoch.

    Draws use NumPy's `RandomState`, whose streams are frozen, so that a run resumes alike after an upgrade.
    """

    def __init__(
        self,
        documents: Documents,
        numbers: np.ndarray,
        token_budget: int,
        num_anchors: int,
        seed: int,
        swaps: WordSwaps | None = None,
    ) -> None:
        """With `swaps`, every epoch but the first has variants of the documents."""
        self.swaps = swaps
        self.documents = documents
        self.numbers = numbers
        self.token_budget = token_budget
        self.num_anchors = num_anchors
        self.seed = seed
        self._epoch_sizes: dict[int, int] = {}
        self._packed_epoch: int | None = None  # only the latest epoch's packing is kept
        self._packed_batches: list[list[int]] = []

    def epoch(self, epoch: int) -> list[list[int]]:
        """The numbers of the documents in each of an epoch's batches."""
        if epoch != self._packed_epoch:
            order = self._random(_ORDER_STREAM, epoch).permutation(self.numbers)
            self._packed_batches = pack(order, self.documents.lengths, self.token_budget)
            self._packed_epoch = epoch
        return self._packed_batches

    def count_batches(self, epochs: float) -> int:
        """How many batches make up so many epochs, the last of which may be a fraction."""
        whole_epochs = int(epochs)
        in_whole_epochs = sum(self._epoch_size(epoch) for epoch in range(whole_epochs))
        return in_whole_epochs + round((epochs - whole_epochs) * self._epoch_size(whole_epochs))

    def batch(self, number: int) -> Batch:
        """The batch at this place in the sequence, with a random sample of at most `num_anchors` of its anchors."""
        epoch = 0
        index = number
        while index >= self._epoch_size(epoch):
            index -= self._epoch_size(epoch)
            epoch += 1
        chosen = self.epoch(epoch)[index]
        documents = [(self.documents.tokens(one), self.documents.supervised(one)) for one in chosen]
        if self.swaps and epoch:
            random = self._random(_SWAP_STREAM, number)
            documents = [(self.swaps.apply(tokens, random), supervised) for tokens, supervised in documents]
        batch = assemble(documents, self.token_budget)
        shuffled = self._random(_ANCHOR_STREAM, number).permutation(batch.anchors)
        return replace(batch, anchors=np.sort(shuffled[: self.num_anchors]))

    def _epoch_size(self, epoch: int) -> int:
        """An epoch's count of batches, which varies a little with the order of the documents."""
        if epoch not in self._epoch_sizes:
            self._epoch_sizes[epoch] = len(self.epoch(epoch))
        return self._epoch_sizes[epoch]

    def _random(self, stream: int, number: int) -> np.random.RandomState:
        high, low = divmod(self.seed % 2**64, 2**32)  # RandomState takes its seed as 32-bit integers
        return np.random.RandomState([high, low, stream, number])
