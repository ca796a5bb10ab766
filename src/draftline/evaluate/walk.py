"""Acceptance length on recorded answers, by stepping through them as the decoder would."""

import numpy as np


def walk(anchors: np.ndarray, accepted: np.ndarray) -> tuple[int, int]:
    """Tokens and rounds, given every possible anchor of a batch and how many drafts are right at each.

    An answer is a run of consecutive anchors, and has one token after its last. Each round produces the accepted
    drafts and the target's own next token, which is the next anchor.
    """
    rounds = 0
    for answer in np.split(accepted, np.flatnonzero(np.diff(anchors) != 1) + 1):
        place = 0
        while place < len(answer):
            place += int(answer[place]) + 1
            rounds += 1
    return len(anchors), rounds
