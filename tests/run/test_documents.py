"""Which records a run trains and validates on: --validation-data and --max-records."""

import csv
import json

import pytest

from draftline.api import plan, train
from draftline.config import PlanConfig, TrainConfig, read_toml
from draftline.data.store import Documents
from draftline.distributed.layout import Layout
from draftline.errors import InputError
from draftline.generate.server import ServerBackend
from draftline.run.job import Job, resolve_job
from draftline.target.source import Source
from draftline.train import score
from tests import tiny
from tests.helpers import SMALL_RUN
from tests.mock_server import completion
from tests.run.runs import contents

TOKENIZER = tiny.make_tokenizer()


def chat(question, *later_turns):
    turns = [question, *(later_turns or [f"on {question}"])]
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def names(letter, count):
    return [f"{letter}{number}" for number in range(count)]


def question(tokens):
    return TOKENIZER.decode(tokens).partition("user\n")[2].partition("<|im_end|>")[0]


def sides(job):
    """The first question of each document that is trained on, and of each that is held out."""
    documents = Documents(job.folder.path / job.documents)
    split = Job.from_json(job.to_json()).split_documents(documents)
    return [[question(documents.tokens(number)) for number in side] for side in split]


def counts(job):
    return json.loads(job.folder.identity.read_text())["counts"]


@pytest.fixture
def write(tmp_path):
    return lambda name, records: tiny.write_jsonl(tmp_path / name, records)


@pytest.fixture
def options(target, tmp_path, write):
    data = write("data.jsonl", map(chat, names("q", 12)))
    return SMALL_RUN | {"target": target, "data": data, "out": tmp_path / "run", "steps": 1, "layers": 1}


@pytest.fixture
def resolve(options):
    """The part of a launch that settles the run's documents."""
    source = Source.open(TrainConfig(**options))

    def resolve(**changes):
        return resolve_job(TrainConfig(**options | changes), source, Layout(0, 1), on_gpu=False)

    return resolve


def test_validation_data_is_all_that_is_held_out_and_is_never_trained_on(resolve, write, caplog):
    held_out = [chat("v0"), chat("q1"), chat("q2", "another answer"), chat("q3", "on q3", "and then?", "no more")]
    job = resolve(validation_data=write("held.jsonl", held_out))
    assert sides(job) == [["q0", *names("q", 12)[4:]], ["v0", "q1", "q2", "q3"]]
    assert "3 records of --data are left out of training" in caplog.text
    assert (counts(job)["kept"], counts(job)["left_out"], counts(job)["validation"]["kept"]) == (12, 3, 4)


def test_a_run_validates_scores_and_resumes_on_its_validation_data(options, write, tmp_path, monkeypatch):
    (tmp_path / "held.csv").write_text("prompt,response\nv0,the first\nv1,the second\n")
    held_out = [tmp_path / "held.csv", write("more.jsonl", [chat("v2")])]
    decode = score.decode
    scored = []

    def watched(model, drafter, prompt, *more):
        scored.append(question(prompt))
        return decode(model, drafter, prompt, 2, *more[1:])

    monkeypatch.setattr(score, "decode", watched)
    train(TrainConfig(**options, validation_data=held_out))
    folder = options["out"]
    assert sorted(scored) == ["v0", "v1", "v2"]
    assert json.loads((folder / "validation.json").read_text())["by_source"].keys() == {"held.csv", "more.jsonl"}
    assert "<dt>Held-out records</dt><dd>3</dd>" in (folder / "report.html").read_text()

    before = contents(folder)
    for changes, words in [
        ({}, "begun with --validation-data .*held.csv"),
        ({"validation_data": held_out[:1]}, "--validation-data gives other documents"),
        ({"validation_data": held_out, "max_records": 5}, "--max-records was not given and is 5"),
    ]:
        with pytest.raises(InputError, match=words):
            train(TrainConfig(**options | changes))
    assert contents(folder) == before

    for tokens in folder.glob("documents/*/tokens.bin"):
        tokens.write_bytes(bytes(tokens.stat().st_size))
    assert train(TrainConfig(**read_toml(folder / "config.toml", TrainConfig))).steps == 1
    assert scored == scored[:3] * 2


def test_validation_data_cannot_be_added_to_a_run(command, stopped, write, capsys):
    assert command(stopped, f"--validation-data={write('held.jsonl', [chat('v0')])}") == 2
    assert "begun without --validation-data" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["data.jsonl", "copy.jsonl"])
def test_holding_out_everything_is_refused(options, write, name):
    with pytest.raises(InputError, match="nothing is left to train on"):
        train(TrainConfig(**options, validation_data=write(name, map(chat, names("q", 12)))))
    assert not options["out"].exists()


def test_one_start_of_the_backend_answers_both_sides(resolve, write, server, monkeypatch, caplog):
    answer = ServerBackend.answer
    starts = []
    monkeypatch.setattr(ServerBackend, "answer", lambda *arguments: starts.append(1) or answer(*arguments))
    server.behave = lambda handler, prompt, _: prompt == "w1" and handler.reply(400, {})
    data, *held_out = (write(f"{letter}.jsonl", [{"prompt": name} for name in names(letter, 3)]) for letter in "pvw")
    for _ in range(2):
        job = resolve(data=data, validation_data=held_out, server=server.url)
        assert sides(job) == [names("p", 3), [*names("v", 3), "w0", "w2"]]
    assert len(starts) == server.attempts["p0"] == server.attempts["v0"] == 1
    assert "w.jsonl line 2" in caplog.text
    documents = Documents(job.folder.path / job.documents)
    assert "re: w2" in TOKENIZER.decode(documents.tokens(7)[documents.supervised(7)])


def test_answers_of_one_token_are_counted(resolve, write, server, caplog):
    server.behave = lambda handler, prompt, _: prompt == "p1" and handler.reply(200, completion("a", "length"))
    records = [{"prompt": name} for name in names("p", 3)] + [chat("q", "b") | {"finish_reason": "length"}]
    resolve(data=write("prompts.jsonl", records), server=server.url)
    assert "Dropped 1 records that the target answered: no answer has a second token" in caplog.text


def test_the_sample_is_of_all_files_and_follows_the_seed(resolve, write, tmp_path):
    with (tmp_path / "b.csv").open("w") as file:
        csv.writer(file).writerows([("prompt", "response"), *((name, "an answer") for name in names("b", 30))])
    data = [write("a.jsonl", [chat(name)["messages"] for name in names("a", 30)]), tmp_path / "b.csv"]

    def drawn(**changes):
        documents = Documents(tmp_path / resolve(data=data, **changes).documents)
        numbers = list(range(len(documents)))
        return list(zip(map(question, map(documents.tokens, numbers)), documents.sources(numbers), strict=True))

    sample = drawn(max_records=10)
    assert len(sample) == 10 and set(sample) < set(drawn())
    assert {source for _, source in sample} == {"a.jsonl", "b.csv"}
    assert drawn(max_records=10) == sample != drawn(max_records=10, seed=1)
    assert resolve(data=data, max_records=60).documents == resolve(data=data).documents
    assert not list((tmp_path / "run").glob("*.partial"))


@pytest.mark.parametrize("regenerate", [False, True])
def test_only_the_sample_is_answered_and_only_once(resolve, write, server, regenerate):
    data = write("prompts.txt", names("p", 40))
    changes = {"data": data, "max_records": 5, "server": server.url, "regenerate": regenerate}
    job = resolve(**changes)
    job.folder.drafter.mkdir()  # from here on, the run binds later launches
    assert resolve(**changes).documents == job.documents
    assert len(server.bodies) == counts(job)["records"] == 5


def test_faults_in_the_sample_are_placed_in_the_users_file(resolve, write, caplog):
    records = [chat(name) for name in names("q", 40)]
    records[20] = {"unknown": 1}
    records[30] = chat("long " * 100)
    job = resolve(data=write("faulty.jsonl", records), max_records=39)
    assert (counts(job)["records"], counts(job)["kept"]) == (39, 37)
    assert "faulty.jsonl line 21" in caplog.text and "faulty.jsonl line 31" in caplog.text
    with pytest.raises(InputError, match=r"read from the --max-records sample cannot be used.*long.jsonl line \d"):
        resolve(data=write("long.jsonl", [chat("long " * 100)] * 9), max_records=4)


def test_plan_counts_the_sample_that_train_takes(options, resolve, write):
    changes = {"max_records": 6, "validation_data": write("held.jsonl", [chat("v0")]), "steps": None, "epochs": 20}
    forecast = plan(PlanConfig(**options | changes | {"device": None, "card": "h100", "precision": None}))
    job = resolve(**changes)
    assert (forecast.tokens, forecast.recommended.steps) == (counts(job)["tokens"], job.recipe.steps)
    assert counts(job)["records"] == 6
