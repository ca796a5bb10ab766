"""A target's adapter reaches vLLM, someone's server and the printed commands, or is refused with its cause."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftline.api import evaluate, plan, regenerate, train
from draftline.config import EvalConfig, PlanConfig, RegenerateConfig, TrainConfig
from draftline.engine.listing import find_adapter_model
from draftline.engine.lora import ServedAdapter
from draftline.engine.serving import runnable, serve_commands
from draftline.engine.vllm_arguments import model_arguments
from draftline.errors import InputError
from draftline.forecast.precision import with_hardware_defaults
from draftline.generate import backend
from draftline.generate.cost import builtin_cache_room
from draftline.generate.local import LocalBackend
from draftline.report.card import model_card
from draftline.report.run import read_run
from draftline.report.served import find_run_drafters
from draftline.report.serving import eval_command
from draftline.run.folder import RunFolder
from draftline.system.gpus import GPUS
from draftline.target.serving import describe_served_model
from tests import tiny
from tests.engine.models import QWEN_27B
from tests.engine.stand_in import StandIn
from tests.evaluate.simulated_vllm import SimulatedVllm
from tests.helpers import SMALL_RUN
from tests.mock_server import completion, token_completion
from tests.target.checkpoints import edited_copy, lora_factors, open_source, save_adapter

QUERY = "model.layers.0.self_attn.q_proj"
STOP = 258


def factors(module=QUERY):
    return lora_factors(module, (64, 64))[0]


@pytest.fixture(scope="module")
def adapter(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret") / "tuned"
    return save_adapter(folder, factors(), base_model_name_or_path=str(target))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", [{"prompt": "a"}, {"prompt": "b"}])


@pytest.fixture
def config(target, adapter, prompts, tmp_path):
    out = tmp_path / "out.jsonl"
    return RegenerateConfig(target=target, adapter=adapter, data=prompts, out=out, device="cpu", max_new_tokens=4)


@pytest.fixture
def vllm(tmp_path, server):
    server.behave = lambda handler, prompt, attempt: handler.reply(200, token_completion([70, STOP]))
    return StandIn(tmp_path / "environment", server.url)


def lora_flags(adapter):
    return f"--enable-lora --lora-modules adapter={adapter} --max-lora-rank 8 --lora-target-modules q_proj"


def test_our_own_vllm_loads_the_adapter_and_every_request_names_it(config, adapter, vllm, server):
    regenerate(replace(config, target=adapter, adapter=None, engine="vllm", vllm=vllm.executable))
    (launch,) = vllm.launches()
    assert lora_flags(adapter) in " ".join(launch["arguments"])
    assert [body["model"] for body in server.bodies] == ["adapter", "adapter"]


def test_what_vllm_would_drop_is_refused_or_left_to_the_builtin_writer(config, vllm, tmp_path, monkeypatch, caplog):
    config = replace(config, engine="vllm", vllm=vllm.executable)
    with pytest.raises(InputError, match="only in 16 bits"):
        regenerate(replace(config, target_precision="fp32"))
    foreign = save_adapter(tmp_path / "foreign", factors("model.layers.90.self_attn.q_proj"))
    with pytest.raises(InputError, match="for another base model"):
        regenerate(replace(config, adapter=foreign))
    config = replace(config, adapter=save_adapter(tmp_path / "patterned", factors(), alpha_pattern={"q_proj": 2}))
    with pytest.raises(InputError, match=r"alpha_pattern, which vLLM ignores\. Merge the adapter"):
        regenerate(config)

    class OnGpu(LocalBackend):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.runs_on_cpu = False

    monkeypatch.setattr(backend, "LocalBackend", OnGpu)
    assert len(regenerate(replace(config, engine="auto")).out.read_text().splitlines()) == 2
    assert "alpha_pattern" in caplog.text and "built-in writer takes over" in caplog.text
    assert not vllm.launches()


@pytest.mark.parametrize(
    ("family", "tensors", "settings", "cause"),
    [
        ("llama", factors(), {"use_rslora": True, "bias": "none"}, None),
        ("llama", factors(), {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("llama", factors(), {"bias": "all"}, "biases"),
        ("llama", factors(), {"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ("llama", factors(), {"r": 513}, "rank 513"),
        ("llama", factors("lm_head"), {}, "embedding or the head"),
        ("llama", {"model.embed_tokens.lora_embedding_A": torch.ones(4, 272)}, {}, "embedding or the head"),
        ("llama", {"model.norm.weight": torch.ones(64)}, {}, "whole tensor"),
        ("llama", factors("layers.0.self_attn.q_proj"), {}, "another model class"),
        ("llama", factors("model.layers.0.self_attn.kv_b_proj"), {}, "kv_b_proj"),
        ("llama", factors("model.layers.0.mlp.experts.0.up_proj"), {}, "routed experts"),
        ("qwen3_5_wrapped", factors(), {}, "another model class"),
        ("qwen3_5_wrapped", factors("model.language_model.layers.0.mlp.gate_proj"), {}, None),
        ("qwen3_5_wrapped", factors("model.visual.blocks.0.attn.qkv"), {}, "only the language model"),
    ],
)
def test_each_obstacle_is_named(targets, tmp_path, family, tensors, settings, cause):
    model = describe_served_model(open_source(targets(family), save_adapter(tmp_path, tensors, **settings)))
    if cause is None:
        assert "--enable-lora" in model_arguments(model, None)
        return
    with pytest.raises(InputError, match=cause):
        model_arguments(model, None)
    lines = runnable(serve_commands("BASE", Path("DRAFTER"), 8, model))["vLLM"].splitlines()
    assert cause in lines[0] and "merge the adapter" in lines[1] and lines[2].startswith("vllm serve MERGED ")


def test_ranks_are_rounded_up_and_an_awkward_path_goes_as_json():
    _, _, module, _, rank = ServedAdapter(name="/runs/lr=0.1", rank=257, modules=()).arguments()
    assert (json.loads(module), rank) == ({"name": "adapter", "path": "/runs/lr=0.1"}, "320")
    assert ServedAdapter(name="org/tuned", rank=16, modules=()).arguments()[-1] == "16"


def test_the_adapters_template_or_tokenizer_is_served(target, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "own")

    def command():
        return serve_commands("BASE", Path("DRAFTER"), 8, describe_served_model(open_source(target, folder)))["vLLM"]

    assert "--chat-template" not in command() and "--tokenizer" not in command()
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert f"--chat-template {folder}/chat_template.jinja " in command()
    shutil.copy(Path(target, "tokenizer.json"), folder)
    assert f"--tokenizer {folder} " in command()


def test_a_run_prints_its_adapter_and_is_measured_with_it(target, adapter, prompts, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": f"{n}", "response": "one two"} for n in range(40)])
    with SimulatedVllm(tmp_path / "vllm", [70, 71, 72, STOP], [1]) as vllm:
        options = {"target": adapter, "data": data, "out": tmp_path / "run", "vllm": vllm.stand_in.executable}
        trained = train(TrainConfig(**SMALL_RUN | options | {"steps": 2}))
        given = {"drafter": trained.drafter, "engine": "vllm", "vllm": options["vllm"], "concurrency": [1]}
        result = evaluate(EvalConfig(target=target, adapter=adapter, prompts=prompts, device="cpu", **given))
        vllm.shutdown()
    assert [lora_flags(adapter) in " ".join(launch["arguments"]) for launch in vllm.stand_in.launches()] == [True] * 3
    assert {body.get("model") for bodies in vllm.bodies.values() for body in bodies} == {"adapter"}

    for command in (trained.serve_commands["vLLM"], result.engine.trials[1].command):
        assert lora_flags(adapter) in " ".join(shlex.split(command, comments=True))
        assert '"model": "adapter"' in command
    for engine in ("SGLang", "llama.cpp"):
        advice, command = trained.serve_commands[engine].split("\n", 1)
        assert f"merge the adapter {adapter}" in advice and " MERGED " in command and str(target) not in command
    assert lora_flags(adapter) in trained.report.read_text()

    assert find_run_drafters(EvalConfig(target=adapter, prompts=prompts, **given))
    assert not find_run_drafters(EvalConfig(target=target, prompts=prompts, **given))
    run = read_run(RunFolder(tmp_path / "run"))
    assert f"--adapter {adapter} " in eval_command(run)
    assert lora_flags("ADAPTER") in model_card(run) and "secret" not in model_card(run)
    card = model_card(replace(run, served_model=None))  # the target can no longer be opened
    assert "vllm serve MERGED" in card and "secret" not in card


def test_a_server_must_have_the_adapter(config, target, adapter, server, tmp_path):
    config = replace(config, server=server.url)
    server.models = [{"id": "base", "root": str(target), "max_model_len": 40}]
    with pytest.raises(InputError, match=r"it lists base\..*--server-model"):
        regenerate(config)
    server.models.append({"id": "sql", "root": str(adapter), "parent": "base"})
    with pytest.raises(InputError, match="is the base model"):
        regenerate(replace(config, server_model="base"))
    regenerate(replace(config, max_new_tokens=100))
    assert [(body["model"], body["max_tokens"] < 40) for body in server.bodies] == [("sql", True)] * 2

    # The same name, but other weights.
    other = save_adapter(tmp_path / "tuned", {key: 2 * factor for key, factor in factors().items()})
    for changed in (other, None):
        with pytest.raises(InputError, match="--out"):
            regenerate(replace(config, max_new_tokens=100, adapter=changed, server_model="sql"))
    server.models = [{"id": "merged"}]
    regenerate(replace(config, server_model="merged", out=tmp_path / "merged.jsonl"))
    assert server.bodies[-1]["model"] == "merged"


def test_an_adapter_is_told_by_name_root_or_parent(adapter, tmp_path, caplog):
    def find(**entries):
        children = {name: {"root": root, "parent": "base"} for name, root in entries.items()}
        return find_adapter_model({"base": {"root": "org/base"}} | children, str(adapter), "org/base", "URL", "")

    assert find(one="/mounted/one", tuned="/mounted/two") == "tuned"
    assert find(one="/mounted/one", two="/mounted/tuned") == "two"
    assert find(tuned="/mounted/tuned", two=str(adapter)) == "two"
    assert not caplog.text
    assert find(one="/mounted/one") == "one" and "is taken for" in caplog.text
    for entries in ({"one": "/mounted/one", "two": "/mounted/two"}, {"tuned": str(tmp_path)}):
        with pytest.raises(InputError, match="No model at URL"):
            find(**entries)


@pytest.mark.parametrize("is_given_as_target", [False, True])
def test_eval_asks_servers_for_the_adapter(adapter, prompts, server, is_given_as_target):
    reply = completion("a") | {"usage": {"completion_tokens": 1}}
    server.behave = lambda handler, prompt, attempt: handler.reply(200, reply)
    config = EvalConfig(target=adapter, prompts=prompts, server=server.url, baseline_server=server.url, concurrency=[1])
    if not is_given_as_target:
        config = replace(config, target="served", adapter=adapter)
    with pytest.raises(InputError, match="it lists served"):
        evaluate(config)
    server.models.append({"id": "sql", "root": str(adapter), "parent": "served"})
    evaluate(config)
    assert {body["model"] for body in server.bodies} == {"sql"}


def test_fp8_is_refused_for_an_adapter_over_an_fp8_base(target, adapter, tmp_path):
    base = edited_copy(target, tmp_path / "fp8", config={"quantization_config": {"quant_method": "fp8"}})
    config = TrainConfig(target=base, data="data.jsonl", out="run", target_precision="fp8", attention="sdpa")
    with pytest.raises(InputError, match=r"would round the adapter .* away"):
        with_hardware_defaults(config, open_source(base, adapter), GPUS["h100"])


def test_fp8_is_no_remedy_for_an_adapter_over_an_fp8_base(target, adapter, tmp_path):
    wide = {"quantization_config": {"quant_method": "fp8"}, "intermediate_size": 1 << 27}
    base = edited_copy(target, tmp_path / "wide", config=wide)
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": f"{n}", "response": "one two"} for n in range(40)])
    config = PlanConfig(target=base, data=data, card="h100", gpus=1, target_precision="bf16")
    assert "--target-precision fp8" in plan(config).notes[0]
    note = plan(replace(config, adapter=adapter)).notes[0]
    assert "does not fit" in note and "--target-precision fp8" not in note


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_are_priced_at_their_size(target, tmp_path, bits):
    settings = {"quantization_config": {"quant_method": "gptq", "bits": bits, "group_size": 32}}
    model = describe_served_model(open_source(edited_copy(target, tmp_path / "gptq", config=settings)))
    num_plain = model.num_embedding_weights + (2 * model.num_layers + 1) * model.hidden_size  # with the norms
    bits_per_weight = bits + (16 + bits) / 32
    assert model.weight_bytes(None) == (model.num_weights - num_plain) * bits_per_weight / 8 + 2 * num_plain


def test_the_builtin_writer_holds_mxfp4_at_16_bits():
    packed = replace(QWEN_27B, quantisation="mxfp4", quantised_bytes=15 << 30)
    assert builtin_cache_room(packed, GPUS["h100"], None) == builtin_cache_room(QWEN_27B, GPUS["h100"], None)
