"""The life of ranks that torchrun or Slurm started: signals in each phase, closing work, refusals and blame.

The ranks are forked from one server that has imported everything, so a scenario takes about a second.
"""

import multiprocessing
import os
import signal
import socket
import time

import pytest

from draftline.distributed.rank import PEER_LOST
from tests.distributed.scripted_ranks import LAYOUT, run_rank

MAIN = LAYOUT.main_rank


class Ranks:
    def __init__(self, folder, hold_in=None, fail_in=None, timeout=600, **variables):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["draftline.train.launch", "pytest"])
        self.processes = []
        for rank in range(LAYOUT.size):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | variables
            self.processes.append(
                context.Process(target=run_rank, args=(folder, environment, hold_in, fail_in, timeout))
            )
            self.processes[-1].start()

    def wait_for(self, *marks):
        deadline = time.monotonic() + 120
        while not all((self.folder / mark).exists() for mark in marks):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def send(self, number, ranks):
        for rank in ranks:
            os.kill(self.processes[rank].pid, number)

    def go_on(self):
        (self.folder / "go").touch()

    def statuses(self, ranks=range(LAYOUT.size)):
        for rank in ranks:
            self.processes[rank].join(30)
        return [self.processes[rank].exitcode for rank in ranks]

    def errors(self, rank):
        return (self.folder / f"stderr-{rank}").read_text()


@pytest.fixture
def start(tmp_path):
    started = []

    def start(**scenario):
        started.append(Ranks(tmp_path, **scenario))
        return started[-1]

    yield start
    for process in started[0].processes:
        process.kill()
        process.join()


def test_all_ranks_stay_through_closing_work_that_outlasts_the_timeout(start, tmp_path):
    ranks = start(hold_in="closing", timeout=1)
    ranks.wait_for(f"closing-{MAIN}")
    time.sleep(2.6)  # a rank that only waits gets two timeouts
    assert all(process.is_alive() for process in ranks.processes)
    assert not list(tmp_path.glob("returned-*"))
    ranks.go_on()
    assert ranks.statuses() == [0, 0, 0]
    assert [(tmp_path / f"returned-{rank}").read_text() for rank in range(3)] == ["None", "result", "None"]


def test_a_failure_in_closing_work_ends_all_ranks(start):
    ranks = start(fail_in="closing")
    assert ranks.statuses() == [PEER_LOST, 2, PEER_LOST]
    assert "drafter rank 1: Refused while closing." in ranks.errors(MAIN)


@pytest.mark.parametrize(
    ("phase", "number", "rank"),
    [("preparing", signal.SIGINT, 2), ("loading", signal.SIGTERM, MAIN), ("closing", signal.SIGTERM, 2)],
)
def test_a_signal_ends_all_ranks_when_there_is_nothing_to_save(start, phase, number, rank):
    ranks = start(hold_in=phase)
    ranks.wait_for(f"{phase}-{MAIN}")
    time.sleep(0.1)  # for the others to block in their wait
    ranks.send(number, [rank])
    wanted = [PEER_LOST] * 3
    wanted[rank] = -number
    assert ranks.statuses() == wanted


def test_a_signal_to_the_whole_job_lets_the_drafters_save_after_the_targets_last_round(start, tmp_path):
    ranks = start(hold_in="training")
    ranks.wait_for("sent-0", "training-1", "training-2")
    for _ in range(2):  # from the scheduler, and again from torchrun
        time.sleep(0.2)
        ranks.send(signal.SIGTERM, range(3))
    ranks.go_on()
    assert ranks.statuses() == [128 + signal.SIGTERM] * 3
    assert (tmp_path / f"saved-{MAIN}").exists() and not (tmp_path / f"closing-{MAIN}").exists()


def test_a_refused_folder_gets_no_file_from_any_rank(start, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.toml").write_text("mine")
    ranks = start()
    assert ranks.statuses() == [PEER_LOST, 2, PEER_LOST]
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["config.toml"]
    assert "--out" in ranks.errors(MAIN) and "Traceback" not in ranks.errors(MAIN)


def test_a_frozen_rank_is_named_by_one_that_waited(start):
    ranks = start(hold_in="training", timeout=1)
    ranks.wait_for("sent-0", "training-1", "training-2")
    ranks.send(signal.SIGSTOP, [MAIN])
    assert ranks.statuses([0]) == [PEER_LOST]
    assert "drafter rank 1 did not arrive" in ranks.errors(0)


def test_a_failure_to_connect_across_nodes_names_the_interface(start):
    ranks = start(LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="absent0")
    assert 0 not in ranks.statuses()
    assert any("GLOO_SOCKET_IFNAME is absent0. On every node" in ranks.errors(rank) for rank in range(3))
