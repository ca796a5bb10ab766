"""From the passes of our own servers to speed-ups, to the draft lengths worth trying, and to what to deploy."""

from collections.abc import Sequence

import numpy as np

from draftline.evaluate.load import Pass
from draftline.evaluate.result import Best, Speed, Trial

_NUM_RESAMPLES = 1000
_MAX_FURTHER_LENGTHS = 2
_MIN_EXPECTED_GAIN = 1.05  # a server takes a minute to start
_MAX_FREE_TOKENS = 64  # up to so many, a step takes about as long as for one token


def compare_speed(measured: Pass, baseline: Pass, is_greedy: bool) -> Speed:
    """The figures of a pass, against the same requests without a drafter."""
    counters = measured.counters
    ms_per_token = None
    ms_per_step = None
    if counters.num_steps:
        ms_per_token = 1000 * counters.step_seconds / measured.num_decoded
        ms_per_step = 1000 * counters.step_seconds / counters.num_steps
    same_text = None
    if is_greedy:
        pairs = zip(measured.replies, baseline.replies, strict=True)
        same_text = sum(reply.tokens == plain.tokens for reply, plain in pairs) / len(measured.replies)
    speedup = measured.tokens_per_second / baseline.tokens_per_second
    low, high = _relative_interval(measured, baseline)
    return Speed(
        concurrency=measured.concurrency,
        requests=len(measured.replies),
        tokens_per_second=measured.tokens_per_second,
        ms_per_token=ms_per_token,
        ms_per_step=ms_per_step,
        speedup=speedup,
        speedup_low=speedup * low,
        speedup_high=speedup * high,
        same_text=same_text,
    )


def _relative_interval(measured: Pass, baseline: Pass) -> tuple[float, float]:
    """The 95% interval of a speed-up as factors of it, by a bootstrap over requests paired with the baseline's.

    At a fixed concurrency, tokens/s is proportional to the requests' tokens over the sum of their latencies.
    """
    num_requests = len(measured.replies)
    resamples = np.random.default_rng(0).integers(num_requests, size=(_NUM_RESAMPLES, num_requests))
    ratios = _relative_rates(measured, resamples) / _relative_rates(baseline, resamples)
    low, high = np.quantile(ratios, [0.025, 0.975])
    return float(low), float(high)


def _relative_rates(measured: Pass, resamples: np.ndarray) -> np.ndarray:
    """[resamples]: the rate of each row of request numbers in `resamples`, over that of the whole pass."""
    tokens = np.array([len(reply.tokens) for reply in measured.replies])
    seconds = np.array([reply.seconds for reply in measured.replies])
    rates = tokens[resamples].sum(1) / seconds[resamples].sum(1)
    return rates / (tokens.sum() / seconds.sum())


def promising_lengths(trial: Trial, baseline: Trial) -> list[int]:
    """Shorter draft lengths that should serve a causal drafter faster at some concurrency, the best first.

    With s_k the share of steps that accepted draft k of N, n drafts give 1 + s_1 + ... + s_n tokens a step. What a
    step costs beyond the baseline's is a fixed part, which shows at the lowest concurrency, and a part ∝ n / N.
    """
    overheads = {}
    step_times = {}
    for speed, plain in zip(trial.speeds, baseline.speeds, strict=True):
        if speed.ms_per_step is None or plain.ms_per_step is None:
            return []
        step_times[speed.concurrency] = speed.ms_per_step
        overheads[speed.concurrency] = max(0.0, speed.ms_per_step - plain.ms_per_step)
    lowest = min(overheads)
    fixed_overhead = overheads[lowest]
    if lowest * (trial.num_drafts + 1) > _MAX_FREE_TOKENS:
        fixed_overhead /= 2  # no pass shows it alone

    gains: dict[int, float] = {}
    for concurrency, step_time in step_times.items():
        variable_time = max(0.0, overheads[concurrency] - fixed_overhead)
        rates = _expected_rates(trial, step_time, variable_time)
        length = max(rates, key=rates.__getitem__)
        gain = rates[length] / rates[trial.num_drafts]
        if gain >= _MIN_EXPECTED_GAIN:
            gains[length] = max(gain, gains.get(length, 0))
    return sorted(gains, key=gains.__getitem__, reverse=True)[:_MAX_FURTHER_LENGTHS]


def _expected_rates(trial: Trial, step_time: float, variable_time: float) -> dict[int, float]:
    """Tokens for each unit of time, by draft length. Steps of 2, 4, 8, ... tokens fill vLLM's CUDA graphs exactly."""
    lengths = [2**exponent - 1 for exponent in range(1, trial.num_drafts.bit_length())]
    rates = {}
    for length in (trial.num_drafts, *lengths):
        saved_time = variable_time * (1 - length / trial.num_drafts)
        rates[length] = (1 + sum(trial.by_slot[:length])) / (step_time - saved_time)
    return rates


def choose_best(trials: Sequence[Trial]) -> list[Best]:
    """For each concurrency, the fastest trial whose whole interval lies above no drafter, which is `trials[0]`."""
    best = []
    for column, plain in enumerate(trials[0].speeds):
        speedups = {0: plain.speedup}
        for index, trial in enumerate(trials):
            speed = trial.speeds[column]
            if speed.speedup_low > 1:
                speedups[index] = speed.speedup
        best.append(Best(plain.concurrency, max(speedups, key=speedups.__getitem__)))
    return best
