import email.utils
import json
import logging
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from draftline.api import regenerate, train
from draftline.cli import main
from draftline.config import RegenerateConfig, TrainConfig, read_toml
from draftline.data.read import ledger
from draftline.engine import client
from draftline.errors import InputError, RunError
from draftline.generate import task
from draftline.generate.server import FAILED
from tests import tiny
from tests.data.chats import WEATHER, assistant, call, tokenizer_for, user
from tests.helpers import SMALL_RUN
from tests.mock_server import completion


def prompts(count):
    return [{"prompt": f"p{number}"} for number in range(count)]


@pytest.fixture
def job(tmp_path, target, server):
    def run(records, **options):
        data = tiny.write_jsonl(tmp_path / "data.jsonl", records)
        options = {"target": target, "server": server.url, "out": tmp_path / "out.jsonl"} | options
        result = regenerate(RegenerateConfig(data=data, **options))
        return result, [json.loads(line) for line in result.out.read_text().splitlines()]

    return run


def answers(rows):
    return [row["messages"][-1]["content"] for row in rows]


def test_each_turn_is_answered_under_the_new_earlier_answers(job, server):
    result, rows = job(
        [{"messages": [user("a"), assistant("old"), user("b"), assistant("old"), user("c")], "source": "s"}]
    )
    expected = [user("a"), assistant("re: a"), user("b"), assistant("re: b"), user("c"), assistant("re: c")]
    assert (rows[0]["messages"], rows[0]["source"], result.without_token_ids) == (expected, "s", 1)
    assert [body["messages"] for body in server.bodies] == [expected[:1], expected[:3], expected[:5]]
    assert {(body["model"], body["temperature"]) for body in server.bodies} == {("served", 0)}


def test_examples_and_calls_with_results_stay_as_unsupervised_context(job, server, target, tmp_path):
    shutil.copytree(target, tmp_path / "target")
    (tmp_path / "target" / "chat_template.jinja").write_text(tokenizer_for("qwen3").chat_template)
    messages = [user("a"), assistant("shown", weight=0), user("b"), assistant(None, function_call=call()["function"])]
    record = {"messages": [*messages, {"role": "tool", "content": "RAIN"}, assistant("old")], "tools": [WEATHER]}
    _, (row,) = job([record], target=tmp_path / "target", template_options=["enable_thinking=false"])
    kept = [(one["content"], one.get("weight")) for one in row["messages"][1::2]]
    assert kept == [("shown", 0), ("", 0), ("re: RAIN", None)]
    (body,) = server.bodies
    (sent,) = body["messages"][3]["tool_calls"]
    assert (sent["function"], sent["id"]) == (call()["function"], body["messages"][4]["tool_call_id"])
    assert body["chat_template_kwargs"] == row["chat_template_kwargs"] == {"enable_thinking": False}
    assert body["tools"] == row["tools"] == [{"type": "function", "function": WEATHER}]


def test_a_conversation_ends_at_a_cut_answer(job, server):
    server.behave = lambda handler, prompt, attempt: handler.reply(200, completion("half", "length"))
    result, (row,) = job([{"turns": ["a", "b"]}])
    assert (row["messages"], row["finish_reason"], result.cut) == ([user("a"), assistant("half")], "length", 1)


def test_token_ids_are_kept_only_if_they_spell_the_answer(job, server):
    exact = [*tiny.make_tokenizer().encode("ok"), 258]
    given = {"p0": exact, "p1": exact[1:], "p2": [9999, 258]}
    server.behave = lambda handler, prompt, _: handler.reply(200, completion("ok", token_ids=given[prompt]))
    result, rows = job(prompts(3))
    assert [row["messages"][1].get("token_ids") for row in rows] == [exact, None, None]
    assert result.without_token_ids == 2
    assert all(body["return_token_ids"] for body in server.bodies)


def test_a_server_that_refuses_unknown_fields_is_asked_without_them(job, server):
    server.behave = lambda handler, prompt, _: "return_token_ids" in handler.body and handler.reply(422, {})
    assert answers(job(prompts(3), concurrency=1)[1]) == ["re: p0", "re: p1", "re: p2"]
    assert server.attempts == {"p0": 2, "p1": 1, "p2": 1}


def test_sglangs_token_ids_are_kept(job, server):
    exact = [*tiny.make_tokenizer().encode("ok"), 258]
    server.behave = lambda handler, prompt, _: handler.reply(200, completion("ok", response_token_ids=exact))
    assert job(prompts(1))[1][0]["messages"][1]["token_ids"] == exact


@pytest.mark.parametrize(
    ("refused", "kept"),
    [
        (None, {"top_p": 1, "frequency_penalty": 0, "top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("top_k", {"top_p": 1, "frequency_penalty": 0}),
        ("frequency_penalty", {}),
    ],
)
def test_sampling_settings_are_pinned_as_far_as_the_server_takes_them(job, server, caplog, refused, kept):
    server.behave = lambda handler, prompt, _: refused in handler.body and handler.reply(400, {})
    assert job(prompts(2), concurrency=1)[0].kept == 2
    settings = ("top_p", "frequency_penalty", "top_k", "min_p", "repetition_penalty")
    assert {name: value for name, value in server.bodies[-1].items() if name in settings} == kept
    assert server.attempts["p1"] == 1
    assert ("refuses some sampling settings" in caplog.text) == bool(refused)


@pytest.mark.parametrize(
    ("owner", "is_vllm", "sent"),
    [("vllm", True, ["none"] * 2), ("gateway", True, [None, "none", "none"]), ("sglang", False, [None] * 2)],
)
def test_tools_go_to_vllm_in_the_form_that_needs_no_parser(job, server, owner, is_vllm, sent):
    refusal = b'"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    server.models = [{"id": "served", "owned_by": owner}]
    server.behave = lambda handler, *_: is_vllm and "tool_choice" not in handler.body and handler.reply(400, refusal)
    assert job([record | {"tools": [WEATHER]} for record in prompts(2)], concurrency=1)[0].kept == 2
    assert [body.get("tool_choice") for body in server.bodies] == sent


def test_train_takes_its_answers_from_a_server_and_resumes_without_it(server, target, tmp_path, monkeypatch, caplog):
    server.behave = lambda handler, prompt, _: prompt == "p1" and handler.reply(400, {})
    data = tiny.write_jsonl(tmp_path / "data.jsonl", prompts(4))
    options = {"server": server.url, "server_model": "mine", "temperature": 0.5, "steps": 1, **SMALL_RUN}
    train(TrainConfig(target=target, data=data, out=tmp_path / "run", **options))
    (path,) = (tmp_path / "run" / "answers").iterdir()
    assert answers(map(json.loads, path.read_text().splitlines())) == ["re: p0", "re: p2", "re: p3"]
    assert {(body["model"], body["temperature"]) for body in server.bodies} == {("mine", 0.5)}
    assert "Dropped 1 records: rejected by the server" in caplog.text
    monkeypatch.setattr(client.Client, "request", lambda *arguments, **options: pytest.fail("asked"))
    assert train(TrainConfig(**read_toml(tmp_path / "run" / "config.toml", TrainConfig))).steps == 1


def test_a_server_with_another_template_is_warned_of_once(job, server, caplog):
    server.behave = lambda handler, prompt, _: handler.reply(200, completion("ok") | {"usage": {"prompt_tokens": 5}})
    job(prompts(3), concurrency=1)
    assert caplog.text.count("other tokens of a prompt") == 1


def test_failures_and_stalls_are_retried_until_there_is_no_gap(job, server):
    faults = [
        lambda handler: handler.reply(500, {}),
        lambda handler: handler.reply(503, b"<html>"),
        lambda handler: handler.reply(429, {}),
        lambda handler: handler.reply(200, b'{"choices": ['),
        lambda handler: handler.reply(200, b"{", {"Content-Length": 99}),
        lambda handler: True,  # hangs up
        lambda handler: handler.stall(),
        lambda handler: handler.trickle(),
    ]
    server.behave = lambda handler, prompt, attempt: attempt < 3 and faults[int(prompt[1:])](handler)
    result, rows = job(prompts(8), timeout=0.5)
    assert (answers(rows), result.dropped) == ([f"re: p{number}" for number in range(8)], {})
    assert min(server.attempts.values()) == 3


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_is_honoured(server, monkeypatch, is_date):
    clock = SimpleNamespace(now=1_000_000)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    header, asked_at = email.utils.formatdate(clock.now + 120, usegmt=True) if is_date else "120", []

    def behave(handler, prompt, attempt):
        asked_at.append(clock.now)
        return attempt == 1 and handler.reply(429, {}, {"Retry-After": header})

    server.behave, requests = behave, client.Client(server.url, 60)
    monkeypatch.setattr(requests.closed, "wait", lambda seconds: setattr(clock, "now", clock.now + seconds))
    assert requests.request("/chat/completions", {"messages": [user("a")]}) == completion("re: a")
    assert asked_at == [1_000_000, 1_000_120]


def test_concurrency_is_reached_and_not_exceeded(job, server):
    together, seats = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def behave(handler, prompt, attempt):
        if not seats.acquire(blocking=False):
            return handler.reply(400, {})
        together.wait()
        time.sleep(0.02)
        seats.release()

    server.behave = behave
    assert job(prompts(12), concurrency=3)[0].kept == len(server.bodies) == 12


def test_records_that_fail_are_counted_and_the_same_command_fills_the_gap(job, server):
    statuses = {"p1": 500, "p3": 400}
    server.behave = lambda handler, prompt, _: prompt in statuses and handler.reply(statuses[prompt], b"too long")
    result, _ = job([*prompts(5), {"text": "?"}, {"prompt": "p" * 2000}, *[{"prompt": "p0"}] * 2])
    assert (result.records, result.kept, sum(result.dropped.values())) == (9, 5, 4)
    assert result.dropped_at["rejected by the server"][0].endswith("line 4 (HTTP 400: too long)")
    assert result.dropped[FAILED] == 1
    statuses.clear()
    server.attempts.clear()
    _, rows = job([*prompts(5), {"text": "?"}, {"prompt": "p" * 2000}, *[{"prompt": "p0"}] * 2])
    assert [row["draftline"]["record"] for row in rows] == [0, 1, 2, 3, 4, 7, 8]
    assert server.attempts == {"p1": 1, "p3": 1}


def test_a_server_that_goes_down_ends_the_job_and_loses_nothing(job, server, tmp_path):
    server.behave = lambda handler, prompt, _: prompt not in ("p0", "p1") and handler.reply(502, {})
    with pytest.raises(RunError, match="8 records in a row"):
        job(prompts(100), concurrency=1)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2
    assert "p10" not in server.attempts


REFUSALS = {
    "filtered": lambda handler: handler.reply(200, completion("", "content_filter")),
    "failing": lambda handler: handler.reply(500, {}),
    "aborted": lambda handler: handler.reply(200, completion("ha", "abort")),
    "rejected": lambda handler: handler.reply(400, {}),
}


@pytest.mark.parametrize("kind", ["filtered", "failing", "aborted"])
def test_a_resumed_job_gets_past_the_records_that_failed_before(job, server, tmp_path, kind):
    bad = {f"p{number}" for number in range(0, 30, 3)}
    server.behave = lambda handler, prompt, _: prompt in bad and REFUSALS[kind](handler)
    result, rows = job(prompts(33), concurrency=1)
    assert result.dropped == {FAILED: 10}
    result.out.write_text("".join(result.out.read_text().splitlines(keepends=True)[:-3]))
    assert job(prompts(33), concurrency=1) == (result, rows)


@pytest.mark.parametrize("kind", ["failing", "aborted"])
def test_a_server_that_goes_down_after_some_failing_records_still_ends_the_job(job, server, kind):
    server.behave = lambda handler, prompt, _: (prompt[0] == "p" or "p8" in server.attempts) and REFUSALS[kind](handler)
    with pytest.raises(RunError, match="8 records in a row"):
        job(prompts(100), concurrency=1)
    assert "p15" in server.attempts
    assert "p16" not in server.attempts


def test_a_resumed_job_does_not_blame_the_data_for_what_the_server_rejects(job, server, monkeypatch):
    """Rows that exist are counted while requests are under way, which gives enough records to judge too soon."""
    monkeypatch.setattr(ledger, "_RECORDS_TO_JUDGE", 12)
    bad = {f"p{number}" for number in range(10)}
    server.behave = lambda handler, prompt, _: prompt in bad and REFUSALS["rejected"](handler)
    result, rows = job(prompts(24), concurrency=1)
    assert result.dropped == {"rejected by the server": 10}
    result.out.write_text("".join(result.out.read_text().splitlines(keepends=True)[:3]))
    resumed, resumed_rows = job(prompts(24), concurrency=2)
    assert (resumed.dropped, resumed_rows) == (result.dropped, rows)


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [("filtered", RunError, "Most records have no answer"), ("rejected", InputError, "10 records cannot be used")],
)
def test_a_server_that_answers_few_records_ends_the_job_early(job, server, monkeypatch, kind, error, words):
    monkeypatch.setattr(task, "_UNANSWERED_BEFORE_JUDGING", 10)
    server.behave = lambda handler, prompt, _: prompt != "p0" and REFUSALS[kind](handler)
    with pytest.raises(error, match=words):
        job(prompts(100), concurrency=1)
    assert "p11" not in server.attempts


def test_a_short_job_that_is_mostly_rejected_is_refused_at_its_end(job, server):
    server.behave = lambda handler, prompt, _: prompt != "p0" and REFUSALS["rejected"](handler)
    with pytest.raises(InputError, match=r"2 records cannot be used.*HTTP 400"):
        job(prompts(3))


@pytest.mark.parametrize(
    ("first", "second", "listed", "names"),
    [
        ("one", "two", "served", "one .* two"),
        (None, None, "other", "served, .* other"),
        ("served", "served", "other", "served, .* lists only other"),
    ],
)
def test_another_model_does_not_carry_on_a_file(job, server, first, second, listed, names):
    result, rows = job(prompts(3), server_model=first)
    torn = result.out.read_bytes()[:-20]
    result.out.write_bytes(torn)
    server.models = [{"id": listed}]
    with pytest.raises(InputError, match=f"written by the model {names}"):
        job(prompts(3), server_model=second)
    assert (result.out.read_bytes(), len(server.bodies)) == (torn, 3)
    server.models = [{"id": "served"}]
    assert job(prompts(3), server_model=first) == (result, rows)


def test_a_finished_file_needs_no_server_and_is_not_passed_off_as_another_models(job, server, monkeypatch):
    finished = job(prompts(2))
    monkeypatch.setattr(client.Client, "request", lambda *arguments, **options: pytest.fail("asked"))
    assert job(prompts(2)) == finished
    with pytest.raises(InputError, match=r"served, .* other"):
        job(prompts(2), server_model="other")


def test_a_wrong_address_is_refused(job, server, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        causes = {
            f"http://127.0.0.1:{unused.getsockname()[1]}": "Cannot reach",
            f"{server.url}/v2": "no chat completions",
            f"127.0.0.1:{server.server_port}": "not a URL",
            f"http://me:pass@127.0.0.1:{server.server_port}": "holds a password",
        }
        for url, cause in causes.items():
            with pytest.raises(InputError, match=cause):
                job(prompts(1), server=url)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(("status", "exit_status"), [(400, 0), (500, 0), (401, 2), (302, 2)])
def test_the_key_is_sent_and_never_shown(server, target, tmp_path, monkeypatch, capsys, caplog, status, exit_status):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    caplog.set_level(logging.DEBUG)
    seen = set()

    def behave(handler, prompt, attempt):
        seen.add(handler.headers["Authorization"])
        return prompt == "p1" and handler.reply(status, {"error": str(seen)}, {"Location": f"{server.url}/v1/models"})

    server.behave, data, out = behave, tiny.write_jsonl(tmp_path / "data.jsonl", prompts(3)), tmp_path / "out.jsonl"
    arguments = ["--target", target, "--data", data, "--out", str(out), "--server", server.url, "--concurrency", "1"]
    assert main(["regenerate", *arguments]) == exit_status
    shown = "".join(capsys.readouterr()) + caplog.text + out.read_text()
    assert seen == {"Bearer sk-made-up"}
    assert f"HTTP {status}" in shown
    assert "made-up" not in shown


def test_a_job_killed_in_mid_line_resumes_with_no_gap_and_no_duplicate(job, server, target, tmp_path):
    server.behave = lambda handler, prompt, _: prompt in ("p2", "p20") and handler.stall()
    data, out = tiny.write_jsonl(tmp_path / "data.jsonl", prompts(30)), Path(tmp_path, "out.jsonl")
    arguments = ["--target", target, "--data", data, "--out", out, "--server", server.url, "--concurrency", "2"]
    with subprocess.Popen([sys.executable, "-m", "draftline", "regenerate", *arguments]) as process:
        try:
            while "p20" not in server.attempts and process.poll() is None:
                time.sleep(0.05)
            with pytest.raises(InputError, match="Another job is writing"):
                job(prompts(30))
        finally:
            process.kill()
    out.write_bytes(out.read_bytes()[:-25])
    server.behave = lambda *arguments: False
    server.attempts.clear()
    assert answers(job(prompts(30))[1]) == [f"re: p{number}" for number in range(30)]
    assert server.attempts == {f"p{number}": 1 for number in (2, *range(19, 30))}
