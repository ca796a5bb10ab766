import json
import threading

import pytest

from draftline.api import evaluate
from draftline.cli import main
from draftline.config import EvalConfig
from draftline.errors import InputError, RunError
from tests import tiny
from tests.mock_server import Mock, completion


def answering(num_tokens, text=lambda prompt: prompt):
    def behave(handler, prompt, attempt):
        return handler.reply(200, completion(text(prompt)) | {"usage": {"completion_tokens": num_tokens}})

    return behave


@pytest.fixture
def baseline():
    with Mock() as mock:
        mock.behave = answering(10)
        yield mock


@pytest.fixture
def given(server, baseline, tmp_path):
    server.behave = answering(10)
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"p{number}"} for number in range(4)])
    return {"target": "not-fetched", "prompts": prompts, "server": server.url, "baseline_server": baseline.url}


def test_rates_are_tokens_over_the_clock_on_each_side(given, server, baseline, monkeypatch, capsys):
    """Here a request takes the server one second, and the baseline three."""
    clock = type("Clock", (), {"perf_counter": lambda: len(server.bodies) + 3 * len(baseline.bodies)})
    monkeypatch.setattr("draftline.evaluate.served.time", clock)
    server.behave = answering(10, lambda prompt: prompt.replace("p3", "other"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    assert main(["eval", *flags, "--concurrency", "1", "2", "--template-options=enable_thinking=false", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(one["requests"], one["tokens_per_second"], one["same_text"]) for one in result["served"]] == [
        (4, 10, 0.75),
        (8, 10, 0.75),
    ]
    assert (result["speedup"], result["speedup_measured"], result["lossless"]) == (pytest.approx(3), "served", False)
    assert server.bodies[0] == baseline.bodies[0]
    assert server.bodies[0]["chat_template_kwargs"] == {"enable_thinking": False}
    assert main(["eval", *flags]) == 0
    assert "3.00x" in capsys.readouterr().out


def test_so_many_requests_are_under_way_at_once(given, server):
    meeting, usual = threading.Barrier(3, timeout=30), server.behave

    def behave(handler, prompt, attempt):
        if len(server.bodies) > 1:  # after the warm-up
            meeting.wait()
        return usual(handler, prompt, attempt)

    server.behave = behave
    assert evaluate(EvalConfig(**given, concurrency=3)).lossless is True


@pytest.mark.parametrize(
    ("status", "content", "error", "words"),
    [
        (200, completion("no usage"), InputError, "count of tokens. Check --baseline-server"),
        (400, {"error": "too long"}, InputError, "too long"),
        (401, {}, InputError, "Put its key in OPENAI_API_KEY"),
        (429, {}, RunError, "lower --concurrency"),
        (500, {}, RunError, "HTTP 500"),
    ],
)
def test_a_failure_ends_the_measurement_at_once(given, baseline, status, content, error, words):
    baseline.behave = lambda handler, prompt, attempt: handler.reply(status, content)
    with pytest.raises(error, match=words):
        evaluate(EvalConfig(**given))
    assert len(baseline.bodies) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"baseline_server": None}, "Give both"),
        ({"baseline_server": "nowhere"}, "--baseline-server is not a URL"),
        ({"server": None, "baseline_server": None}, "needs --drafter"),
        ({"concurrency": [4, 0]}, "--concurrency cannot be 0"),
    ],
)
def test_bad_options_are_named(given, changes, words):
    with pytest.raises(InputError, match=words):
        evaluate(EvalConfig(**given | changes))


TEMPLATED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


def test_a_templated_prompt_is_sent_as_tokens(given, server, baseline, target, tmp_path):
    def behave(handler, prompt, attempt):
        if handler.path == "/v1/completions":
            choices = [{"text": handler.server.url}]
            return handler.reply(200, {"choices": choices, "usage": {"completion_tokens": 3}})
        return answering(10)(handler, prompt, attempt)

    server.behave = behave
    baseline.behave = behave
    rows = [
        {"prompt": TEMPLATED},
        {"text": f"{TEMPLATED}Because.<|im_end|>\n"},
        {"prompt": "<b> is?"},
        {"prompt": "Hi"},
    ]
    options = {"target": target, "prompts": tiny.write_jsonl(tmp_path / "mixed.jsonl", rows), "concurrency": 1}
    result = evaluate(EvalConfig(**given | options))
    tokens = tiny.make_tokenizer().encode(TEMPLATED)
    assert server.bodies[1:3] == [{"model": "served", "prompt": tokens, "max_tokens": 128, "temperature": 0}] * 2
    assert [body["messages"][0]["content"] for body in server.bodies[3:]] == ["<b> is?", "Hi"]
    assert result.served[0].same_text == 0.5


def test_only_text_that_is_surely_templated_needs_the_target(given, server, tmp_path, caplog):
    given |= {"target": str(tmp_path / "absent"), "concurrency": 1}
    surely = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": f"{TEMPLATED}Because.<|im_end|>\n"}])
    with pytest.raises(InputError, match="needs the target's tokenizer"):
        evaluate(EvalConfig(**given | {"prompts": surely}))
    assert not server.bodies
    maybe = tiny.write_jsonl(tmp_path / "maybe.jsonl", [{"prompt": "<b> is?"}])
    assert evaluate(EvalConfig(**given | {"prompts": maybe})).lossless
    assert "sent as messages" in caplog.text
