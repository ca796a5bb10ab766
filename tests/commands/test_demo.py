"""The demo, on a tiny target and a few of its prompts."""

import gzip
import os
import re
import shutil
from itertools import combinations
from pathlib import Path

import pytest

from draftline import api
from draftline.cli import main
from draftline.commands import demo, demo_earlier, demo_prompts
from draftline.commands.demo_result import DemoResult, describe_gain
from draftline.config import DemoConfig, EvalConfig, RegenerateConfig, TrainConfig
from draftline.errors import InputError
from draftline.run.result import ClosingScore
from tests.helpers import read_metrics
from tests.run.runs import contents

CLASS_SETS = ("TRAINING_CLASSES", "VALIDATION_CLASSES", "TEST_CLASSES")
EARLIER_PROMPTS = gzip.decompress(Path(__file__).with_name("earlier_demo_prompts.jsonl.gz").read_bytes())
VALIDATION_SCORE = ClosingScore(acceptance_length=7.0, ngram_acceptance_length=4.5, prompts=2)


def shrink(patch, target):
    """Make the demo one of 4 training, 2 validation and 3 test prompts, with short answers and two steps."""
    patch.setattr(demo, "TARGET", str(target))
    patch.setattr(demo, "_MAX_NEW_TOKENS", 6)
    patch.setattr(demo, "_STEPS", 2)
    patch.setattr("draftline.commands.train.score", lambda job, source: VALIDATION_SCORE)
    for name, count in zip(CLASS_SETS, (4, 2, 3), strict=True):
        entries = getattr(demo_prompts, name).split(",")
        patch.setattr(demo_prompts, name, ",".join(entries[:count]))


@pytest.fixture
def small(monkeypatch, target):
    shrink(monkeypatch, target)


@pytest.fixture(scope="module")
def finished(target, tmp_path_factory):
    """The result of a small demo."""
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, target)
        return api.demo(DemoConfig(out=str(tmp_path_factory.mktemp("demo"))))


def test_no_class_or_attribute_is_in_two_sets():
    names = [set(re.findall(r"\w+", getattr(demo_prompts, name).lower())) for name in CLASS_SETS]
    for first, second in combinations(names, 2):
        assert not first & second


@pytest.mark.parametrize("name", CLASS_SETS)
def test_each_prompt_has_a_class_of_its_own_and_all_wordings_are_used(name):
    classes = getattr(demo_prompts, name)
    entries = [entry.split() for entry in classes.split(",")]
    prompts = demo_prompts.make_prompts(classes)
    assert len({entry[0] for entry in entries}) == len(prompts)
    assert {prompt.kind for prompt in prompts} == {"attributes", "getters", "stores"}
    for (class_name, first, second), prompt in zip(entries, prompts, strict=True):
        assert re.search(rf"class {class_name} .* {first} and {second}\.$", prompt.text)


def test_the_figures_are_those_of_the_test_prompts_which_training_never_read(finished, target):
    folder = finished.drafter.parent
    prompts = folder / "test-prompts.jsonl"
    tested = api.evaluate(EvalConfig(target=target, drafter=finished.drafter, prompts=prompts, max_new_tokens=6))
    assert finished.prompts == 3
    assert finished.acceptance_length == tested.acceptance_length
    assert finished.ngram_acceptance_length == tested.ngram.acceptance_length
    assert finished.by_context == tested.by_context
    assert finished.lossless

    answered = "".join(path.read_text() for path in (folder / "answers").glob("*.jsonl"))
    assert "class Book " in answered
    assert "class Guitar " in answered
    assert "class Satellite " in prompts.read_text()
    assert "Satellite" not in answered


def test_a_moved_demo_resumes_and_prints_its_figures(finished, small, tmp_path, capsys):
    folder = shutil.copytree(finished.drafter.parent, tmp_path / "moved")
    assert main(["demo", f"--out={folder}"]) == 0
    output = capsys.readouterr()
    assert read_metrics(folder) == read_metrics(finished.drafter.parent)
    assert f"Acceptance length: {finished.acceptance_length:.3f}" in output.out
    assert re.search(r"speed-up of decoding in this process: \d+\.\d\dx", output.out + output.err)


@pytest.mark.parametrize(("lossless", "texts"), [(True, "the same text"), (False, "a text that DIFFERS")])
def test_the_gain_is_stated_with_its_limit(lossless, texts):
    figures = {"acceptance_length": 2.5, "ngram_acceptance_length": 1.25, "speedup": 0.9, "lossless": lossless}
    text = describe_gain(DemoResult(drafter=Path(), report=Path(), steps=1, serve_commands={}, **figures))
    assert "2.50, which is 2.00x n-gram drafting's 1.25" in text
    assert f"0.90x, with {texts}" in text
    assert "narrow" in text


@pytest.mark.parametrize("name", ["prompts.jsonl", "validation-prompts.jsonl", "test-prompts.jsonl"])
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_nothing_is_written_beside_something_else_of_the_same_name(small, tmp_path, name, make):
    make(tmp_path / name)
    with pytest.raises(InputError, match=f"/{name} is not the demo's"):
        api.demo(DemoConfig(out=str(tmp_path)))
    assert os.listdir(tmp_path) == [name]


def test_the_demo_of_an_earlier_release_goes_on_with_its_own_options(monkeypatch, tmp_path, caplog):
    """The options are what `regenerate` and `train` compare with the folder before they resume."""
    prompts = tmp_path / "prompts.jsonl"
    answers = tmp_path / "answers.jsonl"
    prompts.write_bytes(EARLIER_PROMPTS)
    calls = []
    monkeypatch.setattr(demo_earlier, "regenerate", calls.append)
    monkeypatch.setattr(demo_earlier, "train", calls.append)
    api.demo(DemoConfig(out=str(tmp_path)))
    target = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert calls == [
        RegenerateConfig(target=target, data=prompts, out=answers, max_new_tokens=96),
        TrainConfig(target=target, data=answers, out=tmp_path, steps=120, validate_every=20, drafter_ranks=1),
    ]
    assert "demo of an earlier release" in caplog.text
    assert {name: text for name, text in contents(tmp_path).items() if text} == {"prompts.jsonl": EARLIER_PROMPTS}
