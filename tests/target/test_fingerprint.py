import json

import pytest
import torch
from safetensors.torch import save_file

from draftline.target import fingerprint as module
from draftline.target.fingerprint import describe_difference, fingerprint, format_1_fingerprint
from tests import tiny
from tests.target.checkpoints import edited_copy, open_source, read_tensors


def of(folder):
    return fingerprint(open_source(folder))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rms_norm_eps": 1e-3},
        {"a_key_of_a_future_model": 2},
    ],
)
def test_a_config_key_that_changes_the_function_changes_it(target, tmp_path, config):
    changed = of(edited_copy(target, tmp_path / "copy", config=config))
    assert changed != of(target)
    assert describe_difference(of(target), changed) == "other settings in config.json"


@pytest.mark.parametrize("place", [0, 5001, -1])
def test_one_bit_of_the_embedding_changes_it(target, tmp_path, monkeypatch, place):
    monkeypatch.setattr(module, "_CHUNK_BYTES", 7000)
    monkeypatch.setattr(module, "_READ_BYTES", 3000)
    embedding = read_tensors(target)["model.embed_tokens.weight"].clone()
    embedding.view(torch.uint8).view(-1)[place] ^= 1
    changed = of(edited_copy(target, tmp_path / "copy", {"model.embed_tokens.weight": embedding}))
    assert changed != of(target)
    assert describe_difference(of(target), changed) == "other weights"


def test_what_leaves_the_function_alone_leaves_it_alone(target, tmp_path):
    unused = ["mtp.fc.weight", "model.visual.blocks.0.weight", "model.layers.4.eh_proj.weight"]
    labels = {"_name_or_path": "/elsewhere", "transformers_version": "9.9", "use_cache": False}
    copy = edited_copy(target, tmp_path / "copy", dict.fromkeys(unused, torch.ones(2)), labels)
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = int(config["rope_parameters"]["rope_theta"])
    (copy / "config.json").write_text(json.dumps(dict(reversed(config.items()))))
    resharded = tiny.save_target(tmp_path / "resharded", shard_size="100KB")
    assert len(open_source(resharded).shards) > 1
    assert of(copy) == of(resharded) == of(target)


def test_the_weights_are_read_once_for_each_source(target, monkeypatch):
    source = open_source(target)
    first = fingerprint(source)
    monkeypatch.setattr(module, "_hash_chunk", lambda chunk: pytest.fail("read again"))
    assert fingerprint(source) == first


def test_stored_fingerprints_keep_their_values(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    tensors = {"model.norm.weight": torch.arange(12.0).view(3, 4), "model.scalar": torch.tensor(2.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert (
        format_1_fingerprint(open_source(tmp_path))
        == "7f69b956893fe5ea187abe01b35c69d2b947ca18c67f11209bf5140cd935c482"
    )
    assert of(tmp_path) == "ed60d7b11bfd5f328ac34fe9b0b83ada-e6319d4f8e97fab0d4951b87f13a59b6"
