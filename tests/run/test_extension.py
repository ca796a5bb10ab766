"""--extend: the schedule of the added steps, what a run keeps, and kills while its length changes."""

import json
import os
import shutil
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path

import pytest

from draftline.cli import parse
from draftline.data.split import split_by_content
from draftline.data.store import Documents
from draftline.distributed.layout import Layout
from draftline.run.job import Job, resolve_job
from draftline.run.recipe import Extension, Recipe
from draftline.target.source import Source
from draftline.train.stream import WorkStream
from tests.helpers import read_losses, read_metrics
from tests.run.runs import PEAK_AT_2, STEPS, STOPPED, contents, launch, weights

NO_GAIN = (*PEAK_AT_2, 4.0, 4.0, 4.0, 4.0)
PEAK_AT_8 = (*PEAK_AT_2, 4.0, 7.0, 4.0, 4.0)


class Killed(BaseException):
    pass


def read_json(path):
    return json.loads(path.read_text())


def history(folder):
    return [(row["loss"], row["learning_rate"], row.get("validation_loss")) for row in read_metrics(folder)]


def extended(recipe, after_step, steps):
    extension = Extension(after_step=after_step, former_steps=recipe.steps)
    return replace(recipe, steps=steps, extensions=(*recipe.extensions, extension))


def rates(recipe):
    return [recipe.rate_at(step) for step in range(1, recipe.steps + 1)]


def resolve(*flags):
    """The part of a launch that changes what the run is."""
    config = parse(["train", *map(str, flags)]).config
    return resolve_job(config, Source.open(config), Layout(0, 1), on_gpu=False)


@pytest.fixture
def recipe(originals):
    return replace(Recipe(**read_json(originals / "finished/run.json")["recipe"]), steps=100, learning_rate=1.0)


def test_added_steps_warm_up_from_the_final_rate_and_decay_to_the_new_end(recipe):
    twice_as_long = rates(extended(recipe, 100, 200))
    assert twice_as_long[:100] == rates(recipe)
    assert twice_as_long[99:104] == pytest.approx([0.03, 0.155, 0.277, 0.396, 0.513], abs=0.001)
    assert all(earlier > later for earlier, later in pairwise(twice_as_long[103:]))
    assert twice_as_long[-1] == pytest.approx(0.025, abs=0.001)
    assert max(rates(extended(recipe, 100, 105))[100:]) < 0.1


@pytest.mark.parametrize("after_step", [200, 150, 102, 100, 90])
def test_a_second_extension_leaves_the_rates_of_the_steps_done(recipe, after_step):
    once = extended(recipe, 100, 200)
    twice = rates(extended(once, after_step, 400))
    assert twice[:after_step] == rates(once)[:after_step]
    assert twice[after_step - 1] < twice[after_step] < twice[after_step - 1] + 0.15


@pytest.mark.parametrize(
    ("after_step", "init_from", "validated"),
    [
        (100, None, [60, 100, 120, 180, 200]),
        (100, "drafter", [0, 60, 100, 120, 180, 200]),
        (70, None, [60, 120, 180, 200]),
    ],
)
def test_each_batch_keeps_a_serial_number_of_its_own(recipe, originals, after_step, init_from, validated):
    documents = Documents(next(originals.glob("finished/documents/*")))
    recipe = replace(recipe, init_from=init_from)
    before = WorkStream(recipe, documents, split_by_content(documents), validate_every=60)
    after = WorkStream(extended(recipe, after_step, 200), documents, split_by_content(documents), validate_every=60)
    assert [step for step in range(201) if after.validation(step)] == validated
    serials = [item.serial for items in after.rounds(0, 3, lacks_validation=True) for item in items]
    assert serials == list(range(200 + len(validated)))
    assert all(after.training(step) == before.training(step) for step in range(after_step + 1))


def test_the_default_interval_of_validation_stays(command, tmp_path):
    flags = [flag for flag in command.flags(tmp_path) if not flag.startswith("--validate-every")]
    assert launch(*flags, "--steps=4000", stop_at=1) == STOPPED
    assert resolve(*flags, "--steps=8000", "--extend").config.validate_every == 200


def test_a_run_keeps_its_history_and_its_best_drafter_until_a_better_one(command, finished, originals):
    assert command(finished, "--steps=7", "--extend", lengths=NO_GAIN) == 0
    assert read_metrics(finished)[:STEPS] == read_metrics(originals / "finished")
    assert weights(finished) == weights(originals / "finished")
    assert read_json(finished / "result.json")["steps"] == 7
    assert "| 2 of 7 |" in (finished / "drafter/README.md").read_text()

    assert launch("--config", finished / "config.toml", "--steps=9") == 2
    assert launch("--config", finished / "config.toml", "--steps=9", "--extend", lengths=PEAK_AT_8) == 0
    assert read_json(finished / "validation.json")["step"] == 8
    assert weights(finished) != weights(originals / "finished")
    assert [entry["steps_done"] for entry in read_json(finished / "run.json")["launches"]] == [0, 6, 7]
    assert not (finished / "kept").exists()


def test_every_way_of_resuming_an_extension_is_exact(command, finished, tmp_path):
    whole = shutil.copytree(finished, tmp_path / "whole")
    assert command(whole, "--steps=10", "--extend", lengths=NO_GAIN) == 0

    assert command(finished, "--steps=10", "--extend", lengths=NO_GAIN, stop_at=7) == STOPPED
    assert not (finished / "result.json").exists()
    for step in (6, 7):  # so that it falls back to before the extension
        (finished / f"checkpoints/step-{step:08}/manifest.json").write_text("damaged")
    assert command(finished, "--steps=10", "--extend", lengths=NO_GAIN, stop_at=8) == STOPPED
    assert command(finished, "--steps=10", lengths=NO_GAIN, stop_at=9) == STOPPED
    assert launch("--config", finished / "config.toml", lengths=NO_GAIN) == 0
    assert history(finished) == history(whole)
    last = "checkpoints/step-00000010"
    assert contents(finished / last) == contents(whole / last) != {}


def test_a_stopped_run_of_the_first_release_is_extended_by_epochs(first_format):
    before = read_metrics(first_format)[:2]
    flags = ["--config=run/config.toml", "--epochs=1.5"]
    assert launch(*flags, "--extend") == 0
    identity = read_json(first_format / "run.json")
    assert identity["format_version"] == 4  # which earlier releases refuse
    assert identity["recipe"]["extensions"] == [{"after_step": 2, "former_steps": 5}]
    assert len(read_losses(first_format)) == identity["recipe"]["steps"] > 5
    assert read_metrics(first_format)[:2] == before
    assert resolve(*flags).recipe.steps == identity["recipe"]["steps"]


def test_a_validation_that_a_stop_put_off_at_the_former_end_is_made(command, tmp_path):
    assert command(tmp_path, "--steps=2", "--validate-every=50", lengths=None, stop_at=2) == STOPPED
    assert command(tmp_path, "--steps=4", "--validate-every=50", "--extend", lengths=None) == 0
    assert [row["step"] for row in read_metrics(tmp_path) if "validation_loss" in row] == [2, 4]


def killed_at_write(number, monkeypatch, action):
    """Whether `action` got as far as its rename or deletion of that number, and was ended just before it."""
    writes = count()

    def failing(sound):
        def write(*arguments, **options):
            if next(writes) >= number:
                raise Killed
            return sound(*arguments, **options)

        return write

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, failing(getattr(os, name)))
        try:
            action()
        except Killed:
            return True
    return False


@pytest.mark.parametrize("origin", ["finished", "first_format"])
def test_a_kill_at_any_write_leaves_the_former_run_or_the_extended_one(origin, request, tmp_path, monkeypatch):
    folder = request.getfixturevalue(origin)
    untouched = shutil.copytree(folder, tmp_path / "untouched")
    former_steps = read_json(folder / "run.json")["recipe"]["steps"]
    config = parse(["train", f"--config={folder}/config.toml", "--steps=9", "--extend"]).config
    source = Source.open(config)
    monkeypatch.setattr(Source, "open", lambda options: source)

    def extend():
        return Job.from_json(resolve_job(config, source, Layout(0, 1), on_gpu=False).to_json())

    wanted = extend().recipe
    lengths_by_config = set()
    for number in count():
        shutil.rmtree(folder)
        shutil.copytree(untouched, folder)
        if not killed_at_write(number, monkeypatch, extend):
            break
        is_extended = read_json(folder / "run.json")["recipe"]["steps"] == 9
        assert not (is_extended and (folder / "result.json").exists())
        lengths_by_config.add(resolve(f"--config={folder}/config.toml").recipe.steps)
        assert extend().recipe == wanted
        assert weights(folder) == weights(untouched) and read_metrics(folder) == read_metrics(untouched)
        assert not (folder / "kept/1/config.toml").exists()
    assert lengths_by_config == {former_steps, 9}


@pytest.mark.parametrize(
    ("flags", "removed", "words"),
    [
        (["--steps=9"], None, "--steps was 6 and is 9. Add --extend"),
        (["--epochs=9"], None, "Add --extend"),
        (["--steps=5"], None, "--extend can only lengthen"),
        (["--steps=5", "--extend"], None, "give more than 6 steps"),
        (["--epochs=0.01", "--extend"], None, "give more than 6 steps"),
        (["--steps=9", "--extend", "--seed=1"], None, "--seed was 0 and is 1"),
        (["--steps=9", "--extend"], "checkpoints", "no checkpoint left"),
        (["--steps=9", "--extend"], "drafter", "is a link"),
        (["--steps=9", "--extend", "--out=mistyped"], None, "leave --extend out"),
        (["--extend"], None, "Give --steps or --epochs"),
    ],
)
def test_refusals_name_the_remedy_and_change_nothing(command, finished, monkeypatch, capsys, flags, removed, words):
    monkeypatch.chdir(finished.parent)
    if removed:
        moved = (finished / removed).rename("moved").absolute()
    if removed == "drafter":
        (finished / removed).symlink_to(moved)
    before = contents(Path())
    assert launch(*[flag for flag in command.flags(finished) if not flag.startswith("--steps")], *flags) == 2
    assert words in capsys.readouterr().err
    assert contents(Path()) == before
