"""Stores that are used again: damaged ones, cached ones, and those that the first release made."""

import dataclasses
import json
import os
import shutil

import pytest

from draftline.data import cache, naming, store
from draftline.data import prepare as module
from draftline.data.chat.tokens import Chat
from draftline.data.prepare import prepare
from draftline.data.read.conversations import Document
from draftline.data.read.layouts import Columns
from draftline.data.tokenise import NO_ANCHOR, Tokeniser
from draftline.errors import InputError
from tests import tiny

CHAT = Chat(tiny.make_tokenizer(), [258])
RECORDS = [
    {"prompt": "Q", "response": "A", "finish_reason": "length"},  # it has no anchor, and the release kept it
    {"prompt": "R", "response": "BB"},
    {"prompt": "S", "response": "CC"},
    {"prompt": "S", "response": "CC"},
]
# What the first release wrote for RECORDS.
RELEASE_NAME = "3c8cd464d0472eda4c17dfc2"
RELEASE_INDEX = {
    "format_version": 1,
    "sizes": {"tokens": 360, "supervised": 90, "lengths": 16, "records": 32, "sources": 4},
    "content": "701714d343f7ba6f1af2908d2b1a7e950348ca6e71b8e461ff8ee6c0eccf674a",
    "ledger": {"kept": 4, "dropped": {}, "places": {}, "by_file": [[0, 4, 0, 0]]},
    "totals": {"cut": 0, "lost_reasoning": 0, "unanswered": 0, "tokens": 90, "supervised_tokens": 10},
    "layouts": {"prompt / response": 4},
    "sources": [""],
}


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_MIN_RECORDS", 1)
    return tmp_path / "cache" / "draftline" / "documents"


@pytest.fixture
def run(tmp_path):
    def run(parent, max_length=100, columns=None):
        return prepare([path], Tokeniser(CHAT, columns or Columns(), max_length), tmp_path / parent)

    path = tmp_path / "a.jsonl"
    tiny.write_jsonl(path, RECORDS)
    return run


def write_release_store(folder, answers=("A", "BB<|im_end|>", "CC<|im_end|>", "CC<|im_end|>")):
    records = []
    for record, answer in zip(RECORDS, answers, strict=True):
        prompt = f"<|im_start|>user\n{record['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        document = Document()
        document.extend(CHAT.template.encode(prompt), supervised=False)
        document.extend(CHAT.template.encode(answer), supervised=True)
        records.append([document])
    piece = store.to_piece(records)
    folder.mkdir(parents=True)
    totals = RELEASE_INDEX["totals"] | {"tokens": len(piece.tokens), "supervised_tokens": int(piece.supervised.sum())}
    index = RELEASE_INDEX | {"content": store.write_arrays(folder, [piece]), "totals": totals}
    (folder / "sources.bin").write_bytes(bytes(4))
    (folder / "index.json").write_text(json.dumps(index, indent=2))
    return folder


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip(path, position=0, bit=0):
    """In place, so that every hard link sees it."""
    with path.open("r+b") as file:
        byte = file.read()[position]
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))


def forbid_tokenising(monkeypatch):
    monkeypatch.setattr(module, "_write_store", lambda *arguments: pytest.fail("tokenised again"))


@pytest.mark.parametrize("name", sorted(store.FILE_NAMES))
def test_a_flipped_bit_is_mended_in_the_run_and_in_the_cache_that_shares_its_bytes(
    run, name, user_cache, caplog, monkeypatch
):
    folder = run("one").folder
    sound = read_files(folder)
    flip(folder / name)
    assert read_files(user_cache / folder.name) != sound
    assert read_files(run("one").folder) == sound
    assert f"{folder} are damaged ({name}" in caplog.text

    caplog.clear()
    forbid_tokenising(monkeypatch)
    assert read_files(run("two").folder) == sound
    assert "damaged" not in caplog.text


def test_no_flipped_bit_of_the_index_goes_unnoticed(run):
    folder = run("one").folder
    sound = store.verify(folder)
    for position in range((folder / "index.json").stat().st_size):
        flip(folder / "index.json", position, bit=1)
        with pytest.raises(store.DamagedStore):
            store.verify(folder)
        flip(folder / "index.json", position, bit=1)
    assert store.verify(folder) == sound


def test_a_damaged_cache_entry_is_removed_even_if_nothing_replaces_it(run, user_cache, caplog, monkeypatch):
    folder = run("one").folder
    sound = read_files(folder)
    flip(user_cache / folder.name / "tokens.bin")
    monkeypatch.setattr(cache, "_MIN_RECORDS", 100)
    assert read_files(run("two").folder) == sound
    assert "The cached documents" in caplog.text
    assert not list(user_cache.iterdir())


def test_the_cache_removes_only_its_own_old_entries(run, user_cache, tmp_path):
    entry = user_cache / run("one").folder.name
    kept = [shutil.copytree(entry, user_cache / name) for name in ("backup", "a" * 24)]
    (kept[1] / "notes.txt").write_text("mine")
    for name, file in (("b" * 24, "index.json"), ("tmpthesis", "chapter.txt"), ("c" * 24 + ".x.partial", "mine")):
        kept.append(user_cache / name)
        kept[-1].mkdir()
        (kept[-1] / file).write_text("{}")
    kept.append(user_cache / ("d" * 24))
    kept[-1].symlink_to(shutil.copytree(entry, tmp_path / "elsewhere"))
    shutil.copytree(entry, user_cache / ("e" * 24 + ".x.partial"))
    write_release_store(user_cache / RELEASE_NAME)
    for path in user_cache.iterdir():
        os.utime(path, (0, 0))
    before = [read_files(path) for path in kept]

    newest = user_cache / run("one", max_length=99).folder.name
    assert set(user_cache.iterdir()) == {*kept, newest}
    assert [read_files(path) for path in kept] == before


@pytest.mark.parametrize("later_versions", [0, 2])
def test_a_stopped_run_of_the_release_keeps_its_documents(run, tmp_path, monkeypatch, later_versions):
    folder = write_release_store(tmp_path / "old" / RELEASE_NAME)
    monkeypatch.setattr(naming, "_RULES_VERSION", naming._RULES_VERSION + later_versions)
    forbid_tokenising(monkeypatch)
    prepared = run("old")
    assert (prepared.folder, prepared.digest) == (folder, RELEASE_INDEX["content"])
    assert (prepared.counts()["kept"], prepared.counts()["duplicates"]) == (4, 1)


def test_the_releases_cache_does_not_hide_the_new_rules(run, user_cache):
    write_release_store(user_cache / RELEASE_NAME)
    assert run("new").ledger.dropped == {NO_ANCHOR: 1}


@pytest.mark.parametrize(
    ("name", "near"),
    [
        *((name, b"") for name in sorted(store.FILE_NAMES)),
        *(("index.json", key) for key in (b'"kept": ', b'"unanswered": ', b'"by_f', b'"layo')),
    ],
)
def test_a_damaged_store_of_the_release_is_not_used(run, tmp_path, caplog, name, near):
    folder = write_release_store(tmp_path / "old" / RELEASE_NAME)
    flip(folder / name, (folder / name).read_bytes().index(near) + len(near))
    assert run("old").folder != folder
    assert f"{folder} are damaged" in caplog.text


def test_a_store_of_the_release_is_not_used_if_its_training_split_has_no_anchor(run, tmp_path):
    folder = write_release_store(
        tmp_path / "old" / RELEASE_NAME, answers=["A", "B", "CC", "C"]
    )  # the third is held out
    store.verify(folder)
    assert run("old").folder != folder


def test_a_store_of_a_later_format_is_refused_and_left_alone(run, monkeypatch):
    folder = run("one").folder
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        store.write_index(folder, store.Sources())
    before = read_files(folder)
    with pytest.raises(InputError, match="Upgrade draftline"):
        run("one")
    assert read_files(folder) == before


def test_a_new_option_for_columns_renames_a_store_only_when_it_is_set(run):
    later = dataclasses.make_dataclass("Later", [("extra", str, "")], bases=(Columns,), frozen=True)
    assert run("one").folder == run("one", columns=later()).folder != run("one", columns=later(extra="x")).folder
