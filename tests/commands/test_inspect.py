import json
import subprocess
import sys

from draftline.cli import main
from tests import tiny

RECORDS = [
    {"prompt": "Q", "response": "A\x1b[2J"},
    {"prompt": "Q"},
    {"text": "?"},
    {"prompt": "Q", "response": "B" * 50},
]


def arguments(target, tmp_path, records=RECORDS):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records)
    return ["inspect", "--target", target, "--data", data, "--max-length", "40"]


def test_json_is_one_object_whose_counts_add_up_and_needs_neither_datasets_nor_pydantic(target, tmp_path):
    code = "import sys; sys.modules.update(datasets=None, pydantic=None); from draftline.cli import main; exit(main())"
    report = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments(target, tmp_path), "--json"]))
    assert (report["records"], report["kept"], list(report["dropped"].values())) == (4, 3, [1])
    assert (report["tokens"], report["supervised_tokens"], report["cut"], report["unanswered"]) == (86, 26, 1, 1)
    assert (report["lengths"]["min"], report["lengths"]["max"], report["histogram"]) == (20, 40, [[32, 2], [64, 1]])
    assert report["samples"][2][1] == {"text": "B" * 20, "supervised": True}


def test_supervised_text_is_marked_and_escape_sequences_are_defused(target, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert main(arguments(target, tmp_path)) == 0
    plain = capsys.readouterr().out
    assert "assistant\n[[A\\x1b[2J<|im_end|>]]" in plain
    assert "data.jsonl line 3 (it has text)" in plain
    assert "\x1b" not in plain
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(arguments(target, tmp_path)) == 0
    assert "\x1b[32mA\\x1b[2J<|im_end|>\x1b[0m" in capsys.readouterr().out


def test_data_that_does_not_suit_the_target_is_reported_and_unreadable_data_is_refused(target, tmp_path, capsys):
    assert main(arguments(target, tmp_path, [{"prompt": "Q" * 99, "response": "A"}] * 3)) == 0
    assert "3 no answer within --max-length 40" in capsys.readouterr().out
    assert main([*arguments(target, tmp_path, [{"text": "?"}] * 3), "--json"]) == 2
    output, errors = capsys.readouterr()
    assert output == ""
    assert "--prompt-column" in errors


def test_duplicates_are_counted_whatever_their_layout(target, tmp_path, capsys):
    chat = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}
    given = arguments(
        target, tmp_path, [chat, {"prompt": "Q", "response": "B"}, {"prompt": "Q", "response": "A"}, chat]
    )
    assert main([*given, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["duplicates"] == 2
    assert main(given) == 0
    assert "2 duplicates of an earlier record" in capsys.readouterr().out


def test_answers_too_short_to_draft_are_reported(target, tmp_path, capsys):
    cut = [{"prompt": "Q", "response": "A", "finish_reason": "length"}] * 3
    assert main(arguments(target, tmp_path, cut)) == 0
    output = capsys.readouterr().out
    assert "3 no answer has a second token to draft" in output
    assert "`train` refuses" in output
    assert main(arguments(target, tmp_path, [*cut, RECORDS[0]])) == 0
    assert "`train` refuses" not in capsys.readouterr().out


def test_fields_that_were_not_used_are_listed(target, tmp_path, capsys):
    answer = {"role": "assistant", "content": "A", "grade": 3, "name": "bot"}
    request = {"messages": [{"role": "user", "content": "Q"}], "temperature": 1}
    records = [
        {"request": request, "response": {"id": "r", "choices": [{"message": answer}, {"message": answer}]}},
        {"prompt": "R", "response": "A", "note": "", "metadata": {"finish_reason": "stop", "keep": False}},
    ]
    given = arguments(target, tmp_path, records)
    assert main([*given, "--json"]) == 0
    names = ["messages[].grade", "metadata.keep", "request.temperature", "response.choices.1", "response.id"]
    assert json.loads(capsys.readouterr().out)["unused_fields"] == dict.fromkeys(names, 1)
    assert main(given) == 0
    assert "Fields not used: messages[].grade (1), metadata.keep (1)" in capsys.readouterr().out
