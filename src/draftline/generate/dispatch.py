"""Keep running copies of vLLM full of requests, and notice when one of them dies or stalls.

Threads only wait on their connections. Templating and bookkeeping stay in the calling thread, so nothing is locked.
"""

import json
import queue
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.data.read.faults import Unusable
from draftline.engine.client import LoopbackClient, Rejected, Unavailable
from draftline.engine.protocol import completion_request
from draftline.engine.vllm_process import EngineFailed, VllmServer
from draftline.generate.dialogue import FAILED, REJECTED, Dialogue, Limits
from draftline.system.progress import log

_ATTEMPTS = 3  # for a request that fails while its engine is healthy
_POLL_SECONDS = 0.25


@dataclass
class _Copy:
    """One running engine."""

    server: VllmServer
    client: LoopbackClient
    num_under_way: int = 0
    silent_seconds: float = 0.0  # since its last reply, while it had requests


class _Reply(NamedTuple):
    copy: _Copy
    dialogue: Dialogue
    attempt: int
    outcome: list[int] | Exception


class Dispatcher:
    """Takes dialogues to their ends on the least loaded copies.

    A request has no deadline, since it may queue for long. A copy has one: it must finish some answer within --timeout.
    """

    def __init__(
        self, servers: list[VllmServer], config: RegenerateConfig, chat: Chat, limits: Limits, model: str | None = None
    ) -> None:
        self.config = config
        self.model = model  # for requests to name
        self.chat = chat
        self.num_tokens = 0  # in the answers so far
        self.limits = _within_engine(limits, servers[0], config.timeout)
        self._copies = [_Copy(server, LoopbackClient(server.url, server.key)) for server in servers]
        self._replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
        self._num_under_way = 0

    def answer(self, dialogues: Iterable[Dialogue], max_under_way: int) -> Generator[Dialogue, None, None]:
        """Yield each dialogue once, finished or with its fault. Raises `EngineFailed`."""
        for dialogue in dialogues:
            try:
                self.limits.check_room(dialogue.prompt)  # the engine may have fewer positions than the target
            except Unusable as fault:
                dialogue.fault = fault
                yield dialogue
                continue
            self._send(min(self._copies, key=lambda copy: copy.num_under_way), dialogue)
            yield from self._receive_down_to(max_under_way - 1)
        yield from self._receive_down_to(0)

    def _receive_down_to(self, num_under_way: int) -> Iterator[Dialogue]:
        while self._num_under_way > num_under_way:
            reply = self._next_reply()
            if self._take(reply):
                yield reply.dialogue

    def _send(self, copy: _Copy, dialogue: Dialogue, attempt: int = 1) -> None:
        max_tokens = self.limits.max_tokens_after(dialogue.prompt)
        seed = dialogue.sampling_seed(self.config.seed)
        body = completion_request(
            dialogue.prompt, max_tokens, self.config.temperature, seed, self.chat.stop_tokens, self.model
        )
        copy.num_under_way += 1
        self._num_under_way += 1
        threading.Thread(target=self._request, args=(copy, dialogue, attempt, body), daemon=True).start()

    def _request(self, copy: _Copy, dialogue: Dialogue, attempt: int, body: dict[str, Any]) -> None:
        """Runs in a thread of its own, which ends with the engine at the latest."""
        outcome: list[int] | Exception
        try:
            outcome = copy.client.complete(body)
        except Exception as error:
            outcome = error
        self._replies.put(_Reply(copy, dialogue, attempt, outcome))

    def _next_reply(self) -> _Reply:
        while True:
            began = time.monotonic()
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._check_alive()
                self._count_silence(_POLL_SECONDS)
                continue
            reply.copy.num_under_way -= 1
            self._num_under_way -= 1
            # The cap keeps a suspension of this process from counting against the engines.
            self._count_silence(min(time.monotonic() - began, _POLL_SECONDS), apart_from=reply.copy)
            return reply

    def _check_alive(self) -> None:
        for copy in self._copies:
            if copy.server.has_exited:
                raise _death_of(copy.server)

    def _count_silence(self, seconds: float, apart_from: _Copy | None = None) -> None:
        """Add time spent waiting to each copy that owes an answer, and raise if one has stalled."""
        for copy in self._copies:
            if copy is apart_from or not copy.num_under_way:
                copy.silent_seconds = 0.0
                continue
            copy.silent_seconds += seconds
            if copy.silent_seconds > self.config.timeout:
                what = f"finished no answer in {self.config.timeout:g} s (--timeout allows more)"
                raise _resumable(copy.server.failure(what))

    def _take(self, reply: _Reply) -> bool:
        """Give a reply to its dialogue, and say whether that has ended. If not, its next request is under way."""
        copy, dialogue, attempt, outcome = reply
        if isinstance(outcome, Rejected):
            dialogue.fault = Unusable(REJECTED, str(outcome))
            return True
        if isinstance(outcome, Unavailable):
            if not copy.server.is_healthy():
                raise _death_of(copy.server)
            if attempt == _ATTEMPTS:
                dialogue.fault = Unusable(FAILED, str(outcome))
                return True
            self._send(copy, dialogue, attempt + 1)
            return False
        if isinstance(outcome, Exception):
            raise outcome
        self.num_tokens += len(outcome)
        dialogue.add_tokens(outcome, self.chat, self.limits)
        if not dialogue.prompt:
            return True
        self._send(copy, dialogue)  # this copy has the earlier turns in its prefix cache
        return False


def _within_engine(limits: Limits, server: VllmServer, timeout: float) -> Limits:
    """`limits`, cut to the length that the engine has settled on. It refuses a request that could run past that."""
    try:
        listed = json.loads(LoopbackClient(server.url, server.key, timeout).send("/v1/models"))
        max_length = listed["data"][0].get("max_model_len")
    except (Rejected, Unavailable, LookupError, TypeError, ValueError) as error:
        raise server.failure(f"did not list its model ({error})") from error
    if not max_length or max_length >= limits.max_length:
        return limits
    log.warning(f"vLLM takes only {max_length:,} tokens in a sequence here, so longer ones are cut or dropped.")
    return replace(limits, max_length=max_length)


def _death_of(server: VllmServer) -> EngineFailed:
    return _resumable(server.death("died while answering"))


def _resumable(failure: EngineFailed) -> EngineFailed:
    return EngineFailed(f"{failure} The answers so far are kept, and the same command carries on.")
