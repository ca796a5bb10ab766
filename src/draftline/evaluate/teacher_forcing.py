"""The rounds that decoding would take over recorded answers, found by stepping through them."""

from typing import NamedTuple

import numpy as np


class Rounds(NamedTuple):
    anchors: np.ndarray  # where each round starts
    lengths: np.ndarray  # the tokens that it produces


def teacher_forced_rounds(anchors: np.ndarray, accepted: np.ndarray) -> Rounds:
    """Given every possible anchor of a batch, and how many drafts are right at each.

    An answer is a run of consecutive anchors, and has one token after its last. Each round produces the accepted
    drafts and the target's own next token, which is the next anchor.
    """
    starts, place = [], 0
    for end in (*np.flatnonzero(np.diff(anchors) != 1) + 1, len(anchors)):
        while place < end:
            starts.append(place)
            place = min(place + int(accepted[place]) + 1, end)
    return Rounds(anchors[starts], np.diff([*starts, len(anchors)]))
