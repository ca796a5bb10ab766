"""Whole runs on the families that people serve, with an adapter, and with parts that fail."""

import json
import os
import shutil
import signal
import tomllib
from pathlib import Path

import pytest
import torch
import transformers

from draftline.api import evaluate, train
from draftline.config import EvalConfig, TrainConfig
from draftline.errors import InputError, Stopped
from draftline.target.features import load_target
from draftline.target.hf.model import load_model
from draftline.target.hf.reader import Reader
from draftline.train.step import Step
from tests import tiny
from tests.helpers import CPU, SMALL_RUN, error, make_batch, read_losses
from tests.target.checkpoints import adapter_and_merged_copy, edited_copy, open_source

FAMILIES = [*tiny.MORE_FAMILIES, "gemma3", "qwen3_moe", "qwen3_5_moe"]


@pytest.fixture
def run(target, data, tmp_path, monkeypatch):
    monkeypatch.setattr("draftline.train.score._MAX_NEW_TOKENS", 3)
    usual = SMALL_RUN | {"target": target, "data": data, "steps": 4}
    return lambda name="run", **changes: train(TrainConfig(**usual | {"out": tmp_path / name} | changes))


def stop_in_second_step(monkeypatch):
    sound = Step.run
    batches = []

    def planted(self, batch):
        batches.append(batch)
        if len(batches) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        sound(self, batch)

    monkeypatch.setattr(Step, "run", planted)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_resumes_and_evaluates(run, targets, tmp_path, monkeypatch, caplog, family):
    stop_in_second_step(monkeypatch)
    with pytest.raises(Stopped):
        run(target=targets(family))
    assert len(read_losses(tmp_path / "run")) == 2
    result = run(target=targets(family))
    assert len(read_losses(tmp_path / "run")) == 4
    assert result.acceptance_length >= 1
    assert "failed" not in caplog.text
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "red cat"}])
    config = EvalConfig(target=targets(family), drafter=result.drafter, prompts=prompts, max_new_tokens=5)
    assert evaluate(config).lossless


@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
@torch.no_grad()
def test_features_are_those_of_the_class_that_saved_it(targets, family):
    batch = make_batch((40, 3, 21), 64, 0)
    source = open_source(targets(family))
    features = torch.empty(64, 128)
    load_target(source, (0, 2), CPU, "fp32", batch).write_features(batch, features)
    model = getattr(transformers, tiny.MORE_FAMILIES[family][0]).from_pretrained(targets(family))
    for start, end in batch.extents():
        tokens = batch.tokens[start:end].tolist()
        wanted = model(torch.tensor([tokens]), output_hidden_states=True)
        assert error(features[start:end], torch.cat([wanted.hidden_states[1][0], wanted.hidden_states[3][0]], 1)) < 1e-5

    reader = Reader(load_model(source, CPU, torch.float32))
    reader.read(tokens[:14], 1)
    reader.read([*tokens[14:17], 1, 2], 5)
    reader.forget(2)
    assert error(reader.read(tokens[17:], 4)[0], wanted.logits[0, 17:]) < 1e-4


def test_a_processors_chat_template_is_found(targets, tmp_path):
    folder = shutil.copytree(targets("mistral3"), tmp_path / "copy")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert open_source(folder).chat.digest() == open_source(targets("mistral3")).chat.digest()


def test_an_adapter_trains_as_its_merged_copy_and_stays_with_the_run(run, target, tmp_path, monkeypatch):
    adapter, merged = adapter_and_merged_copy(target, tmp_path)
    monkeypatch.chdir(tmp_path)
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"dog {number}"} for number in range(6)])
    options = {"data": prompts, "max_new_tokens": 8}  # so that the answers too must be the adapter's
    run("with merged", target=merged, **options)
    run("with adapter", target="adapter", **options)
    assert read_losses("with adapter") == pytest.approx(read_losses("with merged"), rel=1e-4)
    config = tomllib.loads(Path("with adapter/config.toml").read_text())
    assert (config["target"], config["adapter"]) == (target, str(adapter))
    run("with adapter", adapter=adapter, **options)
    with pytest.raises(InputError, match="another --adapter"):
        run("with adapter", **options)


@pytest.mark.parametrize(("part", "message"), [("make_estimator", "forecast failed"), ("score", "evaluation failed")])
def test_a_failing_forecast_or_evaluation_leaves_the_drafter(run, monkeypatch, caplog, part, message):
    def fail(*arguments):
        raise KeyError("head_dim")

    monkeypatch.setattr(f"draftline.commands.train.{part}", fail)
    result = run()
    assert (result.drafter / "model.safetensors").is_file()
    assert result.report.is_file()
    assert (result.acceptance_length is None) == (part == "score")
    assert f"{message} (KeyError('head_dim'))" in caplog.text


def test_a_checkpoint_is_refused_before_the_data_is_read(run, target, tmp_path, monkeypatch):
    monkeypatch.setattr("draftline.run.job.gather_documents", lambda *arguments: pytest.fail("read the data"))
    folder = edited_copy(target, tmp_path / "copy", {"model.layers.0.mlp.up_proj.bias": torch.ones(128)})
    with pytest.raises(InputError, match=r"up_proj\.bias"):
        run(target=folder)
    assert not (tmp_path / "run").exists()


def test_a_token_beyond_the_embedding_is_refused_only_where_it_is_used(run, target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "copy")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<extra{number}>" for number in range(260, 273)])
    tokenizer.save_pretrained(folder)
    drafter = run("sound", target=folder).drafter

    refusal = r"token 272 \('<extra272>'\).* 272 rows"
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": "<extra272>", "response": "red cat"}])
    with pytest.raises(InputError, match=refusal):
        run(target=folder, data=data)
    with pytest.raises(InputError, match=refusal):
        evaluate(EvalConfig(target=folder, drafter=drafter, prompts=data))
