"""Answers that the first release wrote.

format_1.tar.xz holds a tiny target, four prompts, their answers from the target and from the mock server, a finished
run, and a run that was interrupted after its second answer.
"""

import json
import shutil
from pathlib import Path

import pytest

from draftline.api import regenerate, train
from draftline.config import RegenerateConfig, TrainConfig
from draftline.errors import InputError
from draftline.generate import local
from draftline.generate.decoding import Answerer

GIVEN = {"target": "target", "data": "prompts.jsonl", "device": "cpu"}
SIZES = {"steps": 1, "token_budget": 64, "layers": 1, "block_size": 4, "max_new_tokens": 6}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def asked(monkeypatch):
    """The prompts that the target is given."""
    prompts, answer = [], Answerer.answer
    monkeypatch.setattr(Answerer, "answer", lambda self, new, *more: prompts.extend(new) or answer(self, new, *more))
    return prompts


def messages_in(content):
    return [json.loads(line)["messages"] for line in content.splitlines()]


def cut_in_the_third_row(path):
    first, second, third, _ = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + second + third[:80])
    return first + second


def test_a_local_file_resumes(asked):
    out = Path("local.jsonl")
    whole, config = out.read_bytes(), RegenerateConfig(**GIVEN, out=out, max_new_tokens=6)
    assert (regenerate(config).kept, out.read_bytes(), asked) == (4, whole, [])
    kept = cut_in_the_third_row(out)
    assert regenerate(config).kept == regenerate(config).kept == 4
    assert out.read_bytes().startswith(kept)
    assert (messages_in(out.read_bytes()), len(asked)) == (messages_in(whole), 2)


def test_a_servers_file_resumes_and_from_then_on_knows_its_model(server):
    out = Path("server.jsonl")
    whole, options = out.read_bytes(), GIVEN | {"out": out, "server": server.url}
    assert (regenerate(RegenerateConfig(**options)).kept, out.read_bytes()) == (4, whole)
    cut_in_the_third_row(out)
    regenerate(RegenerateConfig(**options, server_model="any"))
    assert (messages_in(out.read_bytes()), server.attempts) == (messages_in(whole), {"p2": 1, "p3": 1})
    with pytest.raises(InputError, match="written by the model any"):
        regenerate(RegenerateConfig(**options, server_model="another"))


def test_a_finished_run_finds_its_answers(monkeypatch):
    monkeypatch.setattr(local, "load_model", lambda *arguments: pytest.fail("answered again"))
    assert train(TrainConfig(**GIVEN, **SIZES, out="trained")).steps == 1


def test_a_run_that_was_stopped_while_answering_carries_on(asked):
    assert train(TrainConfig(**GIVEN, **SIZES, out="answering")).steps == 1
    (answers,) = Path("answering/answers").iterdir()
    assert (messages_in(answers.read_bytes()), len(asked)) == (messages_in(Path("local.jsonl").read_bytes()), 2)
