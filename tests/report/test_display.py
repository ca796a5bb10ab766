"""The progress display and the trackers."""

import sys

import pytest

from draftline.api import train
from draftline.config import TrainConfig
from draftline.errors import InputError
from draftline.report import console, trackers
from draftline.system.progress import advance
from tests.helpers import SMALL_RUN, read_losses


@pytest.fixture
def run(target, data, tmp_path):
    return lambda **more: train(TrainConfig(**SMALL_RUN, target=target, data=data, out=tmp_path, steps=4, **more))


def test_without_a_terminal_there_are_a_few_plain_lines(monkeypatch, capsys):
    with console.showing_progress():
        for step in range(51, 201):  # a resumed run, at two seconds a step
            monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda step=step: 2 * step}))
            advance("Training", step, 200, "loss 1")
    lines = capsys.readouterr().err.splitlines()
    assert lines[:2] == ["Training 51/200  loss 1", "Training 57/200  loss 1  5 min left"]
    assert lines[-1] == "Training 200/200  loss 1" and len(lines) < 30


def test_an_engines_start_up_does_not_count_towards_the_time_left(monkeypatch, capsys):
    with console.showing_progress():
        for seconds, done in [(0, 0), (300, 1), (320, 21)]:
            monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda seconds=seconds: seconds}))
            advance("Answering", done, 51)
    assert capsys.readouterr().err.splitlines()[-1] == "Answering 21/51  30 s left"


def test_a_terminal_gets_a_live_bar(run, monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "140"}.items():
        monkeypatch.setenv(name, value)
    with console.showing_progress():
        run()
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("\x1b[2K", "4/4", "loss ", "  acceptance length ", "tokens/s"))


def test_tensorboard_gets_every_row(run, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tensorboard=True)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(read_losses(tmp_path))
    assert [event.step for event in events.Scalars("validation_acceptance_length")] == [4]


def test_wandb_gets_every_row(run, tmp_path, monkeypatch, caplog):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    run(wandb=True)
    wandb.teardown()
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss)[:8].encode() in stored.read_bytes() for loss in read_losses(tmp_path))
    assert "--wandb" not in caplog.text


def test_a_missing_tracker_is_refused_and_a_failing_one_dropped(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        run(wandb=True)
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(trackers, "_open_tensorboard", lambda folder, step: 1 / 0)
    run(tensorboard=True)
    assert caplog.text.count("--tensorboard failed") == 1 and len(read_losses(tmp_path)) == 4
