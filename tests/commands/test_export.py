"""`draftline export` from a run folder to the disk and to a stand-in Hub, and what reads such folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from draftline.api import evaluate
from draftline.cli import main
from draftline.config import EvalConfig, TrainConfig
from draftline.errors import InputError
from draftline.formats import zlab
from draftline.formats.reader import name_for_vllm
from draftline.formats.warm_start import read_initial_weights
from draftline.formats.writers import FORMATS
from draftline.run.recipe import choose_recipe
from draftline.target.source import Source
from tests import tiny
from tests.formats.stand_in_hub import Hub, Repository, use_hub
from tests.helpers import CPU, make_drafter, make_spec
from tests.run.runs import Command, contents, plant
from tests.target.checkpoints import adapter_and_merged_copy

NAME = "someone/drafter"


@pytest.fixture(scope="module")
def run(target, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    assert Command(target, data)(folder, "--steps=2") == 0
    (folder / "drafter/notes.txt").write_text("private")
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        use_hub(monkeypatch, server, tmp_path / "cache")
        yield server
        server.shutdown()


def export(drafter, format, out, *more):
    return main(["export", *map(str, (drafter, "--format", format, "--out", out, *more))])


def assert_is_drafter_of(name, run):
    wanted = zlab.load(str(run / "drafter"), CPU, torch.float32)
    assert zlab.read_spec(str(name)) == wanted.spec
    torch.testing.assert_close(read_initial_weights(str(name)), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "source", "command"),
    [
        ("z-lab", ".", '"model": "{out}", "num_speculative_tokens": 3'),
        ("speculators", "drafter", "vllm serve {target}"),
        ("gguf", ".", "llama-server -m target.gguf -md {out} --spec-type draft-dflash --spec-draft-n-max 3\n"),
    ],
)
def test_a_run_names_its_target_and_the_output_says_how_to_serve(
    run, target, tmp_path, capsys, format, source, command
):
    out = tmp_path / "new/export"
    before = contents(run)
    assert export(run / source, format, out) == 0
    assert command.format(out=out, target=target) in capsys.readouterr().out
    assert_is_drafter_of(out, run)
    assert contents(run) == before
    assert not list(tmp_path.rglob("*partial*"))


def test_eval_and_init_from_take_a_run_and_every_format(run, target, tmp_path):
    names = [run / "drafter", run]
    for format in ("speculators", "gguf"):
        assert export(run, format, tmp_path / format) == 0
        names.append(tmp_path / format)
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "red cat"}])
    scores = evaluate(EvalConfig(target=target, drafter=names, prompts=prompts, max_new_tokens=8)).drafters
    assert [score.by_slot for score in scores] == [scores[0].by_slot] * 4
    for name in names:
        config = TrainConfig(target=target, data="unread", out="unwritten", init_from=name)
        _, spec = choose_recipe(config, Source.open(config), on_gpu=False)
        assert spec == zlab.read_spec(str(run / "drafter"))
        assert_is_drafter_of(name, run)
    assert name_for_vllm(str(run)) == str(run / "drafter")
    with pytest.raises(InputError, match="--format z-lab"):
        name_for_vllm(str(tmp_path / "gguf"))


@pytest.mark.parametrize(
    ("format", "files", "out"),
    [
        ("gguf", {"mine.gguf": "mine"}, "mine.gguf"),
        ("gguf", {"mine/notes": "mine"}, "mine"),
        ("z-lab", {"mine": "mine"}, "mine"),
        ("z-lab", {"mine/notes": "mine"}, "mine"),
        ("speculators", {"mine/config.json": "{}"}, "mine"),
        ("z-lab", {"mine": "mine"}, "mine/below"),
    ],
)
def test_nothing_is_overwritten(run, tmp_path, capsys, format, files, out):
    plant(tmp_path, files)
    before = contents(tmp_path)
    assert export(run, format, tmp_path / out) == 2
    assert str(tmp_path / out) in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_same_export_may_be_repeated_and_another_may_not(run, tmp_path):
    assert export(run, "z-lab", tmp_path) == 0  # an empty folder
    (tmp_path / "README.md").write_text("edited")
    before = contents(tmp_path)
    assert export(run, "z-lab", tmp_path) == 0
    assert export(run, "speculators", tmp_path) == 2
    assert contents(tmp_path) == before


def test_bad_input_names_the_remedy(run, tmp_path, capsys):
    bare = shutil.copytree(run / "drafter", tmp_path / "bare")
    unfinished = shutil.copytree(run, tmp_path / "unfinished", ignore=shutil.ignore_patterns("drafter"))
    wide = tiny.save_target(tmp_path / "wide", hidden_size=128)
    for drafter, format, more, message in [
        (bare, "gguf", [], "Add --target"),
        (bare, "speculators", [], "Add --target"),
        (run, "gguf", ["--target", wide], "hidden_size 64"),
        (run, "gguf", ["--target", tmp_path / "missing.gguf"], "No such file"),
        (run, "speculators", ["--target", tmp_path / "target.gguf"], "only --format gguf"),
        (unfinished, "z-lab", [], "Resume the run"),
        (run, "z-lab", ["--public"], "Give --push"),
        (run, "z-lab", ["--push", "a/b/c"], "OWNER/NAME"),
    ]:
        assert export(drafter, format, tmp_path / "out", *more) == 2
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
    assert export(bare, "z-lab", tmp_path / "out") == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_push_is_private_and_holds_only_the_export_and_its_card(run, target, data, hub, tmp_path, capsys, format):
    out = tmp_path / "export"
    assert export(run, format, out) == 0
    if out.is_dir():
        (out / "notes.txt").write_text("private")
    assert export(run, format, out, "--push", "drafter") == 0
    assert f"{hub.url}/{NAME}" in capsys.readouterr().out

    repository = hub.repositories[NAME]
    assert repository.private
    for content in repository.files.values():
        for private in (run.parent.name, tmp_path.name, target, Path(data).name, "green"):
            assert private.encode() not in content
    card = repository.files["README.md"].decode()
    assert "Acceptance length on held-out answers" in card
    engines = [line.removeprefix("## ") for line in card.splitlines() if line.startswith("## ")]
    assert engines == list(FORMATS[format].engines)
    if format == "gguf":
        assert repository.files == {"export": out.read_bytes(), "README.md": card.encode()}
    else:
        assert set(repository.files) == {"config.json", "model.safetensors", "README.md"}
        assert f'"model": "{NAME}"' in card
        assert_is_drafter_of(NAME, run)


@pytest.mark.parametrize("format", ["speculators", "gguf"])
def test_the_commands_name_a_runs_adapter_and_the_card_hides_its_path(run, target, hub, tmp_path, capsys, format):
    adapter, _ = adapter_and_merged_copy(target, tmp_path)
    tuned = shutil.copytree(run, tmp_path / "run")
    with (tuned / "config.toml").open("a") as config:
        config.write(f'adapter = "{adapter}"\n')
    assert export(tuned, format, tmp_path / "out", "--push", NAME) == 0
    assert str(adapter) in capsys.readouterr().out
    card = hub.repositories[NAME].files["README.md"].decode()
    assert "adapter ADAPTER" in card
    assert tmp_path.name not in card


def test_a_public_target_is_named_in_a_public_push(target, hub, tmp_path):
    target_files = {path.name: path.read_bytes() for path in Path(target).iterdir()}
    hub.repositories["maker/target"] = Repository(False, target_files)
    zlab.export(make_drafter(make_spec()), tmp_path / "bare")
    flags = ["--target", "maker/target", "--push", NAME, "--public"]
    assert export(tmp_path / "bare", "speculators", tmp_path / "out", *flags) == 0
    repository = hub.repositories[NAME]
    assert not repository.private
    assert b'base_model: "maker/target"' in repository.files["README.md"]
    verifier = json.loads(repository.files["config.json"])["speculators_config"]["verifier"]
    assert verifier["name_or_path"] == "maker/target"


@pytest.mark.parametrize(
    ("private", "files", "message"),
    [(False, {}, "is public"), (True, {"config.json": b"{}"}, "draftline did not upload")],
)
def test_a_push_leaves_a_public_or_foreign_repository_alone(run, hub, tmp_path, capsys, private, files, message):
    hub.repositories[NAME] = Repository(private, dict(files))
    assert export(run, "z-lab", tmp_path / "out", "--push", "drafter") == 2
    assert message in capsys.readouterr().err
    assert hub.repositories[NAME] == Repository(private, files)
    assert not hub.large_files


def test_a_failed_push_is_repeated_by_the_same_command(run, hub, tmp_path, capsys, monkeypatch):
    arguments = (run, "gguf", tmp_path / "drafter.gguf", "--push", NAME)
    with monkeypatch.context() as logged_out:
        logged_out.setenv("HF_TOKEN", "hf_wrong")
        assert export(*arguments) == 2
        assert "hf auth login" in capsys.readouterr().err
    hub.refuses_commits = True
    assert export(*arguments) == 1
    assert "Storage is full" in capsys.readouterr().err
    hub.refuses_commits = False
    assert export(*arguments) == 0
    assert export(*arguments) == 0  # the repository is now one of ours
    assert set(hub.repositories[NAME].files) == {"drafter.gguf", "README.md"}


def test_a_mask_embedding_on_the_hub_is_refused(run, hub):
    files = {"config.json": (run / "drafter/config.json").read_bytes(), "mask_embedding.pt": b"unopened"}
    hub.repositories[NAME] = Repository(True, files)
    with pytest.raises(InputError, match=r"uses mask_embedding\.pt"):
        zlab.read_spec(NAME)
