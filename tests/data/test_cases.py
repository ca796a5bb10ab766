"""Every input in ../shared/data/cases, under the targets that its own script describes."""

import functools
import runpy

import pytest
from transformers import AutoTokenizer

from draftline.data.chat.tokens import Chat
from draftline.data.prepare import prepare
from draftline.data.read.layouts import Columns
from draftline.data.tokenise import Tokeniser
from draftline.errors import InputError
from tests import tiny
from tests.data.chats import answers_in, marked_store

END = "<|im_end|>"
# File and target to the records kept, the shape of each supervised span, and a piece of some prompt.
# A shape has T for reasoning that is closed, C for a call, and then a full stop for the end of the turn.
CASES = {
    ("after-tool-result.jsonl", "opens-after-result"): (1, "TC. T.", "<think>[[</think>"),
    ("after-tool-result.jsonl", "opens-after-question"): (1, "TC. .", ""),
    ("azure-tool-calls.jsonl", "tools"): (2, "C. . C. .", 'tool\n{"time"'),
    ("batch-input.jsonl", "tools"): (4, "", "system"),
    ("batch-output.jsonl batch-input.jsonl", "tools"): (3, ". . -", "system"),
    ("bedrock-converse.jsonl", "tools"): (2, "C. . T.", 'tool\n{"time"'),
    ("ends-with-stop.jsonl", "tools"): (1, ".", ""),
    ("gateway-log.jsonl", "tools"): (3, ". C. .", "tools\n"),
    ("gemini-contents.jsonl", "tools"): (3, ". C. . .", 'tool\n{"time"'),
    ("harmony-chain.jsonl", "harmony"): (1, "TC. T.", ""),
    ("ids-beside-conversations.jsonl", "tools"): (1, "T.", ""),
    ("json-feature.parquet", "tools"): (2, ". .", ""),
    ("long-trace.jsonl.gz", "tools"): (1, "C. " * 498 + ".", ""),
    ("metadata-reasoning.jsonl", "tools"): (2, "T. -", ""),
    ("nested-fields.jsonl", "tools"): (2, ". .", ""),
    ("no-anchor.jsonl", "tools"): (0, "", ""),
    ("null-padded-tools.jsonl", "tools"): (2, "C. C.", ""),
    ("part-flags.jsonl", "tools"): (2, "T. .", ""),
    ("preference-chosen.jsonl", "tools"): (2, "C. . .", "system"),
    ("repeated-history.jsonl", "tools"): (2, ". . . .", ""),
    ("responses-items.jsonl", "tools"): (2, "T. C. .", "system"),
    ("stored-completions.jsonl", "tools"): (2, ". .", ""),
    ("system-and-developer.jsonl", "system-first"): (1, ".", ".\n\n"),
    ("templated-prompts.jsonl", "tools"): (2, ".", ""),
    ("text-column.jsonl", "tools"): (2, ". . .", ""),
    ("think-before-call.jsonl", "tools"): (2, "TC. . .", ""),
    ("thought-tag.jsonl", "thought"): (2, "T. T.", ""),
    ("tool-call-role.jsonl", "tools"): (1, "C. .", ""),
    ("turn-masks.jsonl", "tools"): (3, ". . .", "[[54"),
    ("unclosed-think.jsonl", "tools"): (2, "- .", ""),
    ("unopened-think.jsonl", "opens-after-question"): (1, "T.", ""),
}
REFUSED = {"batch-output.jsonl": "input file", "header-in-third-row.csv": "header is in doubt"}


def shape(span):
    letters = ""
    if any(mark in span for mark in ("</think>", "</thought>", "analysis")):
        letters += "T"
    if "<call>" in span or "<|call|>" in span:
        letters += "C"
    return letters + "." * sum(map(span.count, (END, "<|call|>", "<|return|>"))) or "-"


def test_every_case_gives_its_result(shared_data, tmp_path):
    folder = shared_data / "cases"
    if not folder.is_dir():
        pytest.skip("no ../shared/data/cases")
    targets = runpy.run_path(str(folder / "make_target.py"))["TARGETS"]
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM2)

    @functools.cache
    def chat_of(target):
        tokenizer.chat_template, special, stops = targets[target]
        tokenizer.add_tokens(special + stops, special_tokens=True)
        return Chat(tokenizer, tokenizer.convert_tokens_to_ids(stops))

    def run(names, target):
        columns = Columns("ticket.form.asked", "result.said") if "nested" in names else Columns()
        files = [folder / name for name in names.split()]
        return prepare(files, Tokeniser(chat_of(target), columns, 1 << 18), tmp_path, is_lenient=True)

    for (names, target), (kept, shapes, piece) in CASES.items():
        prepared = run(names, target)
        texts = marked_store(chat_of(target), prepared)
        assert (prepared.ledger.kept, list(map(shape, answers_in(texts)))) == (kept, shapes.split()), names
        assert piece in "".join(texts), names
        assert not any(fault in "".join(texts) for fault in ("null", '"role"', "user\n<|im_start|>")), names
    for name, advice in REFUSED.items():
        with pytest.raises(InputError, match=advice):
            run(name, "tools")
    inputs = {path.name for path in folder.iterdir() if path.is_file() and path.suffix not in (".md", ".py")}
    assert inputs == {name for names, _ in CASES for name in names.split()} | REFUSED.keys()
