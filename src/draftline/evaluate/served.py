"""Tokens/s of a server with a drafter against one without, at several concurrencies."""

import time
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from draftline.config import EvalConfig
from draftline.data.read.conversations import Conversation
from draftline.engine.client import Client, Rejected, Unavailable
from draftline.engine.protocol import chat_request
from draftline.errors import InputError, RunError
from draftline.system.progress import advance

_WAVES = 4  # requests for each that is under way, at least, so that the thinning end counts for little


@dataclass(frozen=True)
class Served:
    concurrency: int
    requests: int
    tokens_per_second: float  # completion tokens of all requests, over the time from the first sent to the last done
    baseline_tokens_per_second: float
    speedup: float
    same_text: float | None  # the share of answers that equal the baseline's; None when sampling


class _Reply(NamedTuple):
    text: tuple[Any, ...]
    num_tokens: int


class _Server:
    def __init__(self, url: str, flag: str, config: EvalConfig) -> None:
        self.client, self.config = Client(url, config.timeout, flag), config
        listed = list(self.client.list_models())
        self.model = config.target if config.target in listed or not listed else listed[0]

    def ask(self, prompt: Conversation) -> _Reply:
        """A request is sent once: waiting to send it again would be measured too."""
        config, url, flag = self.config, self.client.url, self.client.flag
        body = chat_request(self.model, prompt, config.max_new_tokens, config.temperature, config.seed + 1)
        try:
            reply = self.client.request("/chat/completions", body, attempts=1, attempts_when_busy=1)
        except Rejected as error:
            raise InputError(f"{url} refused a prompt ({error}). Check {flag} and the prompts.") from error
        except Unavailable as error:
            raise RunError(f"{url} failed ({error}). If it is overloaded, lower --concurrency.") from error
        try:
            message, count = reply["choices"][0]["message"], int(reply["usage"]["completion_tokens"])
            return _Reply(tuple(message.get(key) for key in ("content", "reasoning", "reasoning_content")), count)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{url} gave no chat completion with a count of tokens. Check {flag}.") from error

    def measure(self, prompts: list[Conversation], concurrency: int) -> tuple[float, list[_Reply]]:
        replies, task = [], f"{self.client.flag} at concurrency {concurrency}"
        with ThreadPool(concurrency) as pool:  # its threads are daemons, so Ctrl-C does not wait for a request
            began = time.perf_counter()
            for reply in pool.imap(self.ask, prompts):
                replies.append(reply)
                advance(task, len(replies), len(prompts))
            seconds = time.perf_counter() - began
        if not any(reply.num_tokens for reply in replies):
            raise InputError(f"{self.client.url} counted no tokens in its answers. Check {self.client.flag}.")
        return sum(reply.num_tokens for reply in replies) / seconds, replies


def compare_servers(config: EvalConfig, prompts: list[Conversation]) -> list[Served]:
    """One server at a time, since they may share a machine."""
    assert config.server and config.baseline_server
    servers = _Server(config.server, "--server", config), _Server(config.baseline_server, "--baseline-server", config)
    for server in servers:
        server.ask(prompts[0])  # a first request may compile kernels
    results = []
    for concurrency in config.concurrency:
        sent = list(islice(cycle(prompts), max(len(prompts), _WAVES * concurrency)))
        (rate, replies), (baseline, wanted) = (server.measure(sent, concurrency) for server in servers)
        num_same = sum(a.text == b.text for a, b in zip(replies, wanted, strict=True))
        same = None if config.temperature else num_same / len(sent)
        results.append(Served(concurrency, len(sent), rate, baseline, rate / baseline, same))
    return results
