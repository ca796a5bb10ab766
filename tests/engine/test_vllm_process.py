"""Owning the engine's process, against a stand-in executable."""

import logging
import os
import signal
import subprocess
import sys
import time

import pytest

from draftline.engine import vllm_log
from draftline.engine.vllm_process import EngineFailed, find_vllm, running_vllm
from draftline.errors import InputError
from tests.engine.stand_in import StandIn


@pytest.fixture
def vllm(tmp_path):
    return StandIn(tmp_path / "environment")


def run(vllm, tmp_path, gpu_sets=(None,), timeout=60):
    logs = [tmp_path / f"logs/vllm-{number}.log" for number in range(len(gpu_sets))]
    return running_vllm(vllm.executable, ["model"], gpu_sets, logs, timeout)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_copies_run_on_loopback_on_their_own_gpus_and_leave_nothing_behind(vllm, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    caplog.set_level(logging.INFO, "draftline")
    with run(vllm, tmp_path, [["5", "3"], ["0", "1"]]) as servers:
        assert all(server.is_healthy() for server in servers)
        assert len(vllm.survivors()) == 4
    assert vllm.survivors() == []
    environments = [launch["environment"] for launch in vllm.launches()]
    assert sorted(environment["CUDA_VISIBLE_DEVICES"] for environment in environments) == ["0,1", "5,3"]
    assert environments[0]["VLLM_NO_USAGE_STATS"] == "1" and "TORCHELASTIC_USE_AGENT_STORE" not in environments[0]
    assert vllm.launches()[0]["arguments"][:4] == ["serve", "model", "--host", "127.0.0.1"]
    logged = (tmp_path / "logs/vllm-1.log").read_text()
    assert "Loading weights" in logged and servers[1].key not in logged
    assert "Starting vLLM 2/2" in caplog.text


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [
        ("crash", 60, r"did not start: ValueError: Free memory on device is less than desired\. Its log is .*vllm-0"),
        ("stall", 0.5, "silent for 2 s.*--timeout"),
    ],
)
def test_a_failed_start_quotes_its_cause_and_leaves_no_child(vllm, tmp_path, fault, timeout, cause):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/vllm-0.log").write_text("ValueError: that of an earlier launch\n")
    vllm.configure(fault=fault)
    with pytest.raises(EngineFailed, match=cause) as failure, run(vllm, tmp_path, timeout=timeout):
        pytest.fail("it started")
    assert "earlier" not in str(failure.value)
    assert vllm.survivors() == []


def test_a_killed_server_is_named_and_its_child_is_killed_too(vllm, tmp_path):
    with run(vllm, tmp_path) as (server,):
        os.kill(vllm.launches()[0]["pids"][0], signal.SIGKILL)
        wait_until(lambda: server.has_exited)
        assert "killed by SIGKILL" in str(server.failure("died"))
        assert len(vllm.survivors()) == 1
    assert vllm.survivors() == []


def test_the_engine_does_not_outlive_a_sigkill_of_ours(vllm, tmp_path):
    code = (
        "import pathlib, sys, time; from draftline.engine.vllm_process import VllmServer; "
        "server = VllmServer(pathlib.Path(sys.argv[1]), ['model'], None, pathlib.Path(sys.argv[2])); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", code, vllm.executable, tmp_path / "log"]) as owner:
        try:
            wait_until(lambda: len(vllm.survivors()) == 2)
        finally:
            owner.kill()
    wait_until(lambda: not vllm.survivors())


def test_it_is_found_by_path_by_environment_or_on_path(vllm, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_vllm(None) is None
    assert find_vllm(str(vllm.executable)) == find_vllm(str(vllm.folder)) == vllm.executable
    with pytest.raises(InputError, match="not an executable"):
        find_vllm(str(tmp_path / "nowhere"))
    monkeypatch.setenv("PATH", str(vllm.executable.parent))
    assert find_vllm(None) == vllm.executable


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("usage: vllm\nvllm: error: unrecognized arguments: --fast\n", "vllm: error: unrecognized arguments: --fast"),
        (
            "\x1b[0;36m(APIServer pid=1)\x1b[0;0m pydantic.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=1)   Value error, the length is too great\n",
            "pydantic.ValidationError: 1 validation error for ModelConfig Value error, the length is too great",
        ),
        (
            "WARNING 01-31 09:00:00 [client.py:1] engine core exited unexpectedly\nEngineDeadError: See above\nBye\n",
            "engine core exited unexpectedly",
        ),
        ("INFO 01-31 09:00:00 [loader.py:1] Loading weights\n", None),
    ],
)
def test_the_cause_is_read_from_the_log(log, cause):
    assert vllm_log.root_cause(log) == cause
