"""The forecast of answering, against rates measured on an H200 with 192 sequences of about 330 tokens."""

import math

import pytest

from draftline.generate.cost import AnswerWork, builtin_cost, builtin_seconds, vllm_cost, vllm_seconds
from draftline.system.gpus import GPUS
from tests.engine.models import QWEN_27B, QWEN_30B_A3B, SMOLLM2_135M

H200 = GPUS["h200"]
WORK = AnswerWork(num_answers=100_000, prompt_tokens=200, answer_tokens=500)


@pytest.mark.parametrize(("model", "in_vllm", "built_in"), [(QWEN_27B, 5652, 333), (QWEN_30B_A3B, 16046, 247)])
def test_decoding_rates_are_near_the_measured_ones(model, in_vllm, built_in):
    assert 192 / vllm_cost(model, H200, "fp8").step_seconds(192, 330) == pytest.approx(in_vllm, rel=0.15)
    assert 192 / builtin_cost(model, H200, "fp8").step_seconds(192, 330) == pytest.approx(built_in, rel=0.15)


@pytest.mark.parametrize(("model", "measured"), [(QWEN_27B, 16_600), (QWEN_30B_A3B, 67_000)])
def test_prefill_rates_are_near_the_measured_ones(model, measured):
    assert 1 / vllm_cost(model, H200, "fp8").prefill_seconds(1) == pytest.approx(measured, rel=0.25)


def test_the_graphed_writer_is_near_its_measured_time():
    work = AnswerWork(num_answers=1024, prompt_tokens=85, answer_tokens=257, longest_answer=512)
    assert builtin_seconds(work, SMOLLM2_135M, H200, None) == pytest.approx(7.65, rel=0.15)


@pytest.mark.parametrize("seconds", [vllm_seconds, builtin_seconds])
def test_copies_share_the_work(seconds):
    assert seconds(WORK, QWEN_27B, H200, None, 1) / seconds(WORK, QWEN_27B, H200, None, 4) == pytest.approx(4, rel=0.05)


def test_only_an_engine_can_split_a_target_over_gpus():
    assert math.isinf(builtin_seconds(WORK, QWEN_27B, GPUS["4090"], None, 8))
    assert math.isfinite(vllm_seconds(WORK, QWEN_27B, GPUS["4090"], None, 8))
