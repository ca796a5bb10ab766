"""The launcher's handling of signals and failures, with scripted ranks that start at once."""

import json
import signal
import subprocess
import sys
import time

import pytest

from draftline.distributed import launcher
from draftline.distributed.launcher import LaunchSpec, launch
from draftline.distributed.layout import Layout
from draftline.errors import RunError, Stopped


def run(folder, behaviours, when_all_started=None, max_restarts=0):
    started = []

    def on_event(pid):
        started.append(pid)
        assert len(started) <= len(behaviours), "the ranks were restarted"
        if when_all_started and len(started) == len(behaviours):
            when_all_started()

    spec = LaunchSpec(
        layout=Layout(1, len(behaviours) - 1),
        entry_module="tests.distributed.scripted_child",
        payload=json.dumps(behaviours),
        log_paths=[folder / f"{rank}.log" for rank in range(len(behaviours))],
        on_event=on_event,
        max_restarts=max_restarts,
    )
    launch(spec)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("behaviours", [["load", "load"], ["train", "load"], ["train", "train"]])
def test_a_signal_stops_the_ranks_in_any_phase(tmp_path, behaviours, number):
    with pytest.raises(Stopped) as caught:
        run(tmp_path, behaviours, lambda: signal.raise_signal(number), max_restarts=1)
    assert caught.value.signal_number == number
    for rank, behaviour in enumerate(behaviours):
        assert ("saved" in (tmp_path / f"{rank}.log").read_text()) == (behaviour == "train")


def test_a_signal_is_passed_on_while_the_launcher_is_busy(tmp_path):
    def be_busy_until_saved():
        signal.raise_signal(signal.SIGTERM)
        deadline = time.monotonic() + 20
        while "saved" not in (tmp_path / "1.log").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with pytest.raises(Stopped):
        run(tmp_path, ["train", "train"], be_busy_until_saved)


def test_a_failure_after_a_signal_is_reported_and_not_restarted(tmp_path):
    with pytest.raises((RunError, Stopped), match="drafter rank 1 failed: The disk is full"):
        run(tmp_path, ["train", "fail to save"], lambda: signal.raise_signal(signal.SIGTERM), max_restarts=1)


def test_the_rank_that_did_not_arrive_is_blamed_rather_than_the_first_that_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_SECONDS_OF_GRACE", 0.1)
    with pytest.raises(RunError, match=r"^drafter rank 2 stalled"):
        run(tmp_path, ["train", "miss rank 2", "train"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_a_child_that_watches_nothing_is_killed_with_its_parent(tmp_path):
    """The child holds the parent's standard output, so reading that ends only when both have gone."""
    code = """if True:
        import os, pathlib, sys
        from draftline.system.processes import start_child
        start_child(["sleep", "30"], os.environ, pathlib.Path(sys.argv[1]), pass_fds=[os.dup(1)])
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "log"], stdout=subprocess.PIPE, timeout=20, check=True)
