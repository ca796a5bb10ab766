"""The best drafter survives deleted checkpoints, stops and kills, or the run says that it is gone."""

import itertools
import json
import os
import shutil

import torch

from draftline.formats import zlab
from draftline.run import exported
from draftline.run.paths import RunPaths
from tests import tiny
from tests.helpers import CPU, make_drafter, make_spec, read_metrics
from tests.run.runs import PEAK_AT_5, STOPPED, launch, plant, weights


def validation_step(folder):
    return json.loads((folder / "validation.json").read_text())["step"]


def test_a_finished_run_without_checkpoints_is_not_trained_again(command, finished, originals):
    shutil.rmtree(finished / "checkpoints")
    assert command(finished, stop_at=1) == 0
    assert weights(finished) == weights(originals / "finished")
    assert read_metrics(finished) == read_metrics(originals / "finished")


def test_a_stopped_run_without_checkpoints_keeps_its_drafter_until_it_is_beaten(command, stopped, caplog):
    best = weights(stopped)
    shutil.rmtree(stopped / "checkpoints")
    assert command(stopped, lengths=(5.0,) * 6, stop_at=2) == STOPPED  # step 1 ties with the drafter of step 2
    assert weights(stopped) == best and "starts again from step 1" in caplog.text
    assert command(stopped, lengths=PEAK_AT_5) == 0
    assert weights(stopped) != best and validation_step(stopped) == 5


def test_a_drafter_that_was_never_validated_is_not_replaced_by_an_earlier_step(command, tmp_path):
    one = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.conversations(1))
    flags = [flag for flag in command.flags(tmp_path / "run") if not flag.startswith("--data")] + [f"--data={one}"]
    assert launch(*flags, stop_at=3) == STOPPED
    later = weights(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert launch(*flags, stop_at=1) == STOPPED
    assert weights(tmp_path / "run") == later


def test_a_drafter_that_is_newer_than_the_checkpoint_is_not_replaced_by_a_worse_one(command, stopped):
    best = weights(stopped)
    for step in (2, 3, 4):
        shutil.rmtree(stopped / f"checkpoints/step-{step:08}")
    assert command(stopped, stop_at=1) == STOPPED  # which leaves a checkpoint from before the best step
    assert command(stopped, lengths=(2.0, 2.5, 3.0, 3.0, 4.0, 4.5)) == 0
    assert weights(stopped) == best and validation_step(stopped) == 2


def test_a_drafter_that_was_moved_away_is_restored_from_its_checkpoint(command, stopped, originals):
    shutil.rmtree(stopped / "drafter")
    assert command(stopped) == 0
    assert weights(stopped) == weights(originals / "finished") and validation_step(stopped) == 2
    losses = [[row["loss"] for row in read_metrics(folder)] for folder in (stopped, originals / "finished")]
    assert losses[0] == losses[1]


def test_a_drafter_that_no_checkpoint_holds_is_reported_lost(command, finished, caplog):
    shutil.rmtree(finished / "drafter")
    assert command(finished) == 0
    assert "(step 2, acceptance length 5.000) is no longer in" in caplog.text
    assert not (finished / "validation.json").exists() and "5.000" not in (finished / "drafter/README.md").read_text()


def test_a_first_format_run_without_checkpoints_keeps_its_drafter(first_format):
    """Only its metrics say what it exported."""
    best = weights(first_format)
    shutil.rmtree(first_format / "checkpoints")
    assert launch("--config=run/config.toml", stop_at=1) == STOPPED
    assert weights(first_format) == best


def test_an_export_that_the_first_release_left_between_its_renames_is_put_back(first_format):
    best = weights(first_format)
    (first_format / "drafter").rename(first_format / "drafter.old.partial")
    shutil.rmtree(first_format / "checkpoints")
    assert launch("--config=run/config.toml", stop_at=1) == STOPPED
    assert weights(first_format) == best


class Killed(BaseException):
    pass


def test_a_kill_before_any_rename_of_an_export_leaves_a_whole_drafter(tmp_path, monkeypatch):
    paths = RunPaths(tmp_path)
    drafter = make_drafter(make_spec())

    def export(value):
        drafter.fc.weight.data.fill_(value)
        zlab.export(drafter, exported.staging_folder(paths))
        exported.install(paths)

    def exported_value():
        return zlab.load(str(paths.drafter), CPU, torch.float32).fc.weight[0, 0].item()

    def dying(rename, calls, num_allowed):
        def counted(source, destination):
            if next(calls) >= num_allowed:
                raise Killed
            rename(source, destination)

        return counted

    export(1)
    plant(tmp_path, {"drafter/extra.gguf": "mine"})
    for num_allowed in itertools.count():
        calls = itertools.count()
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "rename", dying(os.rename, calls, num_allowed))
                patch.setattr(os, "replace", dying(os.replace, calls, num_allowed))
                export(2)
            break
        except Killed:
            assert exported_value() == 1
    assert num_allowed > 2 and exported_value() == 2
    assert not paths.kept.exists() and (paths.drafter / "extra.gguf").exists()


def test_a_stop_saves_before_it_validates_and_the_next_launch_makes_up_for_it(command, tmp_path):
    """With real validations, which a resumed run must repeat exactly. The second stop is in the last step."""
    assert command(tmp_path / "whole", "--validate-every=2", lengths=None) == 0
    for step in (2, 6):
        assert command(tmp_path / "run", "--validate-every=2", lengths=None, stop_at=step) == STOPPED
        assert "validation_loss" not in read_metrics(tmp_path / "run")[-1]
        assert (tmp_path / f"run/checkpoints/step-{step:08}").exists()
    assert command(tmp_path / "run", "--validate-every=2", lengths=None) == 0
    for key in ("loss", "validation_loss"):
        found, wanted = ([row.get(key) for row in read_metrics(tmp_path / name)] for name in ("run", "whole"))
        assert found == wanted
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
