"""`eval --engine vllm`, against a stand-in executable and a scripted server."""

import json
import shlex
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from draftline.api import evaluate, train
from draftline.config import EvalConfig, TargetOptions, TrainConfig
from draftline.data.read.prompts import read_prompts
from draftline.errors import InputError, RunError
from draftline.evaluate import replay as replaying
from draftline.evaluate.decode import Proposer, Sampler
from draftline.formats.reader import load
from draftline.report.publish import publish, publish_served
from draftline.report.served import find_run_drafters
from draftline.report.summary import describe_evaluation, describe_training
from draftline.run.folder import RunFolder
from draftline.target.hf.model import load_model
from draftline.target.hf.reader import Reader
from draftline.target.source import Source
from tests import tiny
from tests.evaluate.simulated_vllm import SimulatedVllm, speculative_config
from tests.helpers import CPU, SMALL_RUN

PROMPT = "Count."
ANSWER = "one two three four five."  # with its stop token, 24 tokens after the first


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    """A run whose drafter has learnt some of ANSWER."""
    root = tmp_path_factory.mktemp("secret")
    rows = [{"prompt": f"{number}", "response": ANSWER} for number in range(40)]
    options = {"target": target, "data": tiny.write_jsonl(root / "data.jsonl", rows), "out": root / "run"}
    return train(
        TrainConfig(**SMALL_RUN | options | {"steps": 40, "anchors": 32, "block_size": 8, "learning_rate": 0.02})
    )


@pytest.fixture(scope="module")
def source(target):
    return Source.open(TargetOptions(target=target))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"prompt": PROMPT, "source": "private"}] * 3
    return tiny.write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture(scope="module")
def answer(source):
    return source.tokenizer.encode(ANSWER + "<|im_end|>")


@pytest.fixture(scope="module")
def true_rounds(source, trained, prompts, answer):
    """The rounds over the answer, one block at a time, as decoding makes them."""
    model = load_model(source, CPU, torch.float32)
    drafter = load(str(trained.drafter), CPU, torch.float32)
    prompt = source.chat.prompt_tokens(read_prompts(str(prompts))[0])
    tokens = prompt + answer
    _, features = Reader(model, drafter.spec.taps).read(tokens, 1)

    proposer = Proposer(drafter, model.get_input_embeddings().weight)
    anchor = len(prompt)
    rounds = []
    while anchor < len(tokens) - 1:
        proposer.extend(features[proposer.length : anchor])
        drafts = proposer.propose(tokens[anchor], 8, model.lm_head.weight, Sampler()).tokens
        length = 1
        while anchor + length < len(tokens) - 1 and drafts[length - 1 : length] == [tokens[anchor + length]]:
            length += 1
        rounds.append(length)
        anchor += length
    return rounds


@pytest.fixture
def vllm(tmp_path, answer, monkeypatch):
    with SimulatedVllm(tmp_path / "vllm", answer, [1, 4]) as server:
        monkeypatch.setattr("draftline.evaluate.load.time", server)
        monkeypatch.setattr(replaying, "_ANCHORS_PER_PASS", 10)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        yield server
        server.shutdown()
    assert not server.stand_in.survivors()


@pytest.fixture
def run(trained, tmp_path):
    return RunFolder(shutil.copytree(trained.drafter.parent, tmp_path / "secret-run"))


@pytest.fixture
def given(target, prompts, run, vllm):
    return {
        "target": target,
        "prompts": prompts,
        "drafter": run.drafter,
        "engine": "vllm",
        "vllm": vllm.stand_in.executable,
        "concurrency": vllm.concurrencies,
        "precision": "fp32",
        "device": "cpu",
    }


def scripted_rounds(by_num_drafts):
    """Rounds by the number of drafts. n-gram has 4."""
    return lambda config: by_num_drafts[config["num_speculative_tokens"]] if config else [1] * 24


def test_figures_by_context_are_ours_and_count_each_prompt_once(given, vllm, true_rounds, tmp_path):
    vllm.rounds = lambda config: [1] * 24
    prompts = tiny.write_jsonl(tmp_path / "two.jsonl", [{"prompt": PROMPT}, {"prompt": "a" * 300}])
    result = evaluate(EvalConfig(**given | {"prompts": prompts, "block_size": 8}))
    assert {bound: group.prompts for bound, group in result.by_context.items()} == {"256": 1, "512": 1}
    assert result.by_context["256"].rounds == len(true_rounds)
    assert "up to 512" in describe_evaluation(result)


def test_servers_are_compared_and_the_run_is_told(given, vllm, run, source, true_rounds, monkeypatch):
    monkeypatch.chdir(run.path)
    rounds = true_rounds
    assert max(rounds) > 1 and len(set(rounds)) > 1
    vllm.rounds = scripted_rounds({7: rounds, 4: [1] * 12 + [3] * 4})
    vllm.step_seconds = lambda config, concurrency: 0.0011 if config else 0.001
    result = evaluate(EvalConfig(**given | {"drafter": "drafter"}, engine_args="--enable-prefix-caching"))

    assert vllm.configs() == [
        None,
        {"method": "dflash", "model": str(run.drafter), "num_speculative_tokens": 7},
        {"method": "ngram_gpu", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    ]
    for launch in vllm.stand_in.launches():
        assert [word for word in launch["arguments"] if "prefix" in word][-1] == "--no-enable-prefix-caching"
    body = vllm.bodies[0][0]
    assert source.tokenizer.decode(body["prompt"]).endswith(f"{PROMPT}<|im_end|>\n<|im_start|>assistant\n")
    assert (body["temperature"], body["repetition_penalty"], body["max_tokens"]) == (0, 1, 128)
    assert vllm.bodies[0] == vllm.bodies[1] == vllm.bodies[2]

    plain, drafter, ngram = result.engine.trials
    length = 24 / len(rounds)
    assert [speed.tokens_per_second for speed in plain.speeds] == pytest.approx([25 / 0.024, 4 * 25 / 0.024])
    assert [speed.speedup for speed in drafter.speeds] == pytest.approx([length / 1.1] * 2)
    assert (drafter.speeds[0].ms_per_step, drafter.speeds[0].ms_per_token) == pytest.approx((1.1, 1.1 / length))
    assert drafter.acceptance_length == pytest.approx(length) == drafter.teacher_forced_acceptance_length
    assert drafter.by_slot == [sum(count > slot for count in rounds) / len(rounds) for slot in range(1, 8)]
    assert (ngram.acceptance_length, ngram.engine_acceptance_length) == (1.5, 3)
    assert not result.engine.warnings

    keys = json.loads(json.dumps(asdict(result)))
    assert (keys["speedup"], keys["speedup_measured"]) == (pytest.approx(length / 1.1), "served")
    assert keys["lossless"] and keys["by_source"] == {"private": pytest.approx(length)}
    assert [one["requests"] for one in keys["served"]] == [4, 16] and keys["drafters"][0]["block_size"] == 8

    printed = shlex.split(describe_evaluation(result).splitlines()[-1])
    assert printed[:3] == [str(vllm.stand_in.executable), "serve", given["target"]]
    assert speculative_config(printed) == vllm.configs()[1] and "--no-enable-prefix-caching" not in printed
    assert (run.logs / "eval-dflash-1.log").is_file() and not run.kept.exists()

    figure = f"{length / 1.1:.2f}x"
    card = run.model_card.read_text()
    assert figure in card and figure in run.report.read_text() and "n-gram" in card
    for text in (card, (run.path / "served.json").read_text()):
        assert not [word for word in ("secret", "private", PROMPT, given["target"]) if word in text]

    weights = bytearray(run.drafter_weights.read_bytes())
    weights[-1] ^= 1
    run.drafter_weights.write_bytes(weights)
    publish(run)
    assert figure not in run.model_card.read_text() + run.report.read_text()


def test_a_shorter_draft_is_tried_where_it_promises_a_gain(given, vllm, run):
    """Under load each drafted token costs time, and the last four drafts are never accepted."""
    vllm.version = "0.35.1"
    vllm.rounds = scripted_rounds({7: [4] * 6, 3: [4] * 6, 4: [1] * 24})

    def step_seconds(config, concurrency):
        if not config:
            return 1.0
        if concurrency == 1:
            return 1.5 + 0.01 * (config["num_speculative_tokens"] == 3)
        return 1.5 + 0.3 * config["num_speculative_tokens"]

    vllm.step_seconds = step_seconds
    run.model_card.write_text("mine")
    (run.path / "served.json").write_text("mine too")
    result = evaluate(EvalConfig(**given))
    assert [(config["method"], config["num_speculative_tokens"]) for config in vllm.configs()[1:]] == [
        ("dflash", 7),
        ("dflash", 3),
        ("ngram", 4),
    ]
    assert [best.trial for best in result.engine.best] == [1, 2]
    assert "3 drafts is 4.000, and ours on the same answers is" in result.engine.warnings[-1]
    assert run.model_card.read_text() == "mine" and (run.kept / "1" / "served.json").read_text() == "mine too"


def test_a_free_baseline_may_win_or_fail(given, vllm, run, tmp_path, monkeypatch):
    target = shutil.copytree(given["target"], tmp_path / "target")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    monkeypatch.setattr(replaying, "_MAX_MEMORY_SHARE", 0)
    vllm.stand_in.configure(f"http://127.0.0.1:{vllm.server_port}", "crash", only_with="ngram")
    vllm.rounds = scripted_rounds({1: [2] * 12, 3: [3] * 8})
    vllm.step_seconds = lambda config, concurrency: 2.0 * concurrency if config else 1.0
    result = evaluate(EvalConfig(**given | {"target": target}, block_size=[2]))

    assert [trial.method for trial in result.engine.trials] == ["none", "dflash", "mtp"]
    text = describe_evaluation(result)
    assert "Left out n-gram. vLLM did not start: ValueError: Free memory" in text and "does not fit" in text
    assert "At concurrency 1, a free baseline wins: MTP head (1.50x)" in text
    assert "At concurrency 4, nothing is clearly faster than no drafter" in text
    assert "--speculative-config" not in text.splitlines()[-1]
    assert not (run.path / "served.json").exists()  # the run had another target
    assert len(list(Path(result.engine.logs).iterdir())) == 4 and Path(result.engine.logs).parent == tmp_path


def test_a_drafter_that_the_engine_fails_on_ends_the_evaluation(given, vllm):
    vllm.status = lambda config: 500 if config else 200
    with pytest.raises(RunError, match=r"vLLM failed a request \(HTTP 500.*eval-dflash-1.log"):
        evaluate(EvalConfig(**given))


def test_what_cannot_work_is_refused_before_a_server_starts(given, vllm, run, tmp_path):
    with pytest.raises(InputError, match="has --speculative-config"):
        evaluate(EvalConfig(**given, engine_args="--speculative_config={}"))

    target = shutil.copytree(given["target"], tmp_path / "target")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"model_type": "mixtral"}))
    with pytest.raises(InputError, match="vLLM cannot draft for a mixtral target"):
        evaluate(EvalConfig(**given | {"target": target}))

    config = json.loads(run.drafter_config.read_text())
    config["architectures"] = ["DFlash2DraftModel"]
    config["dflash_config"].update(conv_kernel_size=2, conv_group_size=16, selector_rank=8, selector_top_k=4)
    run.drafter_config.write_text(json.dumps(config))
    vllm.stand_in.executable.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "INFO 1.2" && echo 0.26.0+cu129\n')
    with pytest.raises(InputError, match=r"vLLM 0.26.0\+cu129 cannot serve the DFlash2 drafter"):
        evaluate(EvalConfig(**given))
    assert not vllm.stand_in.launches()


def test_training_ends_by_naming_the_command_if_vllm_is_there(trained, target, run, vllm, monkeypatch):
    result = replace(trained, drafter=run.drafter, report=run.report)
    monkeypatch.setattr("sys.executable", str(run.path / "python"))
    monkeypatch.setenv("PATH", str(run.path))
    assert "draftline eval --engine" not in describe_training(result)
    monkeypatch.setenv("PATH", str(vllm.stand_in.executable.parent))
    command = f"draftline eval --engine vllm --target {target} --drafter {run.drafter} --prompts PROMPTS"
    assert describe_training(result).endswith(command)


def test_a_run_folder_stands_for_its_drafter(given, vllm, run):
    vllm.rounds = scripted_rounds({7: [2] * 12, 4: [1] * 24})
    evaluate(EvalConfig(**given | {"drafter": run.path}, block_size=[8]))
    assert vllm.configs()[1]["model"] == str(run.drafter)
    assert (run.path / "served.json").exists()


def test_a_run_that_is_training_keeps_its_report(given, run, monkeypatch, caplog):
    monkeypatch.setattr("draftline.run.folder._SECONDS_FOR_LOCK", 0.1)
    (run_drafter,) = find_run_drafters(EvalConfig(**given))
    with run.locked():
        publish_served(run_drafter, result=None)
    assert "Another run is using" in caplog.text and not (run.path / "served.json").exists()


def test_every_prompt_is_prefilled_before_the_clock_starts(given, vllm, tmp_path):
    vllm.rounds = lambda config: [1] * 24
    prompts = tiny.write_jsonl(tmp_path / "four.jsonl", [{"prompt": "a" * length} for length in (1, 20, 50, 110)])
    evaluate(EvalConfig(**given | {"prompts": prompts, "block_size": 8, "concurrency": [1]}))
    lengths = [len(body["prompt"]) for body in vllm.bodies[0]]
    assert len(set(lengths[-4:])) == 4 and set(lengths[:-4]) == set(lengths[-4:])
