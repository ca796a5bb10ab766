"""The function that is trained is the one that is decoded with, and the one that the `dflash` package computes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.blocks import make_blocks, slot_positions, visible_spans
from draftline.errors import InputError, PreflightError
from draftline.evaluate.decode import Proposer, Sampler
from draftline.formats import zlab
from draftline.formats.preflight import check_export
from draftline.kernels.block_attention import PerBlockAttention
from tests.helpers import CPU, MODES, make_batch, make_drafter, make_spec

BATCH = make_batch((30, 7, 24), 64, 9)
EMBEDDING = torch.randn(272, 64, generator=torch.Generator().manual_seed(2))
FEATURES = torch.randn(64, 128, generator=torch.Generator().manual_seed(3))


@torch.no_grad()
def trained_blocks(drafter, features=FEATURES):
    """[anchors, block size, hidden], all blocks of the batch at once."""
    spec, blocks = drafter.spec, make_blocks(BATCH, 9, drafter.spec.num_drafts, EMBEDDING)
    attends = {
        pattern: PerBlockAttention(visible_spans(blocks.anchors, blocks.positions, 5, 64, pattern), 64 + 45, 30)
        for pattern in spec.patterns
    }
    context = drafter.context(features, torch.from_numpy(BATCH.positions))
    hidden = drafter.embed(blocks.embedded, EMBEDDING[spec.mask_token], 5)
    return drafter(hidden, slot_positions(blocks.positions, 5), context, attends).view(9, 5, -1)


def decoded_block(drafter, features, token):
    proposer = Proposer(drafter, EMBEDDING)
    for piece in features.split(4):
        proposer.extend(piece)
    return proposer.block(token, drafter.spec.block_size)


def assert_equals_dflash(folder, drafter):
    dflash = pytest.importorskip("dflash.model")
    kind = getattr(dflash, json.loads((folder / "config.json").read_text())["architectures"][0])
    theirs, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert (tuple(theirs.target_layer_ids), theirs.block_size) == (drafter.spec.taps, drafter.spec.block_size)
    head, proposer, num_reranked = EMBEDDING / 50, Proposer(drafter, EMBEDDING), 0
    has_selector = isinstance(drafter.spec.architecture, DFlash2)
    proposer.extend(FEATURES[:23])
    for token in range(8):
        embedded = EMBEDDING[[token] + [theirs.mask_token_id] * 4] * drafter.spec.embedding_scale
        wanted = theirs(torch.arange(28)[None], noise_embedding=embedded[None], target_hidden=FEATURES[None, :23])
        found = decoded_block(drafter, FEATURES[:23], token)
        torch.testing.assert_close(found, wanted[0], atol=1e-4, rtol=0)
        logits = theirs.compute_logits(wanted[0], lambda rows: rows @ EMBEDDING.T)
        torch.testing.assert_close(drafter.logits(found, EMBEDDING), logits, atol=1e-3, rtol=0)
        if has_selector:
            drafts = theirs.propose(wanted[:, 1:], torch.tensor([token]), lambda rows: rows @ head.T, 0.0)[0][0]
            assert proposer.propose(token, 5, head, Sampler())[0] == drafts.tolist()
            num_reranked += int((drafts != logits[1:].argmax(1)).sum())
    assert num_reranked or not has_selector, "a decoder that ignored the selector would pass too"


@pytest.mark.parametrize("architecture", [DFlash(), DFlash2(3, 8, 12, 6)])
@pytest.mark.parametrize("mode", MODES)
def test_export_equals_the_dflash_package(tmp_path, mode, architecture):
    drafter = make_drafter(make_spec(mode, architecture=architecture))
    zlab.export(drafter, tmp_path / "drafter")
    assert_equals_dflash(tmp_path / "drafter", drafter)


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": None, "dflash_config": {}},  # sliding layers are then causal, and full ones are not
        {"use_sliding_window": False, "layer_types": None, "rope_parameters": None, "rope_theta": 77.0},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0}},
        {"dflash_config": {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},  # added to an export, beside its rope_parameters
        {"attention_bias": True},
    ],
)
def test_other_trainers_drafters_are_read_as_dflash_reads_them(tmp_path, changes):
    folder = tmp_path / "drafter"
    zlab.export(make_drafter(make_spec(attention_bias="attention_bias" in changes)), folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    assert_equals_dflash(folder, zlab.load(str(folder), CPU, torch.float32))


@pytest.mark.parametrize("mode", MODES)
def test_a_training_block_equals_the_decoders(mode):
    drafter = make_drafter(make_spec(mode))
    for anchor, block in zip(BATCH.anchors, trained_blocks(drafter), strict=True):
        context = FEATURES[anchor - BATCH.positions[anchor] : anchor]
        torch.testing.assert_close(block, decoded_block(drafter, context, BATCH.tokens[anchor]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["full", "sliding causal"])
def test_a_block_sees_only_its_own_document_before_its_anchor(mode):
    drafter = make_drafter(make_spec(mode))
    wanted = trained_blocks(drafter)
    for index, anchor in enumerate(BATCH.anchors):
        scrambled, seen = 9 * torch.randn(64, 128), slice(anchor - BATCH.positions[anchor], anchor)
        scrambled[seen] = FEATURES[seen]
        assert torch.equal(trained_blocks(drafter, scrambled)[index], wanted[index])
        scrambled[anchor - 1] += 1
        assert not torch.allclose(trained_blocks(drafter, scrambled)[index], wanted[index], atol=1e-3)


def test_labels_are_the_next_tokens_until_the_answer_ends():
    batch = make_batch((9, 6), 16, 99)
    batch.supervised[9:11] = True  # even a supervised token of the next document is no label
    blocks = make_blocks(batch, 10, 7, EMBEDDING)
    assert blocks.anchors[:8].tolist() == [3, 4, 5, 6, 7, 11, 12, 13]
    assert (blocks.weights > 0).sum(1).tolist() == [5, 4, 3, 2, 1, 3, 2, 1, 0, 0]
    assert blocks.labels[0, :5].tolist() == batch.tokens[4:9].tolist()
    torch.testing.assert_close(blocks.weights[0, :5], torch.exp(-torch.arange(5) / 4))


def test_the_config_has_what_each_engine_looks_for():
    config = zlab.to_config(make_spec("mixed"))
    inner = config["dflash_config"]
    assert (config["architectures"], config["model_type"]) == (["DFlashDraftModel"], "qwen3")
    assert (inner["mask_token_id"], inner["target_layer_ids"], inner["block_size"]) == (259, [0, 2], 5)
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500
    assert (config["is_causal"], config["use_sliding_window"], config["sliding_window"]) == (True, True, 9)
    assert (config["layer_types"], config["num_target_layers"]) == (["sliding_attention", "full_attention"], 4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"draftline_format_version": 99}, "Upgrade draftline"),
        ({"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM"),
        ({"sample_from_anchor": True}, "sample_from_anchor"),
        ({"intermediate_size": 96}, "gate_proj"),
        ({"dflash_config": {}, "mask_token_id": None}, "incomplete"),
    ],
)
def test_a_drafter_that_would_be_misread_is_refused(tmp_path, changes, words):
    zlab.export(make_drafter(make_spec()), tmp_path / "drafter")
    (tmp_path / "drafter/config.json").write_text(json.dumps(zlab.to_config(make_spec()) | changes))
    with pytest.raises(InputError, match=words):
        zlab.load(str(tmp_path / "drafter"), CPU, torch.float32)


class TestPreflightFindsPlantedFaults:
    def test_a_lost_config_key(self, tmp_path, monkeypatch):
        sound = zlab.to_config
        monkeypatch.setattr(zlab, "to_config", lambda spec: sound(spec) | {"use_sliding_window": False})
        with pytest.raises(PreflightError, match=r"export reloads.*patterns"):
            check_export(make_drafter(make_spec()), tmp_path / "scratch")

    def test_swapped_tensors(self, tmp_path, monkeypatch):
        def swapping(tensors, path, metadata):
            save_file(tensors, path)
            stored = load_file(path)
            keys, values = (f"layers.1.self_attn.{name}_proj.weight" for name in "kv")
            save_file(stored | {keys: stored[values], values: stored[keys]}, path)

        check_export(make_drafter(make_spec()), tmp_path / "scratch")
        monkeypatch.setattr("draftline.formats.tensors.save_file", swapping)
        with pytest.raises(PreflightError, match=r"export reloads.*output differs"):
            check_export(make_drafter(make_spec()), tmp_path / "scratch")
        assert not list(tmp_path.iterdir())
