"""Every format gives back the function that it was given, and refuses by name one that its engine would change."""

import json
from dataclasses import fields, replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from draftline.api import export
from draftline.config import ExportConfig
from draftline.drafter.arch import ARCHITECTURES
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.spec import AttentionPattern
from draftline.errors import InputError
from draftline.formats import zlab
from draftline.formats.gguf_file import open_gguf, write_gguf
from draftline.formats.tensors import stored_tensors
from draftline.formats.writers import FORMATS
from tests.helpers import CPU, MODES, make_drafter, make_spec

MIXED_CAUSALITY = (AttentionPattern(9, True), AttentionPattern(None, False))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture
def convert(tmp_path, target):
    """A function that stores a drafter in the z-lab layout, and exports it from there."""

    def export_drafter(drafter, format, target=target):
        zlab.export(drafter, tmp_path / "drafter")
        return export(ExportConfig(drafter=tmp_path / "drafter", format=format, out=tmp_path / format, target=target))

    return export_drafter


def assert_reads_back(path, drafter):
    found = zlab.load(str(path), CPU, drafter.fc.weight.dtype)
    assert found.spec == drafter.spec
    torch.testing.assert_close(found.state_dict(), drafter.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", MODES)
def test_attention_survives(convert, format, mode):
    drafter = make_drafter(make_spec(mode))
    assert_reads_back(convert(drafter, format).path, drafter)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_survives_or_is_refused(convert, format, name):
    architecture = ARCHITECTURES[name].starting_from(make_spec())
    few_candidates = {size.name: 4 for size in fields(architecture) if size.name.endswith(("top_k", "topk"))}
    drafter = make_drafter(make_spec(architecture=replace(architecture, **few_candidates)), dtype=torch.bfloat16)
    if format == "speculators" and architecture.speculators_layout() is None:
        with pytest.raises(InputError, match=architecture.title):
            convert(drafter, format)
        return
    path = convert(drafter, format).path
    if format == "gguf":  # it may hold a table in another form, with the same function
        layout = drafter.spec.architecture.gguf_layout(drafter.spec)
        found = zlab.load(str(path), CPU, torch.bfloat16)
        assert found.spec == drafter.spec
        torch.testing.assert_close(layout.pack(stored_tensors(found)), layout.pack(stored_tensors(drafter)))
    else:
        assert_reads_back(path, drafter)


@pytest.mark.parametrize(
    ("changes", "setting", "refusing"),
    [
        ({"patterns": MIXED_CAUSALITY}, "bidirectional full layers", {"gguf", "speculators"}),
        ({"taps": (0, 3)}, "last layer", {"gguf", "speculators"}),
        ({"taps": (2, 0)}, "do not ascend", {"speculators"}),
        ({"attention_bias": True}, "attention_bias", {"gguf"}),
        ({"embedding_scale": 8.0}, "input_embedding_scale", {"speculators"}),
        ({"logit_scale": 0.5}, "output_multiplier", {"speculators"}),
        ({"logit_cap": 30.0}, "final_logit_softcapping", {"speculators"}),
        ({"rope_scaling": YARN}, "", set()),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast", {"gguf"}),
        ({"architecture": DFlash2(selector_rank=8)}, "selector_top_k", {"gguf"}),
    ],
)
def test_a_setting_is_kept_or_refused_by_name(convert, tmp_path, changes, setting, refusing):
    drafter = make_drafter(make_spec(**changes))
    for format in FORMATS:
        if format in refusing:
            with pytest.raises(InputError, match=setting):
                convert(drafter, format)
            assert not (tmp_path / format).exists()
        else:
            assert_reads_back(convert(drafter, format).path, drafter)


def test_zlab_gives_no_command_for_an_engine_that_would_draft_differently(convert):
    result = convert(make_drafter(make_spec(patterns=MIXED_CAUSALITY)), "z-lab")
    assert list(result.serve_commands) == ["vLLM", "SGLang"]


@pytest.mark.parametrize(("mode", "causal"), [("mixed", True), ("sliding", False)])
def test_the_speculators_config_says_what_vllm_reads(convert, target, mode, causal):
    path = convert(make_drafter(make_spec(mode), dtype=torch.bfloat16), "speculators").path
    config = json.loads((path / "config.json").read_text())
    assert "model_type" not in config
    assert config["speculators_model_type"] == "dflash"
    assert config["aux_hidden_state_layer_ids"] == [1, 3]
    assert config["draft_vocab_size"] == 272
    assert config["sliding_window_non_causal"] is not causal
    assert config["sample_from_anchor"] is False
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 4
    assert config["speculators_config"]["verifier"] == {"name_or_path": target, "architectures": ["LlamaForCausalLM"]}
    backbone = config["transformer_layer_config"]
    assert (backbone["model_type"], backbone["dtype"], backbone["is_causal"]) == ("qwen3", "bfloat16", causal)


def test_the_gguf_file_says_what_llama_cpp_reads(convert, targets):
    drafter = make_drafter(make_spec(), dtype=torch.bfloat16)
    reader = gguf.GGUFReader(convert(drafter, "gguf", targets("qwen3_5")).path)
    for key, value, kind in [
        ("dflash.target_layers", [1, 3], "INT32"),
        ("dflash.attention.causal", True, "BOOL"),
        ("dflash.attention.sliding_window", 9, "UINT32"),
        ("dflash.attention.sliding_window_pattern", [True, False], "BOOL"),
        ("dflash.rope.freq_base", 500, "FLOAT32"),
        ("dflash.rope.dimension_sections", [8, 0, 0, 0], "INT32"),
        ("tokenizer.ggml.mask_token_id", 259, "UINT32"),
    ]:
        assert (reader.fields[key].contents(), reader.fields[key].types[-1].name) == (value, kind), key
    assert reader.fields["tokenizer.ggml.tokens"].contents()[259:] == [
        "<|spare|>",
        *(f"[PAD{token}]" for token in range(260, 272)),
    ]
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    for name, weight, kind in [
        ("enc.output_norm.weight", drafter.hidden_norm.weight, "F32"),
        ("blk.1.ffn_norm.weight", drafter.layers[1].mlp_norm.weight, "F32"),
        ("blk.1.attn_v.weight", drafter.layers[1].qkv.weight[96:], "BF16"),
        ("blk.0.ffn_gate.weight", drafter.layers[0].gate_up.weight[:80], "BF16"),
    ]:
        assert tensors[name].tensor_type.name == kind
        values = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        np.testing.assert_array_equal(values, weight.detach().float())


def test_a_gguf_target_gives_its_tokenizer_and_must_fit(convert, tmp_path):
    tokenizer = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": [f"é{token}" for token in range(272)],
        "tokenizer.ggml.merges": ["é 1"],
        "tokenizer.ggml.precompiled_charsmap": b"\x00\xff",
        "tokenizer.ggml.add_bos_token": True,
    }
    shape = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1, "qwen35.rope.dimension_sections": [2, 1, 1, 0]}
    drafter = make_drafter(make_spec())
    write_gguf(tmp_path / "wide.gguf", "qwen35", tokenizer | shape | {"qwen35.embedding_length": 128}, {})
    with pytest.raises(InputError, match="hidden_size 64"):
        convert(drafter, "gguf", tmp_path / "wide.gguf")

    write_gguf(tmp_path / "target.gguf", "qwen35", tokenizer | shape | {"qwen35.embedding_length": 64}, {})
    result = convert(drafter, "gguf", tmp_path / "target.gguf")
    keys = open_gguf(result.path).keys
    assert {key: keys[key] for key in tokenizer} == tokenizer
    assert keys["dflash.rope.dimension_sections"] == [8, 0, 0, 0]
    assert f"-m {tmp_path / 'target.gguf'} -md {result.path}" in result.serve_commands["llama.cpp"]


@pytest.mark.parametrize(
    ("more_keys", "more_tensors", "message"),
    [
        ({"dflash.attention.value_scale": 0.5}, {}, "attention.value_scale"),
        ({"dflash.rope.dimension_count": 8}, {}, "rope.dimension_count"),
        ({"draftline.format_version": 2}, {}, "Upgrade draftline"),
        ({}, {"blk.0.attn_sinks.weight": torch.zeros(4)}, "attn_sinks"),
    ],
)
def test_a_gguf_drafter_that_we_do_not_compute_is_refused(convert, tmp_path, more_keys, more_tensors, message):
    file = open_gguf(convert(make_drafter(make_spec()), "gguf").path)
    keys = {key: value for key, value in file.keys.items() if not key.startswith(("GGUF.", "general."))}
    tensors = {name: file.tensor(name) for name in file.shapes}
    write_gguf(tmp_path / "other.gguf", "dflash", keys | more_keys, tensors | more_tensors)
    with pytest.raises(InputError, match=message):
        zlab.load(str(tmp_path / "other.gguf"), CPU, torch.float32)


@pytest.mark.parametrize("size", [0, 3, 100, -100])
def test_a_cut_gguf_file_is_refused(convert, size):
    path = Path(convert(make_drafter(make_spec()), "gguf").path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match="damaged"):
        zlab.load(str(path), CPU, torch.float32)
