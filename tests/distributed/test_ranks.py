"""Real processes over gloo on loopback: every layout learns alike, and no death loses the run."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from draftline.cli import main
from tests import tiny
from tests.helpers import SMALL_RUN, read_losses, read_metrics

STEPS = 40

pytestmark = pytest.mark.usefixtures("warm_children")


@pytest.fixture(scope="module")
def flags(target, tmp_path_factory):
    """Four batches a step divide among neither three drafters nor five targets, and some batches have no anchor."""
    mute = {"messages": [{"role": "user", "content": "x" * 100}, {"role": "assistant", "content": ""}]}
    data = tiny.write_jsonl(tmp_path_factory.mktemp("data") / "chat.jsonl", [*tiny.conversations(60), *[mute] * 25])
    options = SMALL_RUN | {"target": target, "data": data, "steps": STEPS, "batches_per_step": 4}
    options |= {"checkpoint_every": 2, "validate_every": 3}
    return ["train", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert main([*flags, f"--out={folder}"]) == 0
    return read_metrics(folder)


@pytest.fixture(scope="module")
def undisturbed(flags, tmp_path_factory):
    """The losses of ranks that are new interpreters, as a user's are: `warm_children` applies only within a test."""
    folder = tmp_path_factory.mktemp("undisturbed")
    assert main([*flags, f"--out={folder}", *ranks(1, 2)]) == 0
    return read_losses(folder)


def ranks(targets, drafters):
    return [f"--target-ranks={targets}", f"--drafter-ranks={drafters}"]


def assert_learns_alike(folder, wanted, tolerance=1e-4):
    rows = read_metrics(folder)
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    for key in ("loss", "validation_loss"):
        assert [row.get(key, 0) for row in rows] == pytest.approx([row.get(key, 0) for row in wanted], abs=tolerance)
    # Clipping and the optimizers hide a gradient of the wrong scale from the losses.
    norms = [row["gradient_norm"] for row in rows]
    assert norms == pytest.approx([row["gradient_norm"] for row in wanted], rel=10 * tolerance)


def assert_speeds_are_possible(folder):
    """Whatever the machine's load, a rank waits for a part of the time, and works for more than a trace of it."""
    for row in read_metrics(folder):
        assert 0 <= row["drafter_waiting"] <= 1 and 0 <= row.get("target_waiting", 0) <= 1, row
        assert row["tokens_per_second"] <= row["drafter_tokens_per_second"] < 1e6 * row["tokens_per_second"], row


def wait_for(condition, seconds=240, interval=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


class Running:
    def __init__(self, folder, arguments, module=("draftline",)):
        self.folder = folder
        self.process = subprocess.Popen(
            [sys.executable, "-m", *module, *arguments, f"--out={folder}"], stderr=subprocess.PIPE, text=True
        )
        self.family = []

    def reach(self, step):
        metrics = self.folder / "metrics.jsonl"
        wait_for(
            lambda: self.process.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") >= step)
        )
        assert self.process.poll() is None, self.process.stderr.read()
        self.family = psutil.Process(self.process.pid).children(recursive=True)

    def pid_of(self, rank):
        return int(re.findall(r"process (\d+)", (self.folder / f"logs/rank-{rank}.log").read_text())[-1])

    def finish(self, seconds=240):
        """The exit status and what the user saw, once no process is left."""
        errors = self.process.communicate(timeout=seconds)[1]
        wait_for(lambda: not any(map(is_alive, self.family)), 30)
        return self.process.returncode, errors


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start(flags, tmp_path):
    started = []

    def start(*more, **settings):
        started.append(Running(tmp_path / "run", [*flags, *more], **settings))
        return started[-1]

    yield start
    for running in started:
        running.process.kill()


@pytest.mark.parametrize("split", [(0, 2), (1, 1), (2, 3)])
def test_layouts_agree(flags, alone, tmp_path, split):
    assert main([*flags, f"--out={tmp_path}", *ranks(*split)]) == 0
    assert_learns_alike(tmp_path, alone)
    assert_speeds_are_possible(tmp_path)
    last = read_metrics(tmp_path)[-1]
    assert last["validation_acceptance_length"] == alone[-1]["validation_acceptance_length"]
    assert last["drafter_tokens_per_second"] > 0 and ("target_waiting" in last) == (split[0] > 0)


def test_five_and_three_agree_stop_on_a_signal_and_resume_as_one(flags, alone, start):
    running = start(*ranks(5, 3))
    running.reach(1)
    addresses = {link.laddr.ip for process in running.family for link in process.net_connections()}
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    running.reach(17)
    running.process.send_signal(signal.SIGINT)
    status, errors = running.finish()
    saved = len(read_losses(running.folder))
    assert status == 130 and "Traceback" not in errors and saved < STEPS
    assert f"Step {saved} of {STEPS}" in (running.folder / "report.html").read_text() and "targets wait" in errors
    assert max((running.folder / "checkpoints").iterdir()).name == f"step-{saved:08}"
    assert main([*flags, f"--out={running.folder}"]) == 0
    assert_learns_alike(running.folder, alone)


def test_kills_lose_nothing(undisturbed, start):
    for step, rank, name in [
        (3, 0, "target rank 0"),
        (10, 2, "drafter rank 2"),
        (15, 1, "drafter rank 1"),
        (22, None, ""),
    ]:
        running = start(*ranks(1, 2))
        running.reach(step)
        victim, checkpoints = (
            running.process.pid if rank is None else running.pid_of(rank),
            running.folder / "checkpoints",
        )
        if rank == 1:  # in the middle of saving
            wait_for(lambda: any(checkpoints.glob("step-*.partial")), interval=0.001)  # noqa: B023
        os.kill(victim, signal.SIGKILL)
        status, errors = running.finish(30)
        assert status not in (0, 2) and "Traceback" not in errors, errors
        assert rank is None or re.findall(r"\w+ rank \d was killed", errors) == [f"{name} was killed"]
    running = start(*ranks(1, 2), "--max-restarts=1")
    running.reach(29)
    os.kill(running.pid_of(2), signal.SIGKILL)
    status, errors = running.finish()
    assert status == 0 and "Restart 1 of 1" in errors
    assert read_losses(running.folder) == undisturbed
    assert_speeds_are_possible(running.folder)


def test_a_stalled_rank_ends_in_a_timeout_with_stack_dumps(start):
    running = start(*ranks(1, 2), "--timeout=3")
    running.reach(8)
    os.kill(running.pid_of(0), signal.SIGSTOP)
    status, errors = running.finish(60)
    assert status == 1 and "target rank 0 stalled" in errors
    for rank in range(3):
        assert "most recent call first" in (running.folder / f"logs/rank-{rank}.log").read_text()


def test_two_torchrun_agents_train_and_restart_after_a_kill(undisturbed, start, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", str(max(1, os.cpu_count() // 3))))
    torchrun = ["torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    agents = [start(*ranks(1, 2), module=[*torchrun, f"--nproc-per-node={n}", "-m", "draftline"]) for n in (1, 2)]
    agents[0].reach(9)
    os.kill(agents[0].pid_of(2), signal.SIGKILL)
    outcomes = [agent.finish() for agent in agents]
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert any("Resuming after step" in errors for _, errors in outcomes)
    assert read_losses(agents[0].folder) == undisturbed


@pytest.mark.gpu
def test_five_and_three_over_nccl(flags, tmp_path):
    on_gpu = [*flags, "--device=cuda", "--precision=bf16"]
    assert main([*on_gpu, f"--out={tmp_path}/many", *ranks(5, 3)]) == 0
    assert "triton attention, one CUDA graph" in (tmp_path / "many/logs/rank-5.log").read_text()
    assert main([*on_gpu, f"--out={tmp_path}/one", "--drafter-ranks=1"]) == 0
    assert_learns_alike(tmp_path / "many", read_metrics(tmp_path / "one"), tolerance=0.02)
