"""The rounds that decoding would take over recorded answers, found by stepping through them."""

from typing import NamedTuple

import numpy as np


class Rounds(NamedTuple):
    """The verification rounds of a batch."""

    anchors: np.ndarray  # [rounds] where each starts
    lengths: np.ndarray  # [rounds] the tokens that it produces


def teacher_forced_rounds(anchors: np.ndarray, accepted: np.ndarray) -> Rounds:
    """Find the rounds, given every possible anchor of a batch and how many drafts are right at each.

    An answer is a run of consecutive anchors, and has one token after its last. Each round produces the accepted
    drafts and the target's own next token, which is the next anchor.
    """
    gaps = np.flatnonzero(np.diff(anchors) != 1) + 1
    answer_ends = [*gaps, len(anchors)]
    starts = []
    index = 0
    for end in answer_ends:
        while index < end:
            starts.append(index)
            index = min(index + int(accepted[index]) + 1, end)
    return Rounds(anchors[starts], np.diff([*starts, len(anchors)]))


def count_matching(drafts: list[int], wanted: list[int]) -> int:
    """The length of the beginning that the two have in common."""
    count = 0
    for draft, token in zip(drafts, wanted, strict=False):
        if draft != token:
            break
        count += 1
    return count
