"""Decoding on fixed shapes. On a CPU the same steps run without their graph."""

import pytest
import torch

from draftline.config import TargetOptions
from draftline.generate import graphed
from draftline.generate.attention import use_grouped_attention
from draftline.generate.decoding import Answerer
from draftline.target.hf.model import load_model
from draftline.target.source import Source

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = [list(range(n, 3 * n)) for n in range(1, 8)]
LIMITS = [14, 1, 4, 11, 14, 2, 3]
STOP_TOKENS = range(256, 272)


def load(folder, device="cpu"):
    model = load_model(Source.open(TargetOptions(target=folder)), torch.device(device), torch.float32)
    use_grouped_attention(model)
    return model


def answer(model, is_graphed, temperature=0):
    answerer = Answerer(model, STOP_TOKENS, temperature)
    answerer.is_graphed = is_graphed
    return answerer.answer(PROMPTS, LIMITS)


@pytest.fixture(autouse=True)
def short_graphs(monkeypatch):
    monkeypatch.setattr(graphed, "_STEPS_PER_GRAPH", 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "temperature"), [("llama", 0.1), ("qwen3", 0), ("qwen3", 1)])
def test_the_answers_are_those_of_generate(targets, device, family, temperature):
    model = load(targets(family), device)
    for layer in model.model.layers:  # or the context would hardly count
        layer.self_attn.o_proj.weight.data *= 30
    assert graphed.can_be_graphed(model)
    expected = answer(model, False, temperature)
    assert max(map(len, expected)) > 9
    assert answer(model, True, temperature) == expected


def test_finished_rows_and_their_padding_leave_the_cache(target):
    model = load(target)
    shapes = []
    model.register_forward_pre_hook(
        lambda module, arguments: shapes.append((len(arguments[0]), arguments[1].shape[-1]))
    )
    answerer = Answerer(model, {258}, 0)
    answerer.is_graphed = True
    assert list(map(len, answerer.answer([[1] * 9, [2] * 2, [3] * 5], [2, 8, 1]))) == [2, 8, 1]
    assert shapes == [(3, 9)] + [(2, 9 + 4)] * 4 + [(1, 6 + 3)] * 3


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gemma3"])
def test_other_families_are_left_to_generate(targets, family):
    assert not graphed.can_be_graphed(load(targets(family)))


def test_a_sliding_window_is_left_to_generate(targets):
    model = load(targets("qwen3"))
    model.config.sliding_window = 8
    assert not graphed.can_be_graphed(model)
