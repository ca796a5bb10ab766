"""The speed figures, against a scripted clock."""

from types import SimpleNamespace

import pytest

from draftline.distributed.exchange import TargetUsage
from draftline.distributed.group import RankGroup
from draftline.distributed.layout import Layout
from draftline.run import throughput
from draftline.run.throughput import Throughput, advise

START_UP_WAIT = 50.0


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_waiting_during_start_up_is_in_no_row(clock):
    drafters = RankGroup()
    drafters.watchdog.seconds_waited = START_UP_WAIT
    speeds = Throughput(Layout(2, 1), drafters)
    for step in range(1, 6):
        clock.now += 4
        drafters.watchdog.seconds_waited += 1
        row = speeds.record(1200, drafters.watchdog.seconds_waited, 0, TargetUsage(600 * step, 2 * step))
        assert row == {
            "seconds": 4,
            "tokens_per_second": 300,
            "drafter_tokens_per_second": 400,
            "drafter_waiting": 0.25,
            "target_tokens_per_second": 600,
            "target_waiting": 0.5,
        }


@pytest.mark.parametrize("start_up_wait", [START_UP_WAIT, 2.999])
def test_without_the_group_the_first_step_counts_as_work(clock, start_up_wait):
    speeds = Throughput(Layout(0, 2))
    rows = []
    for step in (1, 2):
        clock.now += 4
        rows.append(speeds.record(1200, start_up_wait + step - 1, 0, TargetUsage(600 * step, step)))
    assert [row["drafter_tokens_per_second"] for row in rows] == [400, 600]
    assert [row["drafter_waiting"] for row in rows] == [0, 0.25]


def test_a_wait_that_is_reported_a_step_late_gives_no_absurd_rate(clock):
    speeds = Throughput(Layout(1, 2))
    clock.now += 30  # the main rank exports, and the other's wait for it is read only after the next step
    speeds.record(1200, 0, 0, TargetUsage(2400, 1))
    clock.now += 4
    row = speeds.record(1200, 13, 0, TargetUsage(2400, 1))
    assert row["drafter_tokens_per_second"] == 300 and row["drafter_waiting"] == 0


def test_steps_within_one_round_all_have_the_targets_rate(clock):
    speeds = Throughput(Layout(5, 3))
    for _ in range(5):
        clock.now += 4
        assert speeds.record(1200, 0, 0, TargetUsage(1200, 10))["target_tokens_per_second"] == 600


def test_advice_names_a_faster_split_only_if_there_is_one():
    assert "--target-ranks 6 --drafter-ranks 2 should be 1.2" in advise(Layout(5, 3), 50_000, 150_000)
    assert advise(Layout(5, 3), 50_000, 52_000) == ""


def test_getting_features_from_engines_is_waiting_and_no_rate_of_the_target(clock):
    speeds = Throughput(Layout(0, 1), RankGroup(), has_engines=True)
    clock.now += 4
    row = speeds.record(1200, 0, 0, TargetUsage(1200, 1))
    assert row == {"seconds": 4, "tokens_per_second": 300, "drafter_tokens_per_second": 400, "drafter_waiting": 0.25}
    assert speeds.describe() == "Speed: 300 tokens/s; the drafter alone 400, waiting 25% of the time."
