"""A target's description for an engine, and the flags and sizes that follow from it."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.config import TargetOptions
from draftline.engine.vllm_arguments import (
    gpu_sets,
    gpus_per_copy,
    model_arguments,
    round_to_graph_size,
    sequences_that_fit,
)
from draftline.errors import InputError
from draftline.system.gpus import GPUS
from draftline.target.serving import describe_served_model
from draftline.target.source import Source
from tests.engine.models import QWEN_27B


def describe(folder):
    return describe_served_model(Source.open(TargetOptions(target=folder)))


def test_the_description_counts_what_the_real_model_holds_and_caches(targets):
    folder = targets("qwen3_5_wrapped")
    served = describe(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    cache = model(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values
    attention = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert served.num_weights == served.num_active_weights == model.num_parameters()
    assert 5 * served.kv_bytes_per_token == sum(layer.keys.nbytes + layer.values.nbytes for layer in attention)
    assert served.state_bytes_per_sequence == 2 * (4 * 16 * 16) * 4
    assert served.has_vision_tower and served.num_recurrent_layers == 2 and not served.has_mtp_head


def test_idle_experts_are_not_active_and_a_tied_head_counts_once(targets):
    experts = describe(targets("qwen3_moe"))
    assert experts.num_weights - experts.num_active_weights == 4 * 2 * (3 * 64 * 32)
    assert experts.num_embedding_weights == 2 * describe(targets("llama")).num_embedding_weights == 2 * 272 * 64


def test_flags_follow_the_model_and_the_precision():
    assert " ".join(model_arguments(QWEN_27B, "fp8", 2)) == (
        "qwen --dtype bfloat16 --quantization fp8_per_channel --language-model-only --tensor-parallel-size 2 "
        "--generation-config vllm"
    )
    quantised = replace(QWEN_27B, quantisation="fp8", has_vision_tower=False, trust_remote_code=True)
    assert " ".join(model_arguments(quantised, "fp8")) == (
        "qwen --dtype bfloat16 --trust-remote-code --generation-config vllm"
    )
    assert "--dtype" not in model_arguments(QWEN_27B, None)


@pytest.mark.parametrize(("gpu", "precision", "expected"), [("h100", "fp8", 1), ("l40s", None, 2), ("4090", None, 4)])
def test_a_copy_takes_the_fewest_gpus_that_hold_it(gpu, precision, expected):
    assert gpus_per_copy(QWEN_27B, GPUS[gpu], precision, 8) == expected


def test_gpus_are_shared_out_by_their_visible_names(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 5,GPU-a,1,0")
    assert gpu_sets(5, 2) == [["7", "5"], ["GPU-a", "1"]]
    with pytest.raises(InputError, match=r"--tensor-parallel 3 .* Choose from 1, 2, 4\."):
        gpus_per_copy(QWEN_27B, GPUS["h100"], None, 5, given=3)


def test_recurrent_state_bounds_the_sequences_and_drafted_tokens_multiply_it():
    alone = sequences_that_fit(QWEN_27B, GPUS["h100"], "fp8", num_tokens=0)
    assert 0.4 < alone * QWEN_27B.state_bytes_per_sequence / GPUS["h100"].memory < 0.55
    assert sequences_that_fit(QWEN_27B, GPUS["h100"], "fp8", num_tokens=0, num_draft_tokens=15) == alone // 16


def test_a_limit_on_sequences_is_rounded_down_to_a_batch_with_a_cuda_graph():
    limits = [1, 3, 7, 8, 74, 255, 270, 272]
    assert [round_to_graph_size(limit) for limit in limits] == [1, 2, 4, 8, 72, 248, 256, 272]
