import json
import os
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from draftline.data import cache
from draftline.data import prepare as module
from draftline.data.chat.tokens import Chat
from draftline.data.prepare import prepare
from draftline.data.read.layouts import Columns
from draftline.data.schedule import BatchSchedule
from draftline.data.split import split_by_record
from draftline.data.store import Documents
from draftline.data.tokenise import Tokeniser
from draftline.errors import InputError
from tests import tiny
from tests.data.chats import assistant, call, chat_for, runs, user

GOOD = json.dumps({"prompt": "Q", "response": "A"})


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "draftline" / "documents"


def write(path, lines):
    path.write_text("".join(line + "\n" for line in lines))
    return path


def run(parent, *files, chat=None, max_length=100, **settings):
    return prepare(files, Tokeniser(chat or chat_for(), Columns(), max_length), parent, **settings)


def test_every_record_of_mixed_files_is_kept_or_counted_with_its_place(tmp_path):
    narrated = json.dumps({"messages": [{"role": "narrator", "content": "Q"}]})
    first = write(
        tmp_path / "a.jsonl", [GOOD, "{", "", GOOD, narrated, json.dumps({"prompt": "Q", "answer": "A" * 99})]
    )
    second = write(tmp_path / "b.csv", ["question,answer", "Q,A", "Q,A,B", "Q,"])
    prepared = run(tmp_path, first, second)
    assert (prepared.ledger.records, prepared.ledger.kept) == (8, 5)
    assert {
        reason: [place.split(" (")[0] for place in places] for reason, places in prepared.ledger.dropped_at().items()
    } == {
        "broken JSON": [f"{first} line 2"],
        "unknown role": [f"{first} line 5"],
        "row does not match the header": [f"{second} line 3"],
    }
    assert (prepared.totals["cut"], prepared.totals["unanswered"]) == (1, 1)
    assert Documents(prepared.folder).lengths.tolist() == [22, 22, 100, 22, 20]
    assert (prepared.totals["tokens"], prepared.totals["supervised_tokens"]) == (186, 86)


def test_duplicates_are_counted_over_all_files_and_mentioned(tmp_path, caplog):
    prepared = run(
        tmp_path, write(tmp_path / "a.jsonl", [GOOD] * 2), write(tmp_path / "b.csv", ["prompt,answer", "Q,A"])
    )
    with caplog.at_level("INFO", "draftline"):
        prepared.log_counts(100)
    assert prepared.counts()["duplicates"] == 2
    assert "2 records are duplicates" in caplog.text


def test_a_mostly_bad_last_file_ends_the_job_before_the_first_is_tokenised(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_write_store", lambda *arguments: pytest.fail("tokenising began"))
    good, bad = write(tmp_path / "a.jsonl", [GOOD] * 3000), write(tmp_path / "b.jsonl", [GOOD, "{", "{"] * 1000)
    with pytest.raises(InputError, match=r"66\d of the 1,000 records read from .*b.jsonl.*broken JSON.*line 2"):
        run(tmp_path / "store", good, bad)


def test_a_file_in_which_nothing_can_be_read_is_not_counted_as_one_bad_record(tmp_path):
    with pytest.raises(InputError, match=r"b.json cannot be used. broken JSON"):
        run(tmp_path, write(tmp_path / "a.jsonl", [GOOD] * 9), write(tmp_path / "b.json", ['{"all": [1, 2, 3,]}']))


def test_a_file_that_turns_bad_leaves_no_store(tmp_path):
    with pytest.raises(InputError, match="101 of the 201 records"):
        run(tmp_path / "store", write(tmp_path / "a.jsonl", [GOOD] * 100 + ["{"] * 101))
    assert not list((tmp_path / "store").iterdir())


def test_a_file_that_only_this_target_cannot_use_can_be_looked_at_but_not_trained_on(tmp_path):
    path = write(tmp_path / "a.jsonl", [json.dumps([user("Q"), assistant("", tool_calls=[call()])])] * 3)
    assert run(tmp_path, path, is_lenient=True).ledger.dropped == {"the chat template cannot write tool calls": 3}
    with pytest.raises(InputError, match="cannot write tool calls"):
        run(tmp_path, path)


def test_workers_give_the_same_store_as_one_process(tmp_path, monkeypatch):
    lines = [json.dumps(row) if number % 50 else "{" for number, row in enumerate(tiny.conversations(400))]
    path, results = write(tmp_path / "a.jsonl", lines), []
    monkeypatch.setattr(module, "_CHUNK_RECORDS", 16)
    for cores in (1, 2):
        monkeypatch.setattr(module, "count_cores", lambda cores=cores: cores)
        prepared = run(tmp_path / str(cores), path)
        results.append((prepared.digest, prepared.totals, prepared.ledger.dropped_at()))
    assert results[0] == results[1]
    assert len(results[1][2]["broken JSON"]) == 8


def test_a_second_run_starts_from_the_cache_unless_something_changed(tmp_path, monkeypatch, user_cache):
    monkeypatch.setattr(cache, "_MIN_RECORDS", 1)
    path, chat = write(tmp_path / "a.jsonl", [GOOD, GOOD, "{"]), chat_for("qwen3")
    first = run(tmp_path / "one", path, chat=chat)
    moved = path.rename(tmp_path / "moved.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(module, "_write_store", lambda *arguments: pytest.fail("tokenised again"))
        second = run(tmp_path / "two", moved, chat=chat)
    assert (second.digest, second.totals, len(Documents(second.folder))) == (first.digest, first.totals, 2)
    assert f"{moved} line 3" in second.ledger.describe_dropped()

    os.utime(user_cache / first.folder.name, (0, 0))
    others = [
        run(tmp_path / "two", moved, chat=chat, max_length=25),
        run(tmp_path / "two", moved, chat=chat_for("llama3"), max_length=200),
        run(tmp_path / "two", moved, chat=chat.with_options({"enable_thinking": False})),
        run(tmp_path / "two", write(moved, [GOOD]), chat=chat),
    ]
    assert len({one.digest for one in (first, *others)}) == 5
    assert {entry.name for entry in user_cache.iterdir()} == {one.folder.name for one in others}  # the old one is gone


def test_a_damaged_store_is_made_again_and_a_useless_cache_is_no_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MIN_RECORDS", 1)
    (tmp_path / "cache").touch()
    path = write(tmp_path / "a.jsonl", [GOOD])
    (run(tmp_path / "store", path).folder / "tokens.bin").write_bytes(b"")
    assert len(Documents(run(tmp_path / "store", path).folder).tokens(0)) == 22


# File to its records, those dropped, and a piece of the supervised text under the Qwen3.6 template.
PUBLISHED = {
    "alpaca-identity.json": (91, {}, "\n</think>\n\nHello! I am {{name}}, an AI assistant"),
    "alpaca-oumi.jsonl": (2, {}, "The average is 7.<|im_end|>"),
    "messages-openai-toy.jsonl": (5, {"rejected by the chat template": 1}, "\n</think>\n\nGolf is fun too!<|im_end|>"),
    "messages-tool-calls.jsonl": (10, {}, "<parameter=symbol>\nGS\n</parameter>"),
    "messages-weight.jsonl": (3, {}, "Paris, as if everyone doesn't know that already.<|im_end|>"),
    "prompts-awesome.csv": (50, {}, None),
    "question-answer-gsm8k.jsonl": (50, {}, "#### 72<|im_end|>"),
    "reasoning-content-xtuner.jsonl": (12, {}, "reasoning_content 内容 1\n</think>\n\n"),
    "sharegpt-fastchat.json": (50, {}, "\n</think>\n\nYou too!<|im_end|>"),
    "sharegpt-tools-glaive.json": (20, {}, "<tool_call>\n<function=search_recipes>"),
    "think-tags-torchspec.jsonl": (8, {"image, audio or video": 3}, "Greeting.\n</think>\n\nHi there!"),
    "typed-parts-loss-weight.jsonl": (30, {}, "How can I assist you today?<|im_end|>"),
    "typed-parts-reasoning-tools.jsonl": (10, {}, "Okay, the user is asking for schools near latitude 40"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_files_as_their_publishers_saved_them(tmp_path, shared_data, name):
    (num_records, dropped, expected), chat = PUBLISHED[name], chat_for("qwen3_6")
    prepared = run(tmp_path, shared_data / "formats" / name, chat=chat, max_length=1 << 16)
    assert (prepared.ledger.records, prepared.ledger.dropped) == (num_records, dropped)
    documents = Documents(prepared.folder)
    assert documents.records[-1] + 1 == num_records - sum(dropped.values())
    answers = [
        chat.template.decode(documents.tokens(number)[start:end].tolist())
        for number in range(len(documents))
        for start, end in runs(documents.tokens(number), documents.supervised(number))
    ]
    assert any(expected in answer for answer in answers) if expected else prepared.totals["unanswered"] == num_records
    for answer in answers:
        assert answer.endswith("<|im_end|>")
        assert not any(word in answer for word in ("<|im_start|>", "<tool_response>", "\n\nParis<|im_end|>"))


def test_packing_fills_the_token_budget(tmp_path, shared_data):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    path, chat = Path(shared_data, "smollm2-answers.jsonl.gz"), Chat(tokenizer, [tokenizer.eos_token_id])
    documents = Documents(run(tmp_path, path, chat=chat, max_length=8192).folder)
    training, _ = split_by_record(documents)
    assert len(documents) == 30_259
    assert documents.lengths[training].sum() >= 0.97 * 8192 * BatchSchedule(
        documents, training, 8192, 1, 0
    ).count_batches(1)
