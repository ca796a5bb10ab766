"""Forecasts for a target of Qwen3.6-27B's shape, whose folder has no weights, and for a tiny run that is then made."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.workloads import target_config
from draftline.api import plan, train
from draftline.cli import main, parse
from draftline.commands import train as command
from draftline.config import PlanConfig, TrainConfig, read_toml
from draftline.errors import InputError
from draftline.forecast import estimate
from draftline.system.gpus import GPUS
from draftline.train import launch
from tests import tiny
from tests.engine.stand_in import StandIn
from tests.helpers import SMALL_RUN, read_metrics

EXAMPLE = Path(__file__).parents[2] / "examples/qwen3.6-27b.toml"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    target_config(tiny=False).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    data = tiny.write_jsonl(folder / "chat.jsonl", [{"prompt": f"{n:03}", "response": "x" * 4200} for n in range(49)])
    return {"target": folder, "data": data}


def ranks(layout):
    return layout.target_ranks, layout.drafter_ranks


def test_the_example_fits_its_node(large, capsys):
    flags = ["plan", f"--config={EXAMPLE}", *(f"--{name}={value}" for name, value in large.items()), "--card=h100"]
    assert main([*flags, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    best = result["recommended"]
    assert (result["gpus"], best["target_ranks"], best["drafter_ranks"], best["steps"]) == (8, 5, 3, 4)
    assert [one["target_ranks"] for one in result["layouts"]] == list(range(8)) and not result["is_projection"]
    assert 26 < best["target_memory_gib"] < best["drafter_memory_gib"] < 78
    assert best["gpu_hours"] == pytest.approx(8 * 4 * best["step_seconds"] / 3600, rel=0.02)
    assert result["drafter_weights"] == pytest.approx(1.73e9, rel=0.01)
    assert main(flags) == 0
    assert "Recommended: --target-ranks 5 --drafter-ranks 3" in capsys.readouterr().out


def test_roles_are_split_only_when_they_do_not_fit_together(large):
    tight, roomy = (plan(PlanConfig(**large, gpus=2, card=card)) for card in ("h100", "h200"))
    assert (ranks(tight.recommended), ranks(roomy.recommended)) == ((1, 1), (0, 2))
    assert ranks(plan(PlanConfig(**large, gpus=2, card="h100", target_precision="fp8")).recommended) == (0, 2)


def test_many_nodes_are_a_projection_that_counts_the_network(large):
    options = read_toml(EXAMPLE, PlanConfig) | large | {"target_ranks": 10, "drafter_ranks": 6, "card": "h100"}
    fast, slow = (plan(PlanConfig(**options, network_gbps=rate)) for rate in (3200, 25))
    assert fast.is_projection and fast.nodes == 2 and "A projection: 2 nodes" in " ".join(fast.notes)
    assert slow.recommended.step_seconds > 2 * fast.recommended.step_seconds
    within = (plan(PlanConfig(**options, network_gbps=rate, gpus_per_node=16)) for rate in (3200, 25))
    assert len({one.recommended.step_seconds for one in within}) == 1


def test_what_cannot_fit_is_refused_before_weights_are_looked_for(large, tmp_path, monkeypatch):
    forecast = plan(PlanConfig(**large, card="l40s", gpus=8))
    assert forecast.recommended is None and "--target-precision fp8" in forecast.notes[0]
    monkeypatch.setattr(command, "describe_device", lambda device: GPUS["l40s"])
    with pytest.raises(InputError, match=r"does not fit.*GiB.*--target-precision fp8"):
        train(TrainConfig(**large, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_train_takes_the_recommended_layout(large, tmp_path, monkeypatch):
    def stop(config, source, layout, on_gpu, announce):
        raise InputError(f"{layout.num_targets} + {layout.num_drafters}")

    wanted = plan(PlanConfig(**large, card="h100", gpus=8, layers=8)).recommended
    monkeypatch.setattr(command, "describe_device", lambda device: GPUS["h100"])
    monkeypatch.setattr(command.torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(command, "check_checkpoint", lambda source: None)  # this target has no weights
    monkeypatch.setattr(launch, "resolve_job", stop)
    monkeypatch.setattr(estimate, "free_disk", lambda folder: 1 << 40)
    assert wanted.target_ranks > 0
    with pytest.raises(InputError, match=rf"{wanted.target_ranks} \+ {wanted.drafter_ranks}"):
        train(TrainConfig(**large, out=tmp_path / "run", device="cpu", layers=8))


def test_train_prices_a_gpu_run_for_the_gpus_that_there_are(large, tmp_path, monkeypatch, caplog):
    def bill_and_stop(config, source, layout, on_gpu, announce):
        announce(None)
        raise InputError("about to spend")

    def splits(model, num_gpus):
        assert num_gpus == 8
        return [1]

    monkeypatch.setattr(command, "describe_device", lambda device: GPUS["h100"])
    monkeypatch.setattr(command.torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(command, "check_checkpoint", lambda source: None)
    monkeypatch.setattr(launch, "resolve_job", bill_and_stop)
    monkeypatch.setattr(estimate, "free_disk", lambda folder: 1 << 40)
    monkeypatch.setattr("draftline.engine.vllm_arguments.usual_splits", splits)
    caplog.set_level(logging.INFO, "draftline")
    with pytest.raises(InputError, match="about to spend"):
        train(TrainConfig(**large, out=tmp_path / "run", device="cpu"))
    assert "Forecast, from the nominal speed of" in caplog.text


def test_steps_and_disk_are_those_of_the_real_run(target, data, tmp_path):
    options = SMALL_RUN | {
        "target": target,
        "data": data,
        "epochs": 0.7,
        "batches_per_step": 2,
        "out": tmp_path / "run",
    }
    forecast = plan(PlanConfig(**options))
    assert forecast.is_measured and forecast.gpus == 0 and not (tmp_path / "run").exists()
    train(TrainConfig(**options))
    assert forecast.recommended.steps == len(read_metrics(tmp_path / "run"))
    saved = sum(path.stat().st_size for path in (tmp_path / "run/checkpoints").rglob("*.safetensors"))
    assert forecast.disk_gib["checkpoints"] * 2**30 == pytest.approx(4 * saved, rel=0.02)


def test_unwritten_answers_are_counted_and_named(target, tmp_path):
    config = PlanConfig(target=target, data=tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Q"}] * 50), card="a100")
    short, long = (plan(replace(config, max_new_tokens=length)) for length in (100, 300))
    assert long.tokens - short.tokens == 50 * 200 and "50 answers to write" in long.notes[0]


def test_a_disk_without_room_is_noticed_first(target, data, tmp_path, monkeypatch, caplog):
    config = TrainConfig(**SMALL_RUN, target=target, data=data, steps=1, out=tmp_path / "run")
    monkeypatch.setattr(estimate, "free_disk", lambda folder: 1000)
    with pytest.raises(InputError, match="Not even one checkpoint fits"):
        train(config)
    monkeypatch.setattr(estimate, "free_disk", lambda folder: 2_000_000)
    with caplog.at_level(logging.WARNING, "draftline"):
        train(config)
    assert "The run takes up to" in caplog.text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"card": "h10"}, "Choose from"),
        ({"card": "a100", "precision": "fp8"}, "needs a GPU with FP8"),
    ],
)
def test_bad_options_are_named(large, changes, words):
    with pytest.raises(InputError, match=words):
        plan(PlanConfig(**large | changes))


@pytest.fixture
def prompts(tmp_path):
    return tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {number}"} for number in range(4000)])


def test_the_bill_has_every_stage_and_the_answers_of_both_writers(large, prompts, tmp_path, capsys):
    flags = ["plan", f"--target={large['target']}", f"--data={prompts}", "--card=h200", "--gpus=2"]
    flags += ["--target-precision=fp8", "--max-new-tokens=250", f"--vllm={StandIn(tmp_path / 'vllm').executable}"]
    assert main([*flags, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    answers, features, training = (result["stages"][name] for name in ("answers", "features", "training"))
    assert (answers["writer"], answers["answers"], answers["tokens"]) == ("vllm", 4000, 1_000_000)
    # One H200 writes some 5,000 tokens a second in vLLM, and computes the features of some 20,000.
    assert 3600 * answers["gpu_hours"] == pytest.approx(200, rel=0.3)
    assert 3600 * features["gpu_hours"] == pytest.approx(3 * result["tokens"] / 20_000, rel=0.3)
    assert answers["gpu_hours"] == answers["gpu_hours_with_vllm"] < answers["gpu_hours_builtin"] / 5
    assert answers["gpu_hours"] == pytest.approx(2 * answers["hours"], rel=0.01)
    assert features["gpu_hours"] + training["gpu_hours"] == pytest.approx(result["recommended"]["gpu_hours"], rel=0.01)

    assert main([*flags, "--json", "--engine-args=--max-num-seqs 16"]) == 0
    in_small_batches = json.loads(capsys.readouterr().out)["stages"]["answers"]
    assert in_small_batches["gpu_hours"] > 2 * answers["gpu_hours"]

    assert main([*flags, "--engine=builtin"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"Answers \(the built-in writer\) .* {answers['gpu_hours_builtin']:g}\n", printed)
    assert f"vLLM takes {answers['gpu_hours_with_vllm']:g} GPU-hours" in printed


def test_answers_cost_nothing_until_they_are_to_be_replaced(target, tmp_path):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A" * 9}]
    config = PlanConfig(target=target, data=tiny.write_jsonl(tmp_path / "d.jsonl", [turns * 2] * 5), card="h100")
    kept, replaced = (plan(replace(config, regenerate=choice)).stages.answers for choice in (False, True))
    assert (kept.answers, kept.gpu_hours) == (0, 0)
    assert (replaced.answers, replaced.tokens) == (10, 100) and replaced.gpu_hours > 0


@pytest.mark.parametrize(
    ("options", "first_flag"),
    [
        ({"card": "l40s", "gpus": 8}, "--target-precision fp8"),
        ({"card": "h100", "drafter_ranks": 2, "token_budget": 49152}, "--target-ranks 1"),
        ({"card": "a100", "target_ranks": 1, "drafter_ranks": 1, "token_budget": 1 << 18}, "--token-budget"),
    ],
)
def test_the_nearest_options_do_fit(large, options, first_flag):
    forecast = plan(PlanConfig(**large | options))
    assert forecast.recommended is None and forecast.nearest_options[0].startswith(first_flag)
    given = [f"--{name.replace('_', '-')}={value}" for name, value in (large | options).items()]
    config, _ = parse(["plan", *given, *" ".join(forecast.nearest_options).split()])
    assert plan(config).recommended is not None


def test_a_deeper_drafter_and_a_busier_server_need_a_longer_acceptance(large):
    served = plan(PlanConfig(**large, card="h200", layers=4, block_size=10)).served
    break_even = {(one.layers, one.block_size, one.concurrency): one.break_even for one in served}
    assert next(iter(break_even)) == (4, 10, 1)
    assert 1 < break_even[1, 8, 1] < break_even[5, 8, 1] <= break_even[5, 16, 1] < break_even[5, 16, 16]
    assert break_even[5, 16, 1] < 1.5


def test_a_shorter_block_spares_the_host_of_a_small_busy_target(target, data):
    served = plan(PlanConfig(target=target, data=data, card="h200")).served
    break_even = {(one.layers, one.block_size, one.concurrency): one.break_even for one in served}
    assert break_even[5, 8, 16] < 0.9 * break_even[5, 16, 16]


@pytest.mark.parametrize("replaces", [False, True])
def test_train_shows_the_bill_before_it_writes_an_answer(target, tmp_path, monkeypatch, caplog, replaces):
    def stop(*arguments):
        raise InputError("about to answer")

    monkeypatch.setattr("draftline.run.documents.write_together", stop)
    caplog.set_level(logging.INFO, "draftline")
    data = tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"Q{number}"} for number in range(9)])
    with pytest.raises(InputError, match="about to answer"):
        train(TrainConfig(**SMALL_RUN, target=target, data=data, out=tmp_path / "run", regenerate=replaces))
    assert re.search(r"Forecast.*\nAnswers \(the built-in writer\).*\nFeatures.*\nTraining", caplog.text, re.S)
