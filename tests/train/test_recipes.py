"""Warm starts, the architectures and validation, through whole runs."""

import json
import tomllib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline.api import evaluate, train
from draftline.config import EvalConfig, TrainConfig
from draftline.data.augmentation import WordSwaps
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.spec import AttentionPattern
from draftline.errors import InputError
from draftline.evaluate.teacher_forcing import Rounds, teacher_forced_rounds
from draftline.formats import zlab
from draftline.run.recipe import choose_recipe
from draftline.target.source import Source
from draftline.train import validation
from tests import tiny
from tests.helpers import CPU, SMALL_RUN, make_drafter, make_spec, read_losses, read_metrics


@pytest.fixture
def run(target, data, tmp_path):
    usual = SMALL_RUN | {"target": target, "data": data, "steps": 4, "loss": "ce"}
    return lambda name="run", **changes: train(TrainConfig(**usual | {"out": tmp_path / name} | changes))


def test_teacher_forcing_jumps_over_accepted_drafts_and_restarts_at_each_answer():
    anchors, accepted = np.array([3, 4, 5, 6, 7, 20, 21]), np.array([2, 0, 0, 0, 1, 2, 1])
    assert [part.tolist() for part in teacher_forced_rounds(anchors, accepted)] == [[3, 6, 7, 20], [3, 1, 1, 2]]
    assert [part.tolist() for part in teacher_forced_rounds(anchors[:0], accepted[:0])] == [[], []]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """Options with which a few dozen steps raise the acceptance length."""
    path = tmp_path_factory.mktemp("data") / "more.jsonl"
    return {"data": tiny.write_jsonl(path, tiny.conversations(600)), "learning_rate": 0.01}


@pytest.fixture(scope="module")
def first_run(target, usual, tmp_path_factory):
    """The folder of a run to start from."""
    folder = tmp_path_factory.mktemp("first")
    train(TrainConfig(**SMALL_RUN, **usual, target=target, steps=30, loss="ce", out=folder))
    return folder


@pytest.mark.parametrize("architecture", ["dflash", "dflash2", "dspark"])
def test_a_warm_start_begins_where_its_checkpoint_ended_and_improves(
    run, tmp_path, target, usual, first_run, architecture
):
    ended = read_metrics(first_run)[-1]
    second = run(init_from=first_run / "drafter", architecture=architecture, layers=None, steps=60, **usual)
    rows = read_metrics(tmp_path / "run")
    assert rows[0]["start_validation_acceptance_length"] == ended["validation_acceptance_length"] > 1
    assert rows[0]["start_validation_accuracy"] == pytest.approx(ended["validation_accuracy"])
    assert rows[-1]["validation_acceptance_length"] > ended["validation_acceptance_length"]
    assert zlab.read_spec(str(second.drafter)).architecture.name == architecture
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "red cat"}])
    assert evaluate(EvalConfig(target=target, drafter=second.drafter, prompts=prompts, max_new_tokens=20)).lossless


@pytest.mark.parametrize("architecture", ["dflash2", "dspark"])
def test_no_weight_is_stuck_at_its_start(run, architecture):
    still, moved = (
        load_file(run(name, architecture=architecture, learning_rate=rate).drafter / "model.safetensors")
        for name, rate in (("still", 0), ("moved", 0.02))
    )
    assert [name for name in still if torch.equal(still[name], moved[name])] == []


def test_lilicorr_learns_on_a_plain_drafter_and_decodes_losslessly(run, tmp_path, target, usual):
    plain = run("plain", steps=15, **usual)
    result = run(init_from=plain.drafter, architecture="lilicorr", steps=25, **usual)
    lengths = [read_metrics(tmp_path / name)[-1]["validation_acceptance_length"] for name in ("plain", "run")]
    assert lengths[1] > lengths[0] > 1
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "red cat"}])
    assert evaluate(EvalConfig(target=target, drafter=result.drafter, prompts=prompts, max_new_tokens=20)).lossless
    with pytest.raises(InputError, match="made for blocks of 4"):
        run("longer", init_from=result.drafter, block_size=5)


def test_a_warm_start_gets_a_lower_rate_and_small_batches_a_lower_one_still(target, data, tmp_path):
    def rate(**options):
        config = TrainConfig(target=target, data=data, out=tmp_path / "run", token_budget=4096, **options)
        return choose_recipe(config, Source.open(config), on_gpu=True)[0].learning_rate

    zlab.export(make_drafter(make_spec()), seed := tmp_path / "seed")
    assert rate() == rate(anchors=64) == 2 * rate(init_from=seed) == 2 * rate(init_from=seed, anchors=4096)
    assert rate(init_from=seed, anchors=64) == pytest.approx(rate(init_from=seed) / 16, rel=0.05)
    assert rate(init_from=seed, anchors=64, batches_per_step=4) == rate(init_from=seed, anchors=64)
    assert rate(init_from=seed, anchors=64, learning_rate=0.01) == 0.01


def test_a_warm_start_learns_alike_on_several_ranks(run, tmp_path, warm_children):
    zlab.export(make_drafter(make_spec()), tmp_path / "seed")
    options = {
        "init_from": tmp_path / "seed",
        "architecture": "dflash2",
        "loss": "lk",
        "batches_per_step": 2,
        "validate_every": 2,
    }
    run(**options), run("split", target_ranks=1, drafter_ranks=2, **options)
    assert read_losses(tmp_path / "split") == pytest.approx(read_losses(tmp_path / "run"), abs=1e-4)


def test_a_speculators_drafter_with_a_reduced_vocabulary_can_be_started_from(run, tmp_path, target):
    seed, spec = tmp_path / "seed", make_spec(patterns=(AttentionPattern(9, True), AttentionPattern(None, False)))
    zlab.export(make_drafter(spec), seed)
    tensors, inner = load_file(seed / "model.safetensors"), zlab.to_config(spec)
    head = load_file(f"{target}/model.safetensors")["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": head[:8], "d2t": torch.zeros(8).long()}, seed / "model.safetensors")
    for key in (
        "architectures",
        "dflash_config",
        "num_target_layers",
        "block_size",
        "mask_token_id",
        "target_layer_ids",
    ):
        del inner[key]
    outer = {
        "speculators_model_type": "dflash",
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": 5,
        "mask_token_id": 259,
    }
    (seed / "config.json").write_text(json.dumps({**outer, "transformer_layer_config": inner}))

    result = run(init_from=seed, block_size=None, learning_rate=0)
    assert zlab.load(str(result.drafter), CPU, torch.float32).spec == spec
    assert all(
        torch.equal(value, tensors[key]) for key, value in load_file(result.drafter / "model.safetensors").items()
    )
    assert "causal" not in tomllib.loads((tmp_path / "run/config.toml").read_text())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 32}, "hidden_size 32"),
        ({"vocab_size": 300}, "vocab_size 300"),
        ({"num_target_layers": 6}, "num_target_layers 6"),
        ({"taps": (0, 3)}, "target_layer_ids"),
        ({"patterns": (AttentionPattern(None, True),)}, "--layers is 2"),
        ({"architecture": DFlash2()}, "DFlash2 drafter, and a DFlash drafter cannot start"),
    ],
)
def test_an_initial_checkpoint_that_does_not_fit_is_refused_with_the_field(run, tmp_path, changes, words):
    zlab.export(make_drafter(make_spec(**changes)), tmp_path / "seed")
    with pytest.raises(InputError, match=words):
        run(init_from=tmp_path / "seed", architecture="dflash")


def validate_as(monkeypatch, *acceptance_lengths):
    lengths = iter(acceptance_lengths)
    monkeypatch.setattr(
        validation, "teacher_forced_rounds", lambda anchors, accepted: Rounds(anchors[:1], np.array([next(lengths)]))
    )
    monkeypatch.setattr(validation.Validation, "_sample", lambda self, decode: None)


def test_momentum_counts_from_the_second_update_and_must_be_below_one(run, tmp_path):
    run("usual", steps=3)
    run("none", steps=3, momentum=0)
    usual, none = read_losses(tmp_path / "usual"), read_losses(tmp_path / "none")
    assert usual[:2] == pytest.approx(none[:2], abs=1e-5)
    assert usual[2] != pytest.approx(none[2], abs=1e-4)
    with pytest.raises(InputError, match="less than 1"):
        run(momentum=1)


def test_augment_distils_and_changes_only_the_later_epochs(run, tmp_path, monkeypatch):
    monkeypatch.setattr(WordSwaps, "apply", lambda self, tokens, random: tokens // 2)
    sizes = {"data": tiny.write_jsonl(tmp_path / "two.jsonl", tiny.conversations(2)), "steps": 2}
    run("plain", loss="kl", **sizes)
    run("augmented", loss=None, augment=True, **sizes)
    plain, augmented = read_losses(tmp_path / "plain"), read_losses(tmp_path / "augmented")
    assert plain[0] == augmented[0]
    assert plain[1] != augmented[1]


def test_the_best_drafter_is_kept_not_the_last(run, tmp_path, monkeypatch):
    validate_as(monkeypatch, 2, 5, 3)
    result = run(steps=3, validate_every=1, checkpoint_every=1)
    assert json.loads((tmp_path / "run/validation.json").read_text())["step"] == 2
    saved = load_file(tmp_path / "run/checkpoints/step-00000002/shard-0.safetensors")["norm.weight/master"]
    assert torch.equal(load_file(result.drafter / "model.safetensors")["norm.weight"], saved)


@pytest.mark.parametrize(("last_length", "is_seed"), [(2, True), (4, False)])
def test_a_run_that_never_beats_its_initial_checkpoint_says_so(
    run, tmp_path, monkeypatch, caplog, last_length, is_seed
):
    zlab.export(make_drafter(make_spec()), tmp_path / "seed")
    validate_as(monkeypatch, 3, last_length)
    folders = run(init_from=tmp_path / "seed").drafter, tmp_path / "seed"
    assert torch.equal(*(load_file(folder / "model.safetensors")["fc.weight"] for folder in folders)) == is_seed
    assert ("Training did not beat --init-from" in caplog.text) == is_seed
