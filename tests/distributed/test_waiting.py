"""How long a rank may wait, and who is blamed when the wait is in vain."""

import os
import queue
import signal
import threading
import time
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from draftline.distributed import group, roll_call, watchdog
from draftline.distributed.group import RankGroup
from draftline.distributed.layout import Layout
from draftline.distributed.network import FOREVER
from draftline.distributed.roll_call import RollCall
from draftline.distributed.stopping import StopRequest
from draftline.distributed.watchdog import Watchdog
from draftline.errors import RunError


def test_forever_outlasts_any_run_and_overflows_nothing(monkeypatch):
    assert timedelta(days=5 * 365) < FOREVER
    assert FOREVER // timedelta(milliseconds=1) % 2**32 == 2**31 - 1  # what poll() gets from TCPStore
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    store.set_timeout(FOREVER)
    received = queue.SimpleQueue()

    def exchange(rank):
        process_group = dist.ProcessGroupGloo(store, rank, 2, FOREVER)
        tensor = torch.full((1,), float(rank))
        if rank == 0:
            process_group.recv([tensor], 1, 0).wait()
        else:
            time.sleep(0.2)  # a deadline that has overflowed lies in the past, and fails the receive at once
            process_group.send([tensor], 0, 0).wait()
        process_group.barrier().wait()
        received.put(tensor.item())

    # Daemons, because a rank whose peer has failed would really wait for ever.
    threads = [threading.Thread(target=exchange, args=(rank,), daemon=True) for rank in range(2)]
    for thread in threads:
        thread.start()
    assert [received.get(timeout=20) for _ in threads] == [1, 1]
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("collective", ["sum_to", "broadcast"])
def test_a_collective_that_returns_at_once_is_still_waited_for(monkeypatch, collective):
    """With NCCL, a rank blocks in the synchronize that follows. Its own earlier kernels are not others' fault."""
    ranks = RankGroup(ranks=(0, 1))
    calls = []
    monkeypatch.setattr(group, "synchronize", lambda device: calls.append(("synchronize", ranks.watchdog.is_waiting)))
    for name in ("reduce", "broadcast"):
        monkeypatch.setattr(dist, name, lambda *arguments, **options: calls.append("queued"))
    getattr(ranks, collective)(0, torch.ones(1))
    assert calls == [("synchronize", False), "queued", ("synchronize", True)]


@pytest.mark.parametrize(
    ("states", "absent_ranks", "words"),
    [
        (["waiting", "working", "waiting"], [1], "drafter rank 1 did not arrive"),
        (["waiting", "working", "frozen"], [2], "drafter rank 2 did not arrive"),
        (["waiting", "waiting", "waiting"], [], "every rank had arrived"),
    ],
)
def test_the_roll_call_names_who_is_missing(monkeypatch, states, absent_ranks, words):
    monkeypatch.setattr(roll_call, "_SECONDS_BETWEEN_POLLS", 0.01)
    monkeypatch.setattr(roll_call, "_SECONDS_TO_ANSWER", 0.5)
    store = dist.HashStore()
    roll_calls = []
    with ExitStack() as stack:
        for rank, state in enumerate(states):
            dog = Watchdog()
            if state == "waiting":
                stack.enter_context(dog.waiting())
            if state != "frozen":
                roll_calls.append(RollCall(store, Layout(1, 2), rank, dog))
                stack.callback(roll_calls[-1].close)
        error = roll_calls[0].explain_timeout("timed out")
    assert error.absent_ranks == absent_ranks and words in str(error)


def test_a_connection_that_hangs_ends_with_advice(monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_BETWEEN_CHECKS", 0.01)
    monkeypatch.setattr(watchdog, "_SECONDS_TO_CONNECT", 0.01)
    errors = queue.SimpleQueue()
    dog = Watchdog()
    with dog.watch(600, errors.put), dog.connecting("Set the interface."):
        assert str(errors.get(timeout=30)).endswith("Set the interface.")


def test_a_network_error_of_nccl_names_its_interface():
    with pytest.raises(RunError, match=r"(?s)ncclSystemError.*NCCL_SOCKET_IFNAME"), RankGroup().waiting():
        raise dist.DistBackendError("NCCL error\nncclSystemError: System call (e.g. socket, malloc) failed")


def test_a_rank_whose_wrapper_script_dies_is_asked_to_stop_and_not_ended(monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_BETWEEN_CHECKS", 0.01)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    stop = StopRequest()
    errors = []
    with stop.listening(), Watchdog().watch(600, errors.append):
        monkeypatch.setattr(os, "getppid", lambda: -1)
        while not stop.signal_number and not errors:
            time.sleep(0.01)
    assert stop.signal_number == signal.SIGTERM and not errors


def test_a_second_ctrl_c_interrupts_unless_a_parent_may_have_passed_it_on(monkeypatch):
    assert threading.current_thread() is threading.main_thread()

    def press_twice():
        stop = StopRequest()
        try:
            with stop.listening():
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return "interrupted"
        return stop.signal_number

    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert press_twice() == "interrupted"
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert press_twice() == signal.SIGINT
