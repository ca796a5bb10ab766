"""Find out, through the store, which rank the others are waiting for.

A collective that hangs does not say who is missing. So a rank whose wait has timed out calls the roll, and a thread in
every rank answers whether that rank is waiting too. The cause is a rank that is silent (frozen, or on a lost node) or,
if all answer, one that is still working.
"""

import threading
import time
from contextlib import suppress

import torch.distributed as dist

from draftline.distributed.layout import Layout
from draftline.distributed.watchdog import PeerLost, Watchdog

_CALL_KEY = "roll-call"
_WAITING = "waiting"
_WORKING = "working"
_SECONDS_BETWEEN_POLLS = 1.0
_SECONDS_TO_ANSWER = 4.0


class RollCall:
    """One rank's part in the roll call. It is called once at most, since the run ends afterwards."""

    def __init__(self, store: dist.Store, layout: Layout, rank: int, watchdog: Watchdog) -> None:
        # A connection of its own: the rank may be blocked in the original.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._layout = layout
        self._rank = rank
        self._watchdog = watchdog
        self._closed = threading.Event()
        self._listener = threading.Thread(target=self._answer_when_called, name="roll call", daemon=True)
        self._listener.start()

    def close(self) -> None:
        """Stop answering. Call this before the process that hosts the store may exit."""
        self._closed.set()
        self._listener.join(_SECONDS_TO_ANSWER)

    def explain_timeout(self, message: str) -> PeerLost:
        """Call the roll, and return the error for a wait that timed out, with the missing ranks named."""
        answers = self._call()
        if answers is None:
            return PeerLost(message)
        absent_ranks = [rank for rank in range(self._layout.size) if rank not in answers]
        if not absent_ranks:
            absent_ranks = [rank for rank, answer in answers.items() if answer == _WORKING]
        if not absent_ranks:
            return PeerLost(
                f"{message}, although every rank had arrived. That points to the network or a GPU: "
                "run with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
            )
        names = ", ".join(self._layout.name(rank) for rank in absent_ranks)
        return PeerLost(f"{message}: {names} did not arrive", absent_ranks)

    def _answer_when_called(self) -> None:
        with suppress(RuntimeError):  # the store has gone; the lifelines report why
            while not self._closed.wait(_SECONDS_BETWEEN_POLLS):
                if self._store.check([_CALL_KEY]):
                    answer = _WAITING if self._watchdog.is_waiting else _WORKING
                    self._store.set(_answer_key(self._rank), answer)
                    return

    def _call(self) -> dict[int, str] | None:
        """Return the answers by rank, or None if the roll cannot be called."""
        if self._closed.is_set():
            return None
        answers: dict[int, str] = {}
        finished = threading.Event()

        def collect() -> None:
            with suppress(RuntimeError):
                self._store.set(_CALL_KEY, "")
                time.sleep(_SECONDS_TO_ANSWER)
                for rank in range(self._layout.size):
                    if self._store.check([_answer_key(rank)]):
                        answers[rank] = self._store.get(_answer_key(rank)).decode()
                finished.set()

        # In a thread, because the store never replies if the node that hosts it is the one that was lost.
        threading.Thread(target=collect, daemon=True).start()
        if finished.wait(2 * _SECONDS_TO_ANSWER):
            return answers
        return None


def _answer_key(rank: int) -> str:
    return f"{_CALL_KEY}/{rank}"
