"""A target with a LoRA adapter computes what its merged copy does, or is refused by name."""

import logging
import shutil

import httpx
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import RemoteEntryNotFoundError

from draftline.errors import InputError
from draftline.target.features import can_run_in_fp8, check_checkpoint, check_servable, load_target
from draftline.target.fingerprint import describe_difference, fingerprint, format_1_fingerprint
from draftline.target.hf.model import load_model
from draftline.target.weights import Weights
from tests import tiny
from tests.helpers import CPU, error, make_batch
from tests.target.checkpoints import (
    adapter_and_merged_copy,
    edited_copy,
    fp8_copies,
    lora_factors,
    open_source,
    read_tensors,
    save_adapter,
)

BATCH = make_batch((9, 5), 16, 0)
QUERY = "model.layers.1.self_attn.q_proj"
OUTPUT = "model.layers.0.self_attn.o_proj"
EMBEDDING = "model.embed_tokens"
BOTH_PATHS = pytest.mark.parametrize("family", ["llama", "gemma2"])  # both have tied heads


def assert_computes_as(source, merged):
    """Features, logits and the head that a drafter borrows are those that transformers alone has for `merged`."""
    length = BATCH.bounds[1]
    tokens = torch.tensor(BATCH.tokens[None, :length])
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    wanted = model(tokens, output_hidden_states=True)
    features = torch.empty(len(BATCH.tokens), 64)
    load_target(source, (2,), CPU, "fp32", BATCH).write_features(BATCH, features)
    assert error(features[:length], wanted.hidden_states[3][0]) < 1e-5
    assert error(load_model(source, CPU, torch.float32)(tokens).logits, wanted.logits) < 1e-5
    shared = Weights(source).read_shared(torch.float32)
    assert error(shared.embedding, model.get_input_embeddings().weight) < 1e-6
    assert error(shared.head, model.get_output_embeddings().weight) < 1e-6


def in_memory_name(module):
    """PEFT names modules as the loaded model does, which need not be how the checkpoint does."""
    return module.replace("language_model.model.", "model.language_model.").replace("backbone.", "model.")


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_5_wrapped", "qwen3_moe", "glm4_moe", "gemma3_wrapped", "nemotron_h"]
)
def test_an_adapter_equals_its_merged_copy(targets, tmp_path, family):
    adapter, merged = adapter_and_merged_copy(targets(family), tmp_path, in_memory_name)
    assert_computes_as(open_source(targets(family), adapter), merged)


@BOTH_PATHS
def test_over_an_fp8_base(targets, tmp_path, family):
    config = {"quantization_config": {"quant_method": "fp8"}}
    fp8, dequantised = fp8_copies(targets(family), tmp_path, (1, None), "weight_scale", config=config)
    adapter, merged = adapter_and_merged_copy(dequantised, tmp_path)
    assert_computes_as(open_source(fp8, adapter), merged)
    assert can_run_in_fp8(open_source(fp8)) == (family == "llama")
    assert not can_run_in_fp8(open_source(fp8, adapter))


@pytest.mark.parametrize(
    ("settings", "query_rank", "query_scale", "output_scale"),
    [
        ({"use_rslora": True}, 4, 4, 4),
        ({"rank_pattern": {"proj": 1, "q_proj": 16}, "alpha_pattern": {r"0\.self_attn\..*": 2}}, 16, 0.5, 0.5),
        ({"fan_in_fan_out": True}, 4, 2, 2),
    ],
)
def test_scales(target, tmp_path, settings, query_rank, query_scale, output_scale):
    query, query_product = lora_factors(QUERY, (64, 64), query_rank)
    output, output_product = lora_factors(OUTPUT, (64, 64))
    source = open_source(target, save_adapter(tmp_path, query | output, **settings))
    assert source.adapter.rank == query_rank
    for module, update in {QUERY: query_scale * query_product, OUTPUT: output_scale * output_product}.items():
        merged = Weights(source).read(f"{module}.weight", CPU, torch.float32)
        assert error(merged - read_tensors(target)[f"{module}.weight"], update) < 1e-5


def test_matrices_that_are_stored_transposed(tmp_path):
    config = transformers.GPT2Config(n_embd=64, n_layer=4, n_head=4, vocab_size=tiny.VOCABULARY)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    key = "transformer.h.0.attn.c_proj.weight"
    factors, product = lora_factors(key.removesuffix(".weight"), (64, 64))
    weight = read_tensors(tmp_path / "base")[key] + 2 * product.T
    adapter = save_adapter(tmp_path / "adapter", factors, fan_in_fan_out=True)
    merged = edited_copy(tmp_path / "base", tmp_path / "merged", {key: weight})
    assert_computes_as(open_source(tmp_path / "base", adapter), merged)


@BOTH_PATHS
@pytest.mark.parametrize("changed", ["embedding", "head", "saved modules"])
def test_a_tied_embedding_and_head_change_apart(targets, tmp_path, family, changed):
    table = read_tensors(targets(family))[f"{EMBEDDING}.weight"]
    merged = {"lm_head.weight": table}
    if changed == "embedding":
        a = 0.1 * torch.randn(4, len(table))
        b = 0.1 * torch.randn(64, 4)
        tensors = {f"{EMBEDDING}.lora_embedding_A": a, f"{EMBEDDING}.lora_embedding_B": b}
        tensors[f"{EMBEDDING}.base_layer.weight"] = 1.5 * table
        merged[f"{EMBEDDING}.weight"] = 1.5 * table + 2 * (b @ a).T
    elif changed == "head":
        tensors, product = lora_factors("lm_head", table.shape)
        merged["lm_head.weight"] = table + 2 * product
    else:
        tensors = {"lm_head.weight": torch.randn_like(table), "model.norm.weight": torch.randn(64)}
        merged = tensors
    copy = edited_copy(targets(family), tmp_path / "merged", merged, {"tie_word_embeddings": False})
    assert_computes_as(open_source(targets(family), save_adapter(tmp_path / "adapter", tensors)), copy)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("lora_bias", True),
        ("trainable_token_indices", [3]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("init_lora_weights", "pissa"),
        ("a_later_variant", True),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(target, tmp_path, key, value):
    with pytest.raises(InputError, match=f"has {key} = .*Merge"):
        open_source(target, save_adapter(tmp_path, {}, **{key: value}))


@BOTH_PATHS
@pytest.mark.parametrize(
    ("tensors", "match"),
    [
        ({}, "holds no tensors"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}, "without its other factor"),
        (lora_factors(QUERY, (64, 64), rank=2)[0], "gives rank 4"),
        (lora_factors(QUERY, (64, 32))[0], r"another base model: .*q_proj is \[64, 32\]"),
        (lora_factors("model.layers.4.self_attn.q_proj", (64, 64))[0], r"another base model: .*layers\.4"),
        ({"lm_head.weight": torch.ones(300, 64)}, "changes the vocab size"),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused_by_name(targets, tmp_path, family, tensors, match):
    with pytest.raises(InputError, match=match):
        check_checkpoint(open_source(targets(family), save_adapter(tmp_path, tensors)))


def test_other_refusals(target, tmp_path):
    adapter, _ = adapter_and_merged_copy(target, tmp_path)
    packed = edited_copy(target, tmp_path / "awq", config={"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(InputError, match="awq, into which its adapter cannot be merged"):
        check_checkpoint(open_source(packed, adapter))
    with pytest.raises(InputError, match="cannot be merged"):
        load_model(open_source(packed, adapter), CPU, torch.float32)
    with pytest.raises(InputError, match="is an adapter too"):
        open_source(adapter, adapter)
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        open_source(target, target)
    with pytest.raises(InputError, match="no valid r"):
        open_source(target, save_adapter(tmp_path / "odd", {}, r="four"))
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled"):
        check_checkpoint(open_source(target, adapter))


@pytest.mark.parametrize("base", [None, "/no/such/base"])
def test_an_adapter_as_the_target_needs_its_base(tmp_path, base):
    with pytest.raises(InputError, match=r"is a LoRA adapter.*--target BASE --adapter"):
        open_source(save_adapter(tmp_path, {}, base_model_name_or_path=base))


def test_an_adapter_as_the_target(target, tmp_path):
    adapter, merged = adapter_and_merged_copy(target, tmp_path)
    assert open_source(adapter).name == target
    shutil.copy(f"{target}/config.json", adapter)  # as some trainers do
    assert_computes_as(open_source(adapter), merged)


def test_an_adapter_on_the_hub(target, tmp_path, monkeypatch):
    adapter, merged = adapter_and_merged_copy(target, tmp_path)
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(repository, name, **options):
        if not (adapter / name).exists():
            response = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1"))
            raise RemoteEntryNotFoundError("no such file", response=response)
        return shutil.copy(adapter / name, cache)

    def download_all(repository, allow_patterns, **options):
        for pattern in allow_patterns:
            for path in adapter.glob(pattern):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_all)
    source = open_source("someone/adapter")
    assert not (cache / "adapter_model.safetensors").exists()
    assert_computes_as(source, merged)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_beside_the_weights_it_must_be_named(target, tmp_path, name):
    adapter, merged = adapter_and_merged_copy(target, tmp_path)
    folder = shutil.copytree(target, tmp_path / "copy")
    shutil.copy(adapter / name, folder)
    refusal = rf"LoRA adapter beside its weights \({name}\).*--adapter"
    with pytest.raises(InputError, match=refusal):
        load_target(open_source(folder), (0,), CPU, "fp32", BATCH)
    with pytest.raises(InputError, match=refusal):
        load_model(open_source(folder), CPU, torch.float32)
    assert open_source(folder).chat  # what needs no weights still works
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    assert_computes_as(open_source(folder, folder), merged)


@pytest.mark.parametrize(("base", "is_warned"), [("someone/Model-FP8", False), ("someone/Model-Instruct", True)])
def test_another_name_of_the_base_is_warned_of(target, tmp_path, caplog, base, is_warned):
    adapter = save_adapter(tmp_path / "adapter", {}, base_model_name_or_path=base)
    with caplog.at_level(logging.WARNING):
        check_servable(open_source(shutil.copytree(target, tmp_path / "model"), adapter), on_gpu=False)
    assert (f"was trained on {base}" in caplog.text) == is_warned


def test_its_own_tokenizer_and_template_come_first(target, tmp_path):
    adapter = save_adapter(tmp_path, {})
    assert open_source(target, adapter).chat.digest() == open_source(target).chat.digest()
    (adapter / "chat_template.jinja").write_text("Own " + tiny.TEMPLATE)
    assert open_source(target, adapter).tokenizer.chat_template == "Own " + tiny.TEMPLATE

    (adapter / "chat_template.jinja").unlink()
    tokenizer = tiny.make_tokenizer(template=None)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(adapter)
    source = open_source(target, adapter)
    assert source.stop_tokens == {258, 260}
    assert source.tokenizer.chat_template == tiny.TEMPLATE


def test_it_is_part_of_the_fingerprint(target, tmp_path):
    factors, _ = lora_factors(QUERY, (64, 64))
    adapter = save_adapter(tmp_path / "first", factors)
    plain = fingerprint(open_source(target))
    first = fingerprint(open_source(target, adapter))
    assert plain.count("-") == 1
    assert describe_difference(plain, first) == "another --adapter"
    assert format_1_fingerprint(open_source(target, adapter)) != format_1_fingerprint(open_source(target))

    same = save_adapter(tmp_path / "same", factors, lora_alpha=8.0, lora_dropout=0, base_model_name_or_path=target)
    assert fingerprint(open_source(same)) == first
    assert fingerprint(open_source(target, save_adapter(tmp_path / "alpha", factors, lora_alpha=9))) != first
    factors[f"{QUERY}.lora_B.weight"][0, 0] += 1
    assert fingerprint(open_source(target, save_adapter(tmp_path / "weights", factors))) != first
