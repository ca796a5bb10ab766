"""The printed serve commands, the table of families, and vLLM's counters."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from draftline.cli import main
from draftline.engine import families
from draftline.engine.metrics import parse_counters
from draftline.engine.serving import runnable, serve_commands
from draftline.formats import zlab
from tests.engine.models import QWEN_27B
from tests.engine.test_llama_server import write_gguf
from tests.helpers import CPU, make_drafter, make_spec

DRAFTER = Path("/runs/it's mine/drafter")


def value_of(flag, command):
    words = shlex.split(command)
    return words[words.index(flag) + 1]


@pytest.mark.parametrize("block_size", [2, 16, 256])
def test_a_step_has_room_for_every_sequence_and_its_drafts(block_size):
    """vLLM 0.26 takes all but one of each sequence's drafts out of the tokens of a step."""
    command = serve_commands("org/model", DRAFTER, block_size)["vLLM"]
    config = json.loads(value_of("--speculative-config", command))
    assert config == {"method": "dflash", "model": str(DRAFTER), "num_speculative_tokens": block_size - 1}
    num_sequences = int(value_of("--max-num-seqs", command))
    num_left = int(value_of("--max-num-batched-tokens", command)) - num_sequences * (block_size - 2)
    assert num_left >= num_sequences * block_size


def test_commands_load_the_target_as_it_needs():
    model = replace(QWEN_27B, trust_remote_code=True, dtype="float32")
    commands = serve_commands("TARGET", DRAFTER, 16, model)
    assert commands["vLLM"].startswith("vllm serve TARGET --dtype bfloat16 --trust-remote-code --language-model-only")
    assert value_of("--max-model-len", commands["vLLM"]) == "auto" and "--generation-config" not in commands["vLLM"]
    assert commands["SGLang"].endswith("--speculative-num-draft-tokens 16 --dtype bfloat16 --trust-remote-code")
    half = serve_commands("TARGET", DRAFTER, 16, replace(QWEN_27B, dtype="float16"))
    assert half["SGLang"].endswith("--dtype float16") and "--trust-remote-code" not in half["vLLM"]


def test_an_architecture_with_a_method_of_its_own():
    commands = serve_commands("TARGET", DRAFTER, 7, architecture="dspark", num_drafts=7)
    config = json.loads(value_of("--speculative-config", commands["vLLM"]))
    assert (config["method"], config["num_speculative_tokens"]) == ("dspark", 7)
    assert "DSPARK" in commands["SGLang"] and commands["llama.cpp"].endswith("draft-dspark --spec-draft-n-max 7")
    assert '"dflash"' in serve_commands("TARGET", DRAFTER, 8, architecture="dflash2")["vLLM"]


@pytest.mark.parametrize(
    ("model_type", "engines", "warning"),
    [
        ("llama", ["vLLM", "SGLang", "llama.cpp"], None),
        ("phi3", ["vLLM", "SGLang"], "Only vLLM and SGLang can"),
        ("granite", ["vLLM", "llama.cpp"], "0.26 cannot"),
        ("gemma3_text", [], "None of"),
        ("gemma", ["vLLM", "SGLang", "llama.cpp"], "unknown"),
    ],
)
def test_only_engines_that_can_draft_get_a_command(model_type, engines, warning):
    commands = serve_commands("TARGET", DRAFTER, 16, replace(QWEN_27B, model_type=model_type))
    assert list(commands) == ["vLLM", "SGLang", "llama.cpp"] and list(runnable(commands)) == engines
    found = families.serving_warning(model_type)
    assert found is None if warning is None else warning in found


def test_the_table_spells_families_as_transformers_does():
    listed = [name for row in families._TABLE for name in row.model_types.split()]
    assert len(listed) == len(set(listed)) and not [name for name in listed if name not in CONFIG_MAPPING]


def test_counters_are_summed_over_engines():
    counters = parse_counters(
        """\
# HELP vllm:spec_decode_num_drafts_total Number of spec decoding drafts.
vllm:spec_decode_num_drafts_total{engine="0",model_name="/a b/{c}"} 1e+06
vllm:spec_decode_num_drafts_total{engine="1",model_name="/a b/{c}"} 5.0
vllm:spec_decode_num_drafts_created{engine="0",model_name="/a b/{c}"} 1.7e+09
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",model_name="m",position="10"} 3.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="1",model_name="m",position="10"} 4.0
vllm:spec_decode_num_accepted_tokens_per_pos_created{engine="1",model_name="m",position="10"} 1.7e+09
vllm:inter_token_latency_seconds_bucket{engine="0",le="+Inf",model_name="m"} 8.0
vllm:inter_token_latency_seconds_count{engine="0",model_name="m"} 8.0
vllm:inter_token_latency_seconds_sum{engine="0",model_name="m"} 0.25
"""
    )
    assert counters == (8, 0.25, 1_000_005, {10: 7})


def test_llama_cpps_drafter_comes_from_our_own_export(tmp_path, target, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drafter = make_drafter(make_spec())
    zlab.export(drafter, tmp_path / "my drafter")
    convert, export, serve = serve_commands(target, tmp_path / "my drafter", 5)["llama.cpp"].splitlines()
    write_gguf(AutoModelForCausalLM.from_pretrained(target).requires_grad_(False), value_of("--outfile", convert))
    program, *arguments = shlex.split(export)
    assert program == "draftline" and main(arguments) == 0
    assert zlab.load(value_of("-md", serve), CPU, torch.float32).spec == drafter.spec
