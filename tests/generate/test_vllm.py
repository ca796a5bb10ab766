"""Answers from our own vLLM. A stand-in plays its executable, and passes requests on to the mock server."""

import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from draftline.api import regenerate, train
from draftline.config import RegenerateConfig, TrainConfig
from draftline.engine import vllm_arguments
from draftline.engine.vllm_process import find_vllm
from draftline.errors import InputError, RunError, exit_status
from draftline.generate import backend
from draftline.generate import vllm as vllm_backend
from draftline.generate.dialogue import FAILED, REJECTED
from draftline.generate.local import LocalBackend
from draftline.run import job
from tests import tiny
from tests.engine.stand_in import StandIn
from tests.generate.greedy import assert_greedy
from tests.helpers import SMALL_RUN
from tests.mock_server import token_completion

TOKENIZER = tiny.make_tokenizer()
STOP = 258


def behaving(server, behave=lambda handler, question: False):
    """Have the engine answer "re: QUESTION", unless `behave` replies itself and returns True."""

    def answer(handler, prompt, attempt):
        question = TOKENIZER.decode(prompt).rpartition("user\n")[2].partition("<|im_end|>")[0]
        tokens = [*TOKENIZER.encode(f"re: {question}"), STOP]
        return behave(handler, question) or handler.reply(200, token_completion(tokens))

    server.behave = answer


@pytest.fixture
def vllm(tmp_path, server):
    behaving(server)
    stand_in = StandIn(tmp_path / "environment", server.url)
    yield stand_in
    assert not stand_in.survivors()


@pytest.fixture
def config(tmp_path, target, vllm):
    data = write_prompts(tmp_path, 6)
    out = tmp_path / "out.jsonl"
    return RegenerateConfig(
        target=target, data=data, out=out, engine="vllm", vllm=vllm.executable, device="cpu", max_new_tokens=9
    )


@pytest.fixture
def with_gpu(monkeypatch):
    """Have --engine auto choose as it would beside a GPU."""

    class OnGpu(LocalBackend):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.runs_on_cpu = False

    monkeypatch.setattr(backend, "LocalBackend", OnGpu)


def write_prompts(folder, count):
    return tiny.write_jsonl(folder / "data.jsonl", [{"prompt": f"p{number}"} for number in range(count)])


def rows_of(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def is_whole(path, count=6):
    return [row["messages"][-1]["content"] for row in rows_of(path)] == [f"re: p{number}" for number in range(count)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_rows(path, count):
    wait_until(lambda: os.path.exists(path) and Path(path).read_bytes().count(b"\n") >= count)


def last_value(arguments, flag):
    return arguments[len(arguments) - arguments[::-1].index(flag)]


def test_token_ids_go_in_and_out_with_every_setting_pinned(config, vllm, server, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("http_proxy", f"{server.url}/not-a-proxy")
    monkeypatch.delenv("no_proxy")
    data = tiny.write_jsonl(tmp_path / "turns.jsonl", [{"turns": ["a", "b"]}])
    config = replace(config, data=data, target_precision="fp8", engine_args="--max-num-seqs 3")
    (row,) = rows_of(regenerate(config).out)
    assert [message["content"] for message in row["messages"]] == ["a", "re: a", "b", "re: b"]
    assert row["messages"][3]["token_ids"] == [*TOKENIZER.encode("re: b"), STOP]
    assert server.bodies[1] == {
        "prompt": TOKENIZER.apply_chat_template(row["messages"][:3], add_generation_prompt=True, return_dict=False),
        "max_tokens": 9,
        "stop_token_ids": [STOP],
        "return_token_ids": True,
        **{"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0},
        **{"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    }
    assert "vLLM wrote 12 tokens" in caplog.text
    assert "Loading weights" in (tmp_path / "out.jsonl.vllm-0.log").read_text()

    regenerate(config)  # nothing is missing now
    (launch,) = vllm.launches()
    assert last_value(launch["arguments"], "--max-num-seqs") == "3"
    assert last_value(launch["arguments"], "--quantization") == "fp8_per_channel"


def test_each_copy_is_kept_full_and_the_less_loaded_gets_more(config, vllm, server, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_arguments, "gpu_sets", lambda *arguments: [["3"], ["5"]])
    together = threading.Barrier(8, timeout=60)
    launches = []

    def behave(handler, question):
        launches.append(handler.headers["X-Launch"])
        if int(question[1:]) < 8:
            together.wait()
        if handler.headers["X-Launch"] == "0":
            wait_until(lambda: len(launches) == 20)

    behaving(server, behave)
    regenerate(replace(config, data=write_prompts(tmp_path, 20), engine_args="--max-num-seqs=2", temperature=1.0))
    assert is_whole(config.out, 20)
    assert (launches.count("0"), launches.count("1")) == (4, 16)
    assert {launch["environment"]["CUDA_VISIBLE_DEVICES"] for launch in vllm.launches()} == {"3", "5"}
    assert len({body["seed"] for body in server.bodies}) == 20


def test_more_requests_than_the_limit_on_open_files_are_under_way(config, server, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = psutil.Process().num_fds() + 60
    together = threading.Barrier(count, timeout=60)
    behaving(server, lambda handler, question: together.wait() is None)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        regenerate(replace(config, data=write_prompts(tmp_path, count)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert is_whole(config.out, count)


def test_a_request_may_queue_beyond_the_timeout_but_an_engine_may_not_stall(config, server, tmp_path):
    one_at_a_time = threading.Lock()

    def behave(handler, question):
        if question == "p11":
            return handler.stall()
        with one_at_a_time:
            time.sleep(0.2)

    behaving(server, behave)
    with pytest.raises(RunError, match=r"finished no answer in 1\.5 s"):
        regenerate(replace(config, data=write_prompts(tmp_path, 12), timeout=1.5))
    assert len(rows_of(config.out)) == 11


def test_faults_of_single_requests_are_retried_or_counted(config, server, tmp_path):
    faults = {
        "p0": [(500, {})],
        "p1": [(200, token_completion([5], "abort"))],
        "p2": [(400, {})] * 9,
        "p3": [(200, token_completion(None))] * 9,
    }
    behaving(server, lambda handler, question: faults.get(question) and handler.reply(*faults[question].pop()))
    result = regenerate(config)
    assert result.dropped == {REJECTED: 1, FAILED: 1}
    assert [row["messages"][-1]["content"] for row in rows_of(config.out)] == ["re: p0", "re: p1", "re: p4", "re: p5"]


def test_requests_stay_within_the_length_that_the_engine_settled_on(config, server, tmp_path):
    server.models = [{"id": "served", "max_model_len": 28}]
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "a"}, {"prompt": "a" * 30}])
    assert regenerate(replace(config, data=data)).dropped == {"no room for an answer within 28 tokens": 1}
    (body,) = server.bodies
    assert len(body["prompt"]) + body["max_tokens"] == 28


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGUSR1, "Free memory on device")])
def test_a_dead_engine_ends_the_job_with_its_cause_and_the_same_command_finishes(
    config, vllm, server, with_gpu, number, cause
):
    def behave(handler, question):
        if question == "p2":
            wait_for_rows(config.out, 5)
            os.kill(vllm.launches()[0]["pids"][0], number)
            return handler.stall()

    behaving(server, behave)
    config = replace(config, engine="auto")
    with pytest.raises(RunError, match=rf"died while answering: .*{cause}.* the same command carries on"):
        regenerate(config)
    assert not vllm.survivors()
    behaving(server)
    assert is_whole(regenerate(config).out)
    assert len(server.bodies) == 7


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_job_and_its_engine(config, vllm, server, number):
    def behave(handler, question):
        if question == "p2":
            wait_for_rows(config.out, 5)
            signal.pthread_kill(threading.main_thread().ident, number)
            return handler.stall()

    behaving(server, behave)
    with pytest.raises(KeyboardInterrupt) as stopped:
        regenerate(config)
    assert exit_status(stopped.value) == 128 + number
    assert not vllm.survivors()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_killed_job_leaves_no_engine_and_the_built_in_writer_can_finish_it(config, vllm, server, warm_children):
    behaving(server, lambda handler, question: question == "p2" and handler.stall())
    arguments = ["--target", config.target, "--data", *config.data, "--out", config.out, "--max-new-tokens", "9"]
    arguments += ["--engine", "vllm", "--vllm", config.vllm, "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "draftline", "regenerate", *arguments]) as process:
        try:
            wait_for_rows(config.out, 5)
        finally:
            process.kill()
    wait_until(lambda: not vllm.survivors())
    rows = rows_of(regenerate(replace(config, engine="builtin")).out)
    assert [row["draftline"]["record"] for row in rows] == list(range(6))
    assert [row["messages"][-1]["content"].startswith("re: p") for row in rows].count(True) == 5


@pytest.mark.parametrize(
    ("is_found", "cause", "error"), [(True, "Free memory on device", RunError), (False, "not found", InputError)]
)
def test_only_auto_falls_back_and_it_says_what_that_costs(
    config, vllm, with_gpu, monkeypatch, caplog, is_found, cause, error
):
    vllm.configure(fault="crash")
    if not is_found:
        monkeypatch.setattr(vllm_backend, "find_vllm", lambda given: None)
    with pytest.raises(error, match=cause):
        regenerate(config)
    assert regenerate(replace(config, engine="auto")).kept == len(rows_of(config.out)) == 6
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert cause in warning and "For 6 answers of 9 tokens" in warning and warning.count(" hours") == 2


def test_auto_starts_no_engine_on_a_cpu(config, vllm):
    assert regenerate(replace(config, engine="auto")).kept == 6
    assert not vllm.launches()


def test_train_answers_in_its_own_precision_and_stops_the_engine_first(config, vllm, tmp_path, monkeypatch):
    gather = job.gather_documents

    def checked(*arguments, **options):
        prepared = gather(*arguments, **options)
        assert vllm.launches() and not vllm.survivors()
        return prepared

    monkeypatch.setattr(job, "gather_documents", checked)
    options = {"target": config.target, "data": config.data, "engine": "vllm", "vllm": config.vllm, **SMALL_RUN}
    train(TrainConfig(out=tmp_path / "run", steps=1, **options))
    (path,) = (tmp_path / "run" / "answers").iterdir()
    (launch,) = vllm.launches()
    assert is_whole(path) and (tmp_path / "run" / "logs" / "vllm-0.log").exists()
    assert last_value(launch["arguments"], "--dtype") == "float32"
    assert last_value(launch["arguments"], "--max-model-len") == "128"


@pytest.mark.gpu
def test_real_vllm_writes_the_targets_greedy_answers(tmp_path):
    if not find_vllm(None):
        pytest.skip("needs vLLM")
    target = tiny.save_target(tmp_path / "target", head_dim=64)
    (tmp_path / "target" / "generation_config.json").write_text(json.dumps({"repetition_penalty": 5.0}))
    engine_args = "--enforce-eager --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 100000000"
    options = {"engine": "vllm", "engine_args": engine_args, "max_new_tokens": 24}
    result = regenerate(
        RegenerateConfig(target=target, data=write_prompts(tmp_path, 40), out=tmp_path / "o", **options)
    )
    assert (result.kept, result.without_token_ids) == (40, 0)
    assert not [child for child in psutil.Process().children(recursive=True) if "vllm" in child.name().lower()]
    assert_greedy(target, result.out, 24)
