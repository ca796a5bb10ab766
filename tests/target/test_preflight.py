"""The target's own loss, and faults that FP8's rounding could hide."""

import logging
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.errors import PreflightError
from draftline.target.fast import layers
from draftline.target.fast.features import FastTarget
from draftline.target.features import load_target
from draftline.target.preflight import probe_batch, probe_with_sample
from draftline.target.weights import Weights
from tests import tiny
from tests.helpers import CPU, make_batch
from tests.target.checkpoints import open_source

PROBE = make_batch((20, 5, 9), 40, 0, seed=1)


class OneDocument:
    """Stands in for a document store."""

    def __init__(self, prompt, answer):
        self.all_tokens = np.array([*prompt, *answer])
        self.is_answer = np.arange(len(self.all_tokens)) >= len(prompt)

    def __len__(self):
        return 1

    def tokens(self, number):
        return self.all_tokens

    def supervised(self, number):
        return self.is_answer


def test_the_probe_reaches_the_answer_after_a_long_prompt():
    probe = probe_batch(OneDocument(range(3000), range(3000, 4000)))
    assert probe.tokens[: probe.bounds[1]].tolist() == [*range(4), *range(2948, 3056)]
    assert (probe.supervised == (probe.tokens >= 3000)).all()
    assert len(probe.tokens) < 200


@pytest.fixture(scope="module")
def smollm2():
    source = open_source(tiny.SMOLLM2)
    question = {"role": "user", "content": "What is the capital of France?"}
    prompt = source.tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    answer = source.tokenizer.encode("The capital of France is Paris, which lies on the river Seine.")
    return source, probe_batch(OneDocument(prompt, answer))


class TestOwnLoss:
    @pytest.fixture
    def report(self, caplog, monkeypatch):
        """Loads a target, and gives the loss that it printed and its warnings."""
        monkeypatch.setattr(logging.getLogger("draftline"), "propagate", True)
        caplog.set_level(logging.INFO, "draftline")

        def run(source, probe):
            load_target(source, (1,), CPU, "fp32", probe, report_loss=True)
            (loss,) = re.findall(r"next-token loss (\S+) on", caplog.text)
            return float(loss), [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

        return run

    def test_a_sound_model_gets_no_warning(self, report, smollm2):
        loss, warnings = report(*smollm2)
        assert 0.1 < loss < 3
        assert not warnings

    def test_lost_scales_get_a_warning(self, report, smollm2, monkeypatch):
        sound = Weights.read

        def without_scale(self, name, device, dtype):
            weight = sound(self, name, device, dtype)
            if name.endswith("proj.weight"):
                return weight * (448 / weight.abs().max())
            return weight

        monkeypatch.setattr(Weights, "read", without_scale)
        loss, (warning,) = report(*smollm2)
        assert loss > 9
        assert "CANNOT PREDICT" in warning

    def test_a_random_model_loads_with_a_warning_and_its_true_loss(self, report, targets):
        model = AutoModelForCausalLM.from_pretrained(targets("gemma2"))
        total = 0.0
        for start, end in PROBE.extents():
            tokens = torch.tensor(PROBE.tokens[None, start:end])
            is_answer = torch.tensor(PROBE.supervised[None, start:end])
            total += model(tokens, labels=tokens.where(is_answer, -100)).loss.item() * is_answer.sum().item()
        loss, (warning,) = report(open_source(targets("gemma2")), PROBE)
        assert loss == pytest.approx(total / PROBE.supervised.sum(), abs=0.006)
        assert "CANNOT PREDICT" in warning


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return open_source(tiny.save_target(folder, "llama", num_hidden_layers=24, initializer_range=0.2))


class TestInFp8:
    """On a model so deep that rounding alone takes its last tap far from the true features."""

    TAPS = (1, 21, 22)

    def load(self, source):
        return load_target(source, self.TAPS, CPU, "fp8", PROBE)

    def test_rounding_alone_passes(self, source, caplog, monkeypatch):
        monkeypatch.setattr(logging.getLogger("draftline"), "propagate", True)
        self.load(source)
        (drift,) = re.findall(r"features are (\d+)% off", caplog.text)
        assert int(drift) > 50

    @pytest.mark.parametrize(
        "spoil",
        [
            pytest.param(lambda out: out[:, 64:].copy_(out[:, 64:].roll(64, 1)), id="last taps swapped"),
            pytest.param(lambda out: out.mul_(0.5), id="all halved"),
            pytest.param(lambda out: out[:, 128:].mul_(0.5), id="last tap halved"),
            pytest.param(lambda out: out[::2].zero_(), id="every other row zero"),
            pytest.param(lambda out: out[7, 128:].zero_(), id="one row of the last tap zero"),
        ],
    )
    def test_spoilt_features_fail(self, source, monkeypatch, spoil):
        sound = FastTarget.write_features

        def write_features(self, batch, out):
            sound(self, batch, out)
            spoil(out)

        monkeypatch.setattr(FastTarget, "write_features", write_features)
        with pytest.raises(PreflightError, match=r"packed features equal plain ones|tapped layers' outputs"):
            self.load(source)

    def test_a_layer_that_drops_its_predecessors_update_fails(self, source, monkeypatch):
        sound = layers.FusedLayer.__call__
        monkeypatch.setattr(
            layers.FusedLayer, "__call__", lambda self, hidden, update, *rest: sound(self, hidden, None, *rest)
        )
        with pytest.raises(PreflightError, match="each fused layer equals the plain one"):
            self.load(source)


class Store:
    """Stands in for a store of documents with these prompt lengths. A token is its position, and answers are long."""

    def __init__(self, prompt_lengths):
        self.prompt_lengths = prompt_lengths

    def __len__(self):
        return len(self.prompt_lengths)

    def tokens(self, number):
        return np.arange(self.prompt_lengths[number] + 500)

    def supervised(self, number):
        return self.tokens(number) >= self.prompt_lengths[number]


def test_authorship_is_judged_only_on_answers_with_their_whole_prompts():
    probe = probe_with_sample(Store([3000] * 20 + [100] * 6))
    assert probe.tokens[probe.supervised].tolist() == list(range(100, 148)) * 6
    assert (probe.tokens == probe.positions)[probe.supervised].all()
    assert probe_with_sample(Store([3000] * 20 + [100] * 5)) is None
