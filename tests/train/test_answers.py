"""`--answers`, and the warning about answers that the target did not write, through whole runs."""

import json
import logging
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from draftline.api import regenerate
from draftline.config import RegenerateConfig, TrainConfig
from draftline.errors import InputError
from draftline.target import preflight
from tests import tiny
from tests.helpers import read_losses
from tests.run.runs import STOPPED, Command, weights


def test_a_foreign_run_distils_and_resumes_as_one(target, data, tmp_path, capsys):
    command = Command(target, data)
    assert command(tmp_path / "whole", "--steps=3", "--answers=foreign") == 0
    recipe = json.loads((tmp_path / "whole/run.json").read_text())["recipe"]
    assert (recipe["answers"], recipe["loss"], recipe["labels"]) == ("foreign", "kl", "argmax")

    assert command(tmp_path / "run", "--steps=3", "--answers=foreign", stop_at=1) == STOPPED
    assert command(tmp_path / "run", "--steps=3", "--answers=own") == 2
    assert "--answers was foreign and is own" in capsys.readouterr().err
    assert command(tmp_path / "run", "--steps=3") == 0
    assert read_losses(tmp_path / "run") == read_losses(tmp_path / "whole")
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")

    assert command(tmp_path / "ungated", "--steps=1", "--loss=kl", "--labels=argmax") == 0
    assert read_losses(tmp_path / "ungated")[0] != pytest.approx(read_losses(tmp_path / "whole")[0], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "named"), [({"regenerate": True}, "--regenerate"), ({"labels": "recorded"}, "--labels")]
)
def test_options_that_contradict_foreign_answers_are_refused(options, named):
    with pytest.raises(InputError, match=named):
        TrainConfig(target="model", data="chat.jsonl", out="run", answers="foreign", **options)


@pytest.fixture(scope="module")
def confident_target(target, tmp_path_factory):
    """A tiny model whose logits lie so far apart that it finds its own greedy answers likely."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("confident") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] *= 20
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


@pytest.fixture
def advice(confident_target, tmp_path, caplog, monkeypatch):
    """Trains for a step, and gives the warnings about who wrote the answers."""
    monkeypatch.setattr(preflight, "_LOSS_WORTH_A_WARNING", math.inf)  # it predicts no text but its own
    monkeypatch.setattr(logging.getLogger("draftline"), "propagate", True)

    def run(name, data, *flags):
        caplog.clear()
        assert Command(confident_target, data)(tmp_path / name, "--steps=1", *flags) == 0
        return [message for message in set(caplog.messages) if "written these answers" in message]

    return run


def test_only_foreign_answers_that_are_taken_for_own_get_advice(advice, confident_target, tmp_path):
    rows = list(tiny.conversations(12))
    foreign = tiny.write_jsonl(tmp_path / "foreign.jsonl", rows)
    (message,) = advice("mistaken", foreign)
    num_tokens = sum(len(row["messages"][1]["content"]) + 1 for row in rows)
    assert f"--regenerate is best, and first writes about {num_tokens} tokens, in about 1 min" in message
    assert "--answers foreign" in message
    assert not advice("declared", foreign, "--answers=foreign")

    own = tmp_path / "own.jsonl"
    regenerate(RegenerateConfig(target=confident_target, data=foreign, out=own, max_new_tokens=8, device="cpu"))
    assert not advice("own", own)
