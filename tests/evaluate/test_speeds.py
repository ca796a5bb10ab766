"""The arithmetic of `eval --engine vllm`."""

from collections import Counter

import numpy as np
import pytest

from draftline.engine.metrics import Counters
from draftline.evaluate.load import Pass, Reply, choose_prompts
from draftline.evaluate.result import Trial
from draftline.evaluate.speeds import choose_best, compare_speed


def make_pass(latencies):
    replies = [Reply(index, [7] * 10, seconds) for index, seconds in enumerate(latencies)]
    return Pass(1, replies, sum(latencies), Counters(0, 0, 0, Counter()))


def make_trial(latencies, baseline):
    return Trial(
        method="dflash",
        drafter="d",
        num_drafts=3,
        speeds=[compare_speed(make_pass(latencies), make_pass(baseline), is_greedy=True)],
        acceptance_length=None,
        engine_acceptance_length=None,
        teacher_forced_acceptance_length=None,
        by_slot=[],
        command="",
    )


def test_the_interval_is_that_of_a_mean_over_paired_prompts():
    random = np.random.default_rng(1)
    baseline = random.uniform(1, 9, 100)
    (paired,) = make_trial(baseline / 2, baseline).speeds
    assert (paired.speedup_low, paired.speedup, paired.speedup_high) == pytest.approx((2, 2, 2))

    latencies = random.normal(1, 0.2, 100)
    (noisy,) = make_trial(latencies, [2] * 100).speeds
    half_width = 1.96 * latencies.std() / 10 / latencies.mean() * noisy.speedup
    assert noisy.speedup_high - noisy.speedup_low == pytest.approx(2 * half_width, rel=0.15)


def test_a_gain_within_the_noise_is_not_recommended():
    baseline = [1.0] * 8
    plain = make_trial(baseline, baseline)
    lucky = make_trial([0.1, 1.5] * 4, baseline)
    steady = make_trial([0.9] * 8, baseline)
    assert lucky.speeds[0].speedup > steady.speeds[0].speedup
    assert choose_best([plain, lucky])[0].trial == 0
    assert choose_best([plain, lucky, steady])[0].trial == 2


def test_a_low_concurrency_gets_a_sample_of_the_whole_file():
    sample = choose_prompts(120, 1)
    assert len(set(sample)) == 32 and Counter(index // 40 for index in sample) == {0: 11, 1: 11, 2: 10}
    assert choose_prompts(120, 16) == list(range(120))
    assert choose_prompts(3, 2) == [0, 1, 2, 0, 1, 2, 0, 1]
