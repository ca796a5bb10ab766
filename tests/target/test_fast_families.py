"""Experts, biases and sliding windows on the fast path, against transformers."""

import functools
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.errors import InputError, PreflightError
from draftline.kernels.delta import Bounds
from draftline.kernels.rows import quantise
from draftline.target.fast import experts
from draftline.target.fast.attention import causal_attention
from draftline.target.fast.features import FastTarget
from draftline.target.features import check_checkpoint, load_target, takes_fast_path
from draftline.target.preflight import relative_error
from tests import tiny
from tests.helpers import CPU, error, make_batch
from tests.target.checkpoints import edited_copy, open_source, read_tensors
from tests.target.test_features import alone, packed

TAPS = (0, 1)
BATCH = make_batch((40, 3, 1, 29), 80, 0)
PROBE = make_batch((20, 5, 9), 40, 0, seed=1)

SHAPE = tiny.SHAPE | {"num_hidden_layers": 3}
WITHOUT_HEAD_DIM = {key: value for key, value in SHAPE.items() if key != "head_dim"}
SLIDING = {"use_sliding_window": True, "sliding_window": 7}
QWEN3_5_MOE = tiny.FAMILIES["qwen3_5_moe"][2] | {"shared_expert_intermediate_size": 48}
MODELS = {
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Config", WITHOUT_HEAD_DIM | SLIDING | {"max_window_layers": 1}),
    "mistral": ("MistralForCausalLM", "MistralConfig", SHAPE | {"sliding_window": 7}),
    "ministral": ("MinistralForCausalLM", "MinistralConfig", tiny.SHAPE | tiny.WINDOW),
    "llama with biases": ("LlamaForCausalLM", "LlamaConfig", SHAPE | {"attention_bias": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "Qwen3MoeConfig", SHAPE | tiny.EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe with a dense layer": (
        "Qwen3MoeForCausalLM",
        "Qwen3MoeConfig",
        WITHOUT_HEAD_DIM | tiny.EXPERTS | SLIDING | {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeConfig",
        {"text_config": QWEN3_5_MOE, "vision_config": tiny.VISION},
    ),
}
DEVICES = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A function from a name in `MODELS` to the folder of that model."""

    @functools.cache
    def save(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny.MORE_FAMILIES, name, MODELS[name])
            return tiny.save_target(tmp_path_factory.mktemp("model"), name)

    return save


def load(folder, device=CPU, precision="fp32"):
    target = load_target(open_source(folder), TAPS, device, precision, PROBE)
    assert isinstance(target, FastTarget)
    return target


def features(target):
    return packed(target, target.embedding.device, BATCH)


@functools.cache
def plain_features(folder, kind="cpu"):
    return alone(folder, torch.device(kind), BATCH, TAPS)


@DEVICES
@pytest.mark.parametrize("name", MODELS)
def test_features_equal_those_of_transformers(models, name, kind):
    found = features(load(models(name), torch.device(kind)))
    assert error(found, plain_features(models(name), kind)) < (1e-5 if kind == "cpu" else 2e-3)


@DEVICES
@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize(("precision", "min_error", "max_error"), [("bf16", 1e-4, 0.06), ("fp8", 0.02, 0.3)])
def test_low_precision(models, name, kind, precision, min_error, max_error):
    found = features(load(models(name), torch.device(kind), precision))
    assert min_error < error(found, plain_features(models(name), kind)) < max_error


def test_a_window_holds_the_last_keys_of_the_document(device):
    """With equal scores, attention gives the mean of the values that a row sees."""
    bounds = torch.tensor([0, 45, 47, 57])
    positions = torch.cat([torch.arange(length) for length in (45, 2, 10)])
    values = torch.randn(57, 1, 16, device=device)
    attend = causal_attention(positions.to(device), Bounds(bounds, bounds.to(device)), window=7)
    found = attend(torch.zeros_like(values), values, values)
    wanted = [values[row - min(position, 6) : row + 1].mean(0) for row, position in enumerate(positions.tolist())]
    assert error(found, torch.stack(wanted)) < 1e-5


def test_experts_that_are_stored_stacked(models, tmp_path):
    stored = read_tensors(models("qwen3_moe"))
    changes = {key: None for key in stored if ".experts." in key}
    for name, parameter in AutoModelForCausalLM.from_pretrained(models("qwen3_moe")).state_dict().items():
        if ".experts." in name:
            changes[name] = parameter
    stacked = edited_copy(models("qwen3_moe"), tmp_path / "stacked", changes)
    assert read_tensors(stacked)["model.layers.0.mlp.experts.down_proj"].ndim == 3
    assert error(features(load(stacked)), plain_features(models("qwen3_moe"))) < 1e-5


@pytest.mark.parametrize(
    ("expert", "weight", "match"),
    [
        (3, None, r"lacks weights: .*experts\.3\.up_proj"),
        (3, torch.ones(16, 64), r"other shapes .*experts\.3\.up_proj"),
        (4, torch.ones(32, 64), r"would ignore: .*experts\.4\.up_proj"),
    ],
)
def test_an_expert_that_does_not_fit_is_refused_by_name(models, tmp_path, expert, weight, match):
    tensors = {f"model.layers.1.mlp.experts.{expert}.up_proj.weight": weight}
    with pytest.raises(InputError, match=match):
        check_checkpoint(open_source(edited_copy(models("qwen3_moe"), tmp_path / "copy", tensors)))


@pytest.mark.parametrize(
    ("name", "config"), [("qwen3_moe", {"moe_intermediate_size": 36}), ("llama with biases", {"mlp_bias": True})]
)
def test_what_the_kernels_cannot_do_is_left_to_transformers(models, tmp_path, name, config):
    assert not takes_fast_path(open_source(edited_copy(models(name), tmp_path / "copy", config=config)))


def test_the_router_is_not_quantised(models):
    """FP8 rows or weights would give some of these tokens other experts."""
    rows = torch.randn(2000, 64).bfloat16()
    chosen = []
    for precision in ("bf16", "fp8"):
        feed_forward = load(models("qwen3_moe"), precision=precision).layers[0].feed_forward
        with mock.patch.object(experts, "group_by_expert", wraps=experts.group_by_expert) as spy:
            feed_forward(quantise(rows, feed_forward.fp8), torch.bfloat16)
        chosen.append(spy.call_args.args[0].experts)
    assert torch.equal(*chosen)


class TestPreflightWithExperts:
    def test_near_ties_that_go_the_other_way_pass(self, models, tmp_path, monkeypatch):
        """The last two experts get almost the same router row, and our side takes each one's logit for the other's."""
        tied = {}
        for key, router in read_tensors(models("qwen3_moe")).items():
            if key.endswith("mlp.gate.weight"):
                tied[key] = torch.cat([router[:3], router[2:3] * (1 + 1e-5)])
        folder = edited_copy(models("qwen3_moe"), tmp_path / "tied", tied)
        sound = experts.choose_experts
        monkeypatch.setattr(experts, "choose_experts", lambda logits, *rest: sound(logits[:, [0, 1, 3, 2]], *rest))
        assert error(features(load(folder)), plain_features(folder)) > 0.02

    def test_weights_that_are_not_renormalised_fail(self, models, monkeypatch):
        sound = experts.choose_experts
        monkeypatch.setattr(experts, "choose_experts", lambda logits, top_k, _: sound(logits, top_k, False))
        with pytest.raises(PreflightError, match="each fused layer equals the plain one"):
            load(models("qwen3_moe"))

    def test_one_spoilt_row_of_features_fails(self, models, monkeypatch):
        sound = FastTarget.write_features

        def write_features(self, batch, out):
            sound(self, batch, out)
            out[7] *= 0.9

        monkeypatch.setattr(FastTarget, "write_features", write_features)
        with pytest.raises(PreflightError, match="tapped layers' outputs"):
            load(models("qwen3_moe"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_graph_of_experts_follows_each_batchs_routing(models, precision, monkeypatch):
    """A capture would fail if the host waited for the device."""
    target = load(models("qwen3_moe"), torch.device("cuda"), precision)
    out = torch.empty(80, 128, device="cuda", dtype=torch.bfloat16)
    target.write_features(make_batch((80,), 80, 0, seed=2), out)
    target.write_features(BATCH, out)
    assert (out.data_ptr(), 80) in target._graphs
    monkeypatch.setattr(target, "_wants_graph", lambda out: False)
    row_errors = relative_error(out[: BATCH.num_tokens].cpu(), features(target))
    assert row_errors.median() < 0.01
