"""Which documents are trained on, and which are held out for validation."""

from typing import NamedTuple

import numpy as np

from draftline.data.store import Documents

_MOST_HELD_OUT = 128


class Split(NamedTuple):
    """Numbers of documents."""

    training: np.ndarray
    held_out: np.ndarray


def split_by_record(documents: Documents) -> Split:
    """The numbers of the training and the held-out documents.

    Whole records are held out, one in fifty, whatever the seed, so that runs on the same data can be compared.
    """
    num_records = int(documents.records[-1]) + 1
    num_held_out = min(max(num_records // 50, 1), _MOST_HELD_OUT, num_records - 1)
    held_out = np.isin(documents.records, np.random.RandomState(0).permutation(num_records)[:num_held_out])
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out))
