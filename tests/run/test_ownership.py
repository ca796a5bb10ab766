"""A run deletes and overwrites only what it can show that it wrote."""

import fcntl
import json
import shutil

import pytest

from draftline.cli import main
from draftline.errors import InputError
from draftline.run.folder import RunFolder
from tests import tiny
from tests.helpers import read_losses
from tests.run.runs import PEAK_AT_5, STEPS, contents, launch, plant, weights

THESIS = {"documents/thesis/chapter.txt": "Chapter 1"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (THESIS | {"run.json": '{"name": "mine"}'}, "run.json"),
        ({"run.json": '{"format_version": 1}'}, "run.json"),
        ({"run.json": '{"format_version": 7}'}, "run.json"),
        (THESIS | {".draftline-lock": ""}, "documents/thesis"),
        ({".draftline-lock": "", "config.toml": "steps = 6"}, "config.toml"),
        ({".draftline-lock": "", "checkpoints/mine.partial/notes.txt": "notes"}, "checkpoints/mine.partial"),
        ({f"documents/{'a' * 24}/notes.txt": "notes"}, "documents/aaaa"),
        ({"logs/rank-0.log": "another trainer's log"}, "logs/rank-0.log"),
    ],
)
def test_a_folder_with_something_in_the_way_is_refused(command, tmp_path, capsys, files, cause):
    plant(tmp_path, files)
    before = contents(tmp_path)
    assert command(tmp_path) == 2
    assert f"would overwrite its {cause}" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["drafter", "logs/rank-0.log", ".draftline-lock"])
def test_a_run_does_not_write_through_a_link(command, stopped, tmp_path, capsys, name):
    (stopped / name).rename(tmp_path / "mine")
    (stopped / name).symlink_to(tmp_path / "mine")
    before = contents(tmp_path)
    assert command(stopped, lengths=PEAK_AT_5) == 2
    assert f"{name} is a link" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_refused_launch_leaves_nothing_behind(command, tmp_path, monkeypatch):
    assert command(tmp_path / "new/run", "--token-budget=8", "--max-length=64") == 2
    assert contents(tmp_path) == {}

    def refuse(*arguments, **options):
        raise InputError("The target cannot be used.")

    monkeypatch.setattr("draftline.train.roles.load_target", refuse)
    plant(tmp_path, {"logs/notes.txt": "notes"})
    before = contents(tmp_path)
    assert command(tmp_path) == 2
    assert contents(tmp_path) == before


def test_a_lock_that_a_refused_launch_removed_is_taken_anew(tmp_path, monkeypatch):
    """The second launch has opened the lock file just before the first removes it."""
    flock = fcntl.flock
    calls = []

    def after_removal(file, flags):
        if not calls:
            (tmp_path / ".draftline-lock").unlink()
        calls.append(file)
        flock(file, flags)

    monkeypatch.setattr(fcntl, "flock", after_removal)
    with RunFolder(tmp_path).locked(), (tmp_path / ".draftline-lock").open("a") as third, pytest.raises(OSError):
        flock(third, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_unrelated_files_and_an_interrupted_start_are_not_in_the_way(command, tmp_path):
    names = ["notes.txt", "logs/mine.log", "tensorboard/old/events", "answers/mine.jsonl", "run.json.partial"]
    names += ["config.toml.partial", "drafter.partial/model.safetensors", "drafter.old.partial/model.safetensors"]
    mine = dict.fromkeys(names, "mine")
    leftovers = {".draftline-lock": "", f"documents/{'a' * 24}.partial/tokens.bin": "half"}
    leftovers["logs/rank-0.log"] = "2026-01-01 drafter rank 0, process 7, torch 2\n"
    plant(tmp_path, mine | leftovers)
    assert command(tmp_path) == 0
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert len(list((tmp_path / "documents").iterdir())) == 1


def test_logs_of_a_launch_that_died_before_it_wrote_run_json_are_recognised(stopped, tmp_path):
    shutil.copytree(stopped / "logs", tmp_path / "run/logs")
    with RunFolder(tmp_path / "run").locked():
        assert (tmp_path / "run/logs/rank-0.log").read_text()


def test_files_added_to_a_run_folder_stay_where_they_are(command, stopped, caplog):
    names = ["drafter/extra.gguf", "drafter/quantised/model.bin", "checkpoints/mine.partial/notes.txt"]
    names += ["checkpoints/step-00000002/notes.txt", "checkpoints/step-00000004.damaged/notes.txt"]
    names += ["checkpoints/step-00000005.partial/notes.txt", "drafter.old.partial/notes.txt", "drafter/README.md"]
    mine = THESIS | dict.fromkeys(names, "mine")
    mine["drafter/config.json"] = (stopped / "drafter/config.json").read_text().replace("{", '{"for_engine": 1,', 1)
    plant(stopped, mine)
    (stopped / "checkpoints/step-00000004/manifest.json").write_text("damaged")
    before = weights(stopped)
    assert command(stopped, lengths=PEAK_AT_5) == 0
    assert weights(stopped) != before
    assert {name: (stopped / name).read_text() for name in mine} == mine
    assert "extra.gguf" in caplog.text and "README.md has been edited" in caplog.text
    assert not (stopped / "checkpoints/step-00000003").exists() and not (stopped / "kept").exists()


def test_files_put_in_the_place_of_a_runs_own_are_kept(command, stopped, caplog):
    names = ["config.toml", "report.html", "result.json", "validation.json"]
    mine = dict.fromkeys([*names, "drafter/model.safetensors", "drafter/config.json"], "mine")
    mine["metrics.jsonl"] = '{"step": 1, "loss": 0.5}\n'
    plant(stopped, mine)
    assert command(stopped, lengths=PEAK_AT_5) == 0
    assert {name: (stopped / "kept/1" / name).read_text() for name in mine} == mine
    assert caplog.text.count("not overwritten") == len(mine)
    assert json.loads((stopped / "drafter/config.json").read_text())["block_size"] == 4


def test_other_stores_behind_a_linked_documents_folder_stay(command, stopped, tmp_path):
    shared = (stopped / "documents").rename(tmp_path / "shared")
    (stopped / "documents").symlink_to(shared)
    shutil.copytree(next(shared.iterdir()), shared / ("b" * 24))
    before = contents(shared)
    assert command(stopped) == 0
    assert contents(shared) == before and len(read_losses(stopped)) == STEPS


def test_a_folder_of_the_first_format_gives_up_only_what_is_recognised(first_format):
    plant(first_format, {"drafter/README.md": "my card", "report.html": "my report"} | THESIS)
    assert launch("--config=run/config.toml", lengths=(2, 2, 3, 3, 3)) == 0
    kept = {name: text for name, text in contents(first_format / "kept/1").items() if text}
    assert kept == {"drafter/README.md": b"my card", "report.html": b"my report"}
    assert (first_format / "documents/thesis/chapter.txt").exists()


def test_the_demo_leaves_other_prompts_and_other_runs_alone(stopped, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("draftline.commands.demo.TARGET", str(tmp_path / "nowhere"))
    (tmp_path / "mine").mkdir()
    tiny.write_jsonl(tmp_path / "mine/prompts.jsonl", [{"prompt": "mine"}])
    before = contents(tmp_path)
    for name, cause in (("mine", "prompts.jsonl is not the demo's"), ("stopped", "not the demo's"), ("new", "nowhere")):
        assert main(["demo", f"--out={tmp_path / name}"]) == 2
        assert cause in capsys.readouterr().err
        assert contents(tmp_path) == before
