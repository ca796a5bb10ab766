"""Whole runs in one process."""

import errno
import json
import logging
import os
import shutil
import signal
import threading
import tomllib
from pathlib import Path

import pytest
import torch

from draftline.api import evaluate, train
from draftline.cli import main
from draftline.config import EvalConfig, TargetOptions, TrainConfig
from draftline.data.read.conversations import Conversation
from draftline.errors import InputError, RunError, Stopped
from draftline.evaluate.decode import Sampler, decode
from draftline.formats import zlab
from draftline.run import checkpoints
from draftline.run.folder import RunFolder
from draftline.target.hf.model import load_model
from draftline.target.source import Source
from draftline.train.step import Step
from tests import tiny
from tests.helpers import CPU, SMALL_RUN, read_losses, read_metrics


@pytest.fixture
def run(target, data, tmp_path):
    usual = SMALL_RUN | {"target": target, "data": data, "steps": 8, "checkpoint_every": 2, "validate_every": 3}
    return lambda name="run", **changes: train(TrainConfig(**usual | {"out": tmp_path / name} | changes))


def at_steps(monkeypatch, steps, action):
    """Call `action` with the step object before the batches of those steps. Needs a run without early validation."""
    sound, calls = Step.run, []

    def planted(self, batch):
        calls.append(batch)
        if len(calls) in steps:
            action(self)
        sound(self, batch)

    monkeypatch.setattr(Step, "run", planted)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_trains_exports_and_decodes_losslessly(run, targets, family, tmp_path):
    result = run(target=targets(family), steps=20, checkpoint_every=None)
    losses = read_losses(tmp_path / "run")
    assert sum(losses[-3:]) < 0.95 * sum(losses[:3]) and result.acceptance_length >= 1
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "red cat"}, {"prompt": "dog"}])
    assert evaluate(
        EvalConfig(target=targets(family), drafter=result.drafter, prompts=prompts, max_new_tokens=20)
    ).lossless


def test_a_drafter_overfitted_on_one_document_has_whole_blocks_accepted(run, tmp_path):
    source, question = Source.open(TargetOptions(target=tiny.SMOLLM2)), {"role": "user", "content": "Describe a fox."}
    model, prompt = load_model(source, CPU, torch.float32), source.chat.prompt_tokens(Conversation([question]))
    answer = decode(model, None, prompt, 17, source.stop_tokens, Sampler()).tokens
    messages = [question, {"role": "assistant", "content": source.tokenizer.decode(answer)}]
    data = tiny.write_jsonl(tmp_path / "one.jsonl", [{"messages": messages, "finish_reason": "length"}])
    options = {"token_budget": 64, "anchors": 16, "layers": 1, "steps": 50, "checkpoint_every": None}
    result = run(target=tiny.SMOLLM2, data=data, **options)
    drafted = decode(model, zlab.load(str(result.drafter), CPU, torch.float32), prompt, 17, (), Sampler())
    assert (drafted.tokens, drafted.rounds, result.acceptance_length) == (answer, [4, 4, 4, 4], 4)


def test_the_folder_repeats_its_run(run, tmp_path, capsys):
    run(steps=None, epochs=0.5)
    folder, rows = tmp_path / "run", read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows] == list(
        range(1, tomllib.loads((folder / "config.toml").read_text())["steps"] + 1)
    )
    assert all(("validation_loss" in row) == (row["step"] % 3 == 0 or row is rows[-1]) for row in rows)
    assert len(list((folder / "checkpoints").iterdir())) == 3
    assert main(["train", "--config", str(folder / "config.toml"), "--out", str(tmp_path / "again")]) == 0
    assert read_losses(tmp_path / "again") == read_losses(folder)
    printed = capsys.readouterr().out
    assert '"num_speculative_tokens": 3' in printed and "--speculative-num-draft-tokens 4" in printed
    assert "--spec-draft-n-max 3" in printed and "Acceptance length" in printed


def test_eager_mode_and_validation_leave_the_losses_alone(run, tmp_path):
    run()
    run("eager", eager=True, validate_every=100)
    assert read_losses(tmp_path / "eager") == pytest.approx(read_losses(tmp_path / "run"), abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_signal_saves_and_the_same_command_resumes_exactly(run, tmp_path, monkeypatch, precision):
    options = {"precision": precision, "checkpoint_every": None, "validate_every": 100}
    whole = run("whole", **options)
    at_steps(monkeypatch, {3}, lambda step: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped):
        run(**options)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000003"]
    resumed = run(**options)
    assert read_losses(tmp_path / "run") == read_losses(tmp_path / "whole")
    assert (resumed.drafter / "model.safetensors").read_bytes() == (whole.drafter / "model.safetensors").read_bytes()


def test_changes_are_refused_by_name_and_lose_nothing(run, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    run()
    before = contents()
    for changes, words in [
        ({"steps": 9}, "--steps was 8 and is 9"),
        ({"steps": None, "epochs": 7}, "--epochs 7"),
        ({"learning_rate": 0.5, "seed": 3}, "--seed was 0 and is 3, --learning-rate"),
        ({"data": tiny.write_jsonl(tmp_path / "other.jsonl", tiny.conversations(60, seed=1))}, "--data"),
        ({"target": tiny.save_target(tmp_path / "tuned", seed=1)}, "--target"),
    ]:
        with pytest.raises(InputError, match=words):
            run(**changes)
    assert contents() == before


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "no manifest"])
def test_a_damaged_checkpoint_falls_back_and_says_so(run, tmp_path, caplog, damage):
    run()
    losses, newest = read_losses(tmp_path / "run"), tmp_path / "run/checkpoints/step-00000008"
    content = (newest / "shard-0.safetensors").read_bytes()
    if damage == "no manifest":
        (newest / "manifest.json").unlink()
    else:
        (newest / "shard-0.safetensors").write_bytes(
            content[:-1] + bytes([content[-1] ^ 1] * (damage == "flipped bit"))
        )
    with caplog.at_level(logging.INFO, "draftline"):
        run()
    assert "step-00000008 is damaged" in caplog.text and "Resuming after step 6" in caplog.text
    assert read_losses(tmp_path / "run") == losses


def test_a_checkpoint_from_a_later_release_is_not_taken_for_damage(run, tmp_path):
    run()
    (tmp_path / "run/checkpoints/step-00000008/manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade draftline"):
        run()


def test_a_run_of_the_first_format_resumes(tmp_path):
    """The folder was written by the first release, and stopped after step 2."""
    shutil.unpack_archive(Path(__file__).parents[1] / "run/format_1.tar.xz", tmp_path)
    given = {"target": tmp_path / "target", "data": tmp_path / "chat.jsonl", "out": tmp_path / "run"}
    assert zlab.load(str(tmp_path / "run/drafter"), CPU, torch.float32).spec.block_size == 4
    assert main(["train", f"--config={tmp_path}/run/config.toml", *(f"--{k}={v}" for k, v in given.items())]) == 0
    assert read_losses(tmp_path / "run") == pytest.approx(json.loads((tmp_path / "losses.json").read_text()), abs=1e-4)


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match="Another run"):
        run()


def test_a_folder_of_other_things_is_left_alone(run, tmp_path):
    (tmp_path / "run/documents/mine").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run folder"):
        run()
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["documents", "mine"]


def test_steps_that_are_not_finite_are_skipped_until_they_come_in_a_row(run, tmp_path, monkeypatch):
    at_steps(monkeypatch, {2, 4, 5, 6, 7, 8}, lambda step: step.features.fill_(torch.nan))
    with pytest.raises(RunError, match="not finite in 5 steps in a row"):
        run(steps=12, validate_every=100)
    rows = read_metrics(tmp_path / "run")
    assert [row["skipped_steps"] for row in rows] == [0, 1, 1, 2, 3, 4, 5, 6]
    assert rows[1]["loss"] is None and rows[2]["loss"] < 2 * rows[0]["loss"]


def test_out_of_memory_names_the_option(run, monkeypatch):
    at_steps(monkeypatch, {2}, lambda step: torch.empty(1 << 50))
    with pytest.raises(InputError, match=r"Out of memory.*--token-budget"):
        run()


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, tmp_path, monkeypatch):
    def filling(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_steps(patch, {3}, lambda step: patch.setattr(checkpoints, "save_file", filling))
        with pytest.raises(RunError, match="disk is full"):
            run(validate_every=100)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]
    run(), run("whole")
    assert read_losses(tmp_path / "run") == read_losses(tmp_path / "whole")


def test_pickled_weights_and_remote_code_are_not_run(run, tmp_path):
    folder = Path(tiny.save_target(tmp_path / "target"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="convert them to safetensors"):
        run(target=folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        run(target=folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"precision": "fp8"}, "needs a GPU with FP8"),
        ({"target_precision": "fp8"}, "needs a GPU with FP8"),
        ({"attention": "flex"}, "Use sdpa"),
        ({"full_layers": 3}, "Give at most 2"),
        ({"target": "./nowhere"}, "does not exist"),
    ],
)
def test_impossible_options_are_refused(run, changes, words):
    with pytest.raises(InputError, match=words):
        run(**changes)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_three_threads_each_train(run, tmp_path, kind):
    options = {"steps": 50, "checkpoint_every": None, "device": kind}
    if kind == "cuda":
        options |= {"precision": "bf16", "attention": "flex", "gradient_checkpointing": True}
    threads = [
        threading.Thread(target=run, args=(f"thread{n}",), kwargs=options | {"token_budget": 128 * n}, daemon=True)
        for n in (1, 2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(400)
    run(**options)
    assert all((tmp_path / f"thread{n}/result.json").exists() for n in (1, 2, 3))
    assert read_losses(tmp_path / "thread1") == pytest.approx(read_losses(tmp_path / "run"), abs=1e-3)
