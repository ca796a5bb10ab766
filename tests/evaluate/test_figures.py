import numpy as np
import pytest

from draftline.evaluate.decode import Answer
from draftline.evaluate.figures import acceptance_interval


def interval(*all_rounds):
    return acceptance_interval([Answer([], list(rounds), 0.0) for rounds in all_rounds])


def test_the_interval_equals_one_worked_by_hand():
    # 40 tokens in 8 rounds leave the residuals -2, 0 and 2, so the standard error is sqrt(8 · 3 / 2) / 8.
    found = interval([4, 4], [5, 5, 5, 5], [], [6, 6])
    margin = 4.303 * 12**0.5 / 8
    assert (found.low, found.high) == pytest.approx((5 - margin, 5 + margin))
    assert interval([1], [9]).low == 1
    assert interval([2, 3], []) is None


@pytest.mark.parametrize(("num_answers", "quantile"), [(4, 3.182), (8, 2.365), (122, 1.980)])
def test_few_answers_get_students_wider_interval(num_answers, quantile):
    found = interval(*[[9], [11]] * (num_answers // 2))
    assert found.high - 10 == pytest.approx(quantile / (num_answers - 1) ** 0.5, rel=2e-3)


def test_the_interval_covers_the_truth_although_an_answers_rounds_are_alike():
    random = np.random.default_rng(0)
    num_covered = 0
    for _ in range(400):
        lengths = random.choice([1, 2, 4], size=40).tolist()
        found = interval(*[[length] * (12 // length) for length in lengths])
        num_covered += found.low <= 36 / (12 + 6 + 3) <= found.high
    assert 0.92 <= num_covered / 400 <= 0.98
