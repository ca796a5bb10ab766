import json

import pytest

from draftline.engine.speculation import gpu_ngram
from draftline.evaluate.ngram import replay_ngram


def rounds(prompt, answer):
    return replay_ngram(list(prompt.encode()), list(answer.encode())).rounds


@pytest.mark.parametrize(
    ("prompt", "answer", "wanted"),
    [
        # One token is too short to look up. Then "ab" drafts "cdef", and "defg" drafts "h.ab", of which "h" is right.
        ("abcdefgh.", "abcdefghXY", [1, 5, 2, 1]),
        ("ab1.ab2.a", "b1XY", [1, 1, 1]),  # ".ab" is the longest match, so the draft is "2", not "1"
        ("ab1.ab2.a", "b1XY", [1, 1, 1]),  # "ab" has two matches, and the earliest counts
        ("bcde1.abcde2-abcd", "e1XY", [2, 1]),  # a match of five tokens counts for no more than one of four
        ("aa", "aaaaaaaaaaaa", [2, 2, 4, 3]),  # drafts end where the text so far does
        ("abcdef.a", "bcd", [2]),  # nothing counts past the end of the answer
        ("abab", "a", []),
        ("a", "bcd", [1, 1]),
    ],
)
def test_rounds_equal_those_worked_by_hand(prompt, answer, wanted):
    assert rounds(prompt, answer) == wanted


def test_the_settings_are_those_that_vllm_is_given():
    """The rounds above are worked with the same three numbers."""
    _, config = gpu_ngram("0.35.0").arguments()
    assert json.loads(config) == {
        "method": "ngram",
        "num_speculative_tokens": 4,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 4,
    }
