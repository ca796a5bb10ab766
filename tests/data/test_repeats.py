"""A log with one request for each turn has each answer supervised, and written, once."""

import json

import pytest

from draftline.api import regenerate, train
from draftline.config import RegenerateConfig, TrainConfig
from draftline.data import repeats
from draftline.data.prepare import prepare
from draftline.data.read import layouts
from draftline.data.read.envelopes import Opened
from draftline.data.read.layouts import Columns
from draftline.data.repeats import REPEATED
from draftline.data.tokenise import Tokeniser
from tests import tiny
from tests.data.chats import answers_in, assistant, call, chat_for, marked_store, user
from tests.helpers import SMALL_RUN


def dialogue(*words):
    """Alternating turns, from the user's first."""
    return [assistant(word) if turn % 2 else user(word) for turn, word in enumerate(words)]


def logged(messages):
    """A request for each answer, with the history before it."""
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    return [{"messages": messages[:turn], "choices": [{"message": messages[turn]}]} for turn in turns]


def supervised(tmp_path, records, name=None):
    tiny.write_jsonl(tmp_path / "log.jsonl", records)
    chat = chat_for(name)
    prepared = prepare([tmp_path / "log.jsonl"], Tokeniser(chat, Columns(), 1000), tmp_path)
    assert prepared.ledger.records == len(records)
    answers = [span.replace("<|im_end|>", ".") for span in answers_in(marked_store(chat, prepared))]
    return sorted(answers), prepared.ledger.dropped[REPEATED]


LOG = logged(dialogue("q1", "a1", "q2", "a2", "q3", "a3"))


@pytest.mark.parametrize(
    ("records", "answers", "num_dropped"),
    [
        (LOG, "a1. a2. a3.", 2),
        (LOG[::-1], "a1. a2. a3.", 2),
        ([*LOG, dialogue("q1", "a1", "q2", "b2"), dialogue("q1", "b1")], "a1. a2. a3. b1. b2.", 2),
        ([dialogue("q1"), dialogue("q1", "a1", "q2"), dialogue("q1", "a1", "q2", "a2", "q3")], "a1. a2.", 2),
        ([dialogue("q1", "a1\n"), *LOG[1:]], "a1. a2. a3.", 2),
        ([{"messages": dialogue("q1", "a1"), "finish_reason": "length"}, LOG[1]], "a1 a2.", 0),
        ([LOG[0], [user("q1"), assistant("a1", weight=0), *dialogue("q2", "a2")]], "a1. a2.", 0),
        ([LOG[0] | {"system": "another"}, LOG[1]], "a1. a1. a2.", 0),
        ([LOG[1], LOG[1]], "a1. a1. a2. a2.", 0),
        ([dialogue("q1", "a1", "q2", "a2"), dialogue("q1", "a1", "q3", "a3")], "a1. a1. a2. a3.", 0),
    ],
    ids=[
        *("in order", "backwards", "branches", "requests only", "trimmed", "cut", "masked history"),
        *("other system prompt", "duplicates", "few-shot"),
    ],
)
def test_each_answer_is_supervised_once(tmp_path, records, answers, num_dropped):
    assert supervised(tmp_path, records) == (answers.split(), num_dropped)


def test_an_answer_stays_with_the_record_that_has_its_reasoning(tmp_path):
    first = [user("q1"), assistant("<think>r1</think>a1")]
    second = [*dialogue("q1", "a1", "q2"), assistant("a2", reasoning_content="r2")]
    expected = [f"<think>\nr{number}\n</think>\n\na{number}." for number in (1, 2)]
    assert supervised(tmp_path, [second, first], "qwen3") == (expected, 0)


def test_workers_find_the_same_repeats(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "_CHUNK_RECORDS", 1)
    monkeypatch.setattr(repeats, "_CHUNKS_WITHOUT_WORKERS", 1)
    monkeypatch.setattr("draftline.data.prepare.count_cores", lambda: 2)
    assert supervised(tmp_path, LOG) == (["a1.", "a2.", "a3."], 2)


def test_regenerate_asks_once_for_each_answer_and_keeps_the_records_numbers(tmp_path, target, server):
    data = tiny.write_jsonl(tmp_path / "log.jsonl", [*LOG, dialogue("q1", "a1", "p2", "b2")])
    config = RegenerateConfig(target=target, data=data, server=server.url, out=tmp_path / "out.jsonl")
    for _ in range(2):  # the second finds the file whole
        result = regenerate(config)
        assert server.attempts == dict.fromkeys(["q1", "q2", "q3", "p2"], 1)
        assert (result.records, result.kept, result.dropped) == (4, 2, {REPEATED: 2})
    rows = [json.loads(line) for line in result.out.read_text().splitlines()]
    assert [row["draftline"]["record"] for row in rows] == [2, 3]


def test_a_request_stays_if_later_ones_have_its_call_only_as_context(tmp_path):
    messages = [user("q"), assistant("", tool_calls=[call()]), {"role": "tool", "content": "rain"}, assistant("a")]
    tiny.write_jsonl(tmp_path / "log.jsonl", logged(messages))
    tokeniser = Tokeniser(chat_for("qwen3"), Columns(ignores_answers=True), 1000)
    assert prepare([tmp_path / "log.jsonl"], tokeniser, tmp_path).ledger.kept == 2


def test_a_run_that_began_on_the_targets_answers_resumes_on_them(tmp_path, target, server, monkeypatch):
    records = [record for number in range(4) for record in logged(dialogue(f"q{number}", "logged"))]
    data = tiny.write_jsonl(tmp_path / "log.jsonl", records)
    config = TrainConfig(target=target, data=data, out=tmp_path / "run", server=server.url, steps=1, **SMALL_RUN)
    with monkeypatch.context() as first_release:
        first_release.setattr(layouts, "open_envelopes", lambda fields, *keys, has_prompt: Opened(fields))
        train(config)
    assert len(server.bodies) == 4
    assert train(config).steps == 1
