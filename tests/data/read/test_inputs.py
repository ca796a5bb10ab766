import os

import pytest

from draftline.data.read.inputs import check_inputs, find_files, is_dataset
from draftline.data.read.prompts import read_prompts
from draftline.errors import InputError
from tests import tiny


def test_a_folder_gives_its_data_files_in_order(tmp_path, caplog):
    for name in ("b.csv", "a/z.JSONL.gz", "README.txt", ".git/x.json", "dataset_info.json", "photo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files([str(tmp_path)]) == [tmp_path / "a/z.JSONL.gz", tmp_path / "b.csv"]
    assert "photo.png" in caplog.text


def test_what_is_not_a_file_of_data_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("missing.jsonl", "No such file"), ("pipe", "is a pipe"), ("", "holds no data files")):
        with pytest.raises(InputError, match=cause):
            check_inputs([str(tmp_path / name)])


def test_a_mistyped_path_is_not_taken_for_a_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["owner/set", "owner/set:test", "owner/set-v1.5:main:test", "data/trian", "dta/train.jsonl", "./a/b", "a"]
    assert [name for name in names if is_dataset(name)] == names[:3]


def test_a_dataset_is_read_from_the_arrow_files_of_its_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")

    (tmp_path / "hub").mkdir()
    for split in ("train", "test"):
        tiny.write_jsonl(tmp_path / "hub" / f"{split}.jsonl", [{"question": f"From {split}?", "answer": "Yes."}])
    load, asked = datasets.load_dataset, []

    def load_locally(name, subset, split):
        asked.append((name, subset))
        return load(str(tmp_path / "hub"), split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    names = ("owner/set", "owner/set:test", "owner/set:main:test")
    assert [read_prompts(name)[0].prompt()[0]["content"] for name in names] == ["From train?", *["From test?"] * 2]
    assert asked == [("owner/set", None), ("owner/set", None), ("owner/set", "main")]
    with pytest.raises(InputError, match=r"Unknown split.*owner/name:split"):
        find_files(["owner/set:dev"])


def test_every_prompt_to_evaluate_must_be_usable(tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text("problem,solution,answer,source\nWhy?,a,b,maths\n")
    assert [(one.prompt()[0]["content"], one.source) for one in read_prompts(str(path))] == [("Why?", "maths")]
    path.write_text(path.read_text() + "How?\n")
    with pytest.raises(InputError, match=r"prompts\.csv line 3: row does not match"):
        read_prompts(str(path))
