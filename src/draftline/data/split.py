"""Which documents are trained on, and which are held out for validation."""

from typing import NamedTuple

import numpy as np

from draftline.data.groups import group_records, hash_records
from draftline.data.store import Documents

MAX_HELD_OUT = 256  # groups; enough prompts for a closing figure with a standard error below 2%
FORMER_MAX_HELD_OUT = 128  # which the runs that began with it keep

_HOLD_OUT_ONE_IN = 50
_MAX_RECORDS_VALIDATED = 4  # of one group


class Split(NamedTuple):
    """The numbers of the documents on each side, ascending."""

    training: np.ndarray
    held_out: np.ndarray


def split_by_record(documents: Documents) -> Split:
    """The numbers of the training and the held-out documents.

    Whole records are held out, one in fifty, whatever the seed, so that runs on the same data can be compared.
    """
    num_records = int(documents.records[-1]) + 1
    num_held_out = min(max(num_records // 50, 1), FORMER_MAX_HELD_OUT, num_records - 1)
    held_out = np.isin(documents.records, np.random.RandomState(0).permutation(num_records)[:num_held_out])
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out))


def split_by_content(documents: Documents, max_groups: int = MAX_HELD_OUT) -> Split:
    """Hold out one in fifty of the groups of related records, so that validation shows nothing that was trained on.

    Content alone decides, not the seed or the order of the data. A single group holds nothing out. Validation gets a
    few records of each held-out group, without repeats, and the rest of that group is on neither side.
    """
    _, groups, sizes = np.unique(group_records(documents), return_inverse=True, return_counts=True)
    chosen = _choose_groups(sizes, max_groups)
    training = np.flatnonzero(~np.isin(groups[documents.records], chosen))
    held_out: list[int] = []
    for group in chosen:
        held_out += _choose_documents(documents, np.flatnonzero(groups == group))
    if documents.has_anchor(held_out) and not documents.has_anchor(training):
        # Only a store made under earlier rules has records without anchors. Training needs the others more.
        return Split(np.arange(len(documents)), np.zeros(0, np.int64))
    return Split(training, np.array(sorted(held_out), np.int64))


def _choose_groups(sizes: np.ndarray, max_groups: int) -> np.ndarray:
    """The groups to hold out, given each one's count of records. They come in order of hash, which is random."""
    num_groups = len(sizes)
    num_held_out = min(max(num_groups // _HOLD_OUT_ONE_IN, 1), max_groups, num_groups - 1)
    # An unusually large group would take too much from training.
    median = np.sort(sizes)[(num_groups - 1) // 2]
    max_size = np.clip(sizes.sum() // 10, median, 8 * median)
    return np.flatnonzero(sizes <= max_size)[:num_held_out]


def _choose_documents(documents: Documents, records: np.ndarray) -> list[int]:
    """The documents that stand for a group in validation: those of its longest distinct records."""
    bounds = documents.record_bounds
    distinct = records[np.unique(hash_records(documents, records), return_index=True)[1]]
    lengths = documents.offsets[bounds[distinct + 1]] - documents.offsets[bounds[distinct]]
    longest = distinct[np.argsort(-lengths, kind="stable")[:_MAX_RECORDS_VALIDATED]]
    chosen: list[int] = []
    for record in longest:
        numbers = range(bounds[record], bounds[record + 1])
        chosen += [number for number in numbers if not _is_repeated(documents, number, chosen)]
    return chosen


def _is_repeated(documents: Documents, number: int, others: list[int]) -> bool:
    """Whether one of `others` begins with the whole of document `number`, supervised alike."""
    tokens = documents.tokens(number)
    supervised = documents.supervised(number)
    for other in others:
        has_same_tokens = np.array_equal(tokens, documents.tokens(other)[: len(tokens)])
        if has_same_tokens and np.array_equal(supervised, documents.supervised(other)[: len(tokens)]):
            return True
    return False
