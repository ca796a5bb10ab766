"""Data that gives a drafter nothing to learn."""

import json

import pytest

from draftline.cli import main
from draftline.data.prepare import prepare
from draftline.data.read.layouts import Columns
from draftline.data.tokenise import NO_ANCHOR, Tokeniser
from draftline.errors import InputError
from tests import tiny
from tests.data.chats import assistant, chat_for, user

CHAT = chat_for()
CUT = {"prompt": "Q", "response": "Y", "finish_reason": "length"}
WHOLE = {"prompt": "Q", "response": "Y"}
WITHOUT_ANCHOR = {
    "cut by its writer": CUT,
    "cut by --max-length": {"prompt": "Q" * 20, "response": "Yes, it is."},
    "mask with gaps": {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [0, 1, 0, 1, 0]},
    "mask cut by --max-length": {"input_ids": [5] * 50, "loss_mask": [0] * 39 + [1] * 11},
    "generated": {"messages": [user("Q"), CHAT.with_tokens(assistant("Y"), [56])]},
}


def run(tmp_path, records, columns=None, **settings):
    path = tmp_path / "a.jsonl"
    tiny.write_jsonl(path, records)
    return prepare([path], Tokeniser(CHAT, columns or Columns(), 40), tmp_path / "documents", **settings)


@pytest.mark.parametrize("record", WITHOUT_ANCHOR.values(), ids=WITHOUT_ANCHOR)
def test_records_without_an_anchor_are_dropped_and_refused_if_nothing_else_is_left(tmp_path, record):
    with pytest.raises(InputError, match=r"nothing to draft in .*a.jsonl line 1.*Give longer answers"):
        run(tmp_path, [record] * 3)
    assert not list((tmp_path / "documents").iterdir())

    ledger = run(tmp_path, [WHOLE, *[record] * 3]).ledger  # however many they are, the file is not a wrong one
    assert (ledger.records, ledger.kept, ledger.dropped) == (4, 1, {NO_ANCHOR: 3})
    assert "a.jsonl line 2" in ledger.dropped_at()[NO_ANCHOR][0]


def test_a_store_made_for_inspection_is_refused_for_training(tmp_path):
    assert run(tmp_path, [CUT] * 3, is_lenient=True).ledger.kept == 0
    with pytest.raises(InputError, match="nothing to draft"):
        run(tmp_path, [CUT] * 3)


def test_an_earlier_answer_gives_an_anchor_and_answers_to_come_need_none(tmp_path):
    chat = {"messages": [user("Q"), assistant("Y"), user("Q"), assistant("N")], "finish_reason": "length"}
    assert Tokeniser(CHAT, Columns(), 100).tokenise(json.dumps(chat)).tokenised.documents
    assert run(tmp_path, [{"prompt": "Q"}]).ledger.kept == 1
    replaced = {"messages": [user("Q"), assistant("Y")], "finish_reason": "length"}
    assert run(tmp_path, [replaced], Columns(ignores_answers=True)).ledger.kept == 1


@pytest.mark.parametrize(
    ("record", "options"), [(CUT, []), ({"prompt": "Q"}, ["--max-new-tokens=1"])], ids=["given", "generated"]
)
def test_train_exports_no_untrained_drafter(target, tmp_path, capsys, record, options):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [record] * 3)
    arguments = [f"--target={target}", f"--data={data}", f"--out={tmp_path / 'run'}", "--steps=1", "--device=cpu"]
    assert main(["train", *arguments, *options]) == 2
    assert "nothing to draft" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "run" / "drafter").exists()
