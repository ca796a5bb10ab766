"""When copies of vLLM share a GPU, and what they are started with."""

from dataclasses import replace

import pytest
import torch

from draftline.api import regenerate
from draftline.config import RegenerateConfig
from draftline.generate import sharing
from draftline.generate import vllm as vllm_backend
from draftline.generate.cost import AnswerWork, vllm_seconds
from draftline.system.gpus import GPUS
from tests.engine.models import QWEN_27B, QWEN_30B_A3B
from tests.engine.stand_in import StandIn
from tests.generate.test_vllm import behaving, is_whole, last_value, write_prompts

H200 = GPUS["h200"]
SMOLLM2_360M = replace(
    QWEN_30B_A3B,
    num_weights=362_000_000,
    num_active_weights=362_000_000,
    num_embedding_weights=49_152 * 960,
    num_layers=32,
    hidden_size=960,
    vocab_size=49_152,
    kv_bytes_per_token=40 << 10,
    max_positions=8192,
)
WORK = AnswerWork(num_answers=30_000, prompt_tokens=100, answer_tokens=200)


def share(work=WORK, model=SMOLLM2_360M, device=H200, num_gpus=1, engine_arguments=()):
    return sharing.share_gpus(work, model, device, None, num_gpus, list(engine_arguments))


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(sharing, "count_cores", lambda: 64)


def test_a_small_target_gets_copies_that_fit_together_and_finish_sooner():
    found = share()
    assert (found.copies_per_gpu, found.cache_bytes) == (4, 512 * 300 * (40 << 10))
    setting = (WORK, SMOLLM2_360M, H200, None, 1, 1)
    assert vllm_seconds(*setting, found.max_sequences, found.copies_per_gpu) < vllm_seconds(*setting) / 3
    assert share(num_gpus=2).copies_per_gpu == 2
    assert share(WORK._replace(num_answers=1600)).copies_per_gpu == 3
    assert share(engine_arguments=["--max-num-seqs", "8"]).cache_bytes == 8192 * (40 << 10)  # the longest still fits


@pytest.mark.parametrize(
    "change",
    [
        {"model": QWEN_27B},
        {"model": replace(SMOLLM2_360M, num_weights=8 * 10**9, num_active_weights=8 * 10**9, hidden_size=4096)},
        {"device": replace(H200, memory=6 << 30)},
        {"num_gpus": 8},
        {"work": WORK._replace(num_answers=1000)},
        {"engine_arguments": ["--gpu_memory_utilization=0.5"]},
    ],
)
def test_one_copy_stays_where_more_would_not_help_or_fit(change):
    assert share(**change) is None


def test_each_copy_needs_cores(monkeypatch):
    monkeypatch.setattr(sharing, "count_cores", lambda: 8)
    assert share().copies_per_gpu == 2


def test_the_copies_start_on_one_gpu_with_fixed_caches(target, server, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_backend, "describe_device", lambda device: H200)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6")
    behaving(server)
    vllm = StandIn(tmp_path / "environment", server.url)
    options = {"engine": "vllm", "vllm": vllm.executable, "engine_args": "--max-num-seqs 4", "device": "cpu"}
    data = write_prompts(tmp_path, 8)
    result = regenerate(RegenerateConfig(target=target, data=data, out=tmp_path / "o", max_new_tokens=9, **options))
    assert is_whole(result.out, 8) and not vllm.survivors()
    assert [launch["environment"]["CUDA_VISIBLE_DEVICES"] for launch in vllm.launches()] == ["6", "6"]
    for launch in vllm.launches():
        assert int(last_value(launch["arguments"], "--kv-cache-memory-bytes")) > 0
        assert 0 < float(last_value(launch["arguments"], "--gpu-memory-utilization")) < 0.45
