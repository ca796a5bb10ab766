"""Put a steady load on one of our own vLLM servers, and record what it answers and how fast."""

import json
import time
from collections.abc import Collection
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from draftline.config import EvalConfig
from draftline.engine.client import LoopbackClient, Rejected, Unavailable
from draftline.engine.metrics import Counters, parse_counters
from draftline.engine.protocol import completion_request
from draftline.engine.vllm_process import VllmServer
from draftline.errors import InputError
from draftline.system.progress import advance

# A wave is as many requests as the concurrency. With few, the end of a pass, with fewer under way, would count for
# much. Many would only make a low concurrency slow to measure.
_MIN_WAVES = 4
_MAX_WAVES = 32
_MIN_WARM_UP_REQUESTS = 2
_MAX_WARM_UP_TOKENS = 128
_PREFILL_WARM_UP_TOKENS = 2


class Reply(NamedTuple):
    """One answer."""

    prompt_index: int
    tokens: list[int]
    seconds: float  # from sending the request


class Pass(NamedTuple):
    """The requests of one concurrency."""

    concurrency: int
    replies: list[Reply]  # in the order of sending, which is the same for every server
    seconds: float
    counters: Counters  # of these requests alone

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply.tokens) for reply in self.replies) / self.seconds

    @property
    def num_decoded(self) -> int:
        """The tokens that came from decoding steps. An answer's first comes from its prompt."""
        return sum(len(reply.tokens) - 1 for reply in self.replies)


class Measurement(NamedTuple):
    """All that one server did."""

    version: str
    passes: list[Pass]

    @property
    def widest_pass(self) -> Pass:
        """The first pass with the most prompts, from which acceptance is taken."""
        return max(self.passes, key=lambda one: len({reply.prompt_index for reply in one.replies}))


def choose_prompts(num_prompts: int, concurrency: int) -> list[int]:
    """The prompts to send: all, repeated if they are too few, or evenly spaced ones if they are too many."""
    max_requests = _MAX_WAVES * concurrency
    if num_prompts > max_requests:
        return [number * num_prompts // max_requests for number in range(max_requests)]
    num_requests = max(num_prompts, _MIN_WAVES * concurrency)
    return [number % num_prompts for number in range(num_requests)]


class Load:
    """The requests that every server gets."""

    def __init__(
        self, config: EvalConfig, prompts: list[list[int]], stop_tokens: Collection[int], model: str | None = None
    ) -> None:
        self.config = config
        self.model = model  # for requests to name
        self.prompts = prompts
        self.stop_tokens = stop_tokens
        self.concurrencies = list(dict.fromkeys(config.concurrency))

    def measure(self, server: VllmServer, label: str) -> Measurement:
        """Run a pass at each concurrency. `label` names the server in the progress display."""
        client = LoopbackClient(server.url, server.key, self.config.timeout)
        try:
            version = json.loads(client.send("/version"))["version"]
            passes = [self._run_pass(client, concurrency, label) for concurrency in self.concurrencies]
        except Rejected as error:
            raise InputError(f"vLLM refused a request ({error}). Check --engine-args and the prompts.") from error
        except Unavailable as error:
            raise server.failure(f"failed a request ({error})") from error
        return Measurement(version, passes)

    def _run_pass(self, client: LoopbackClient, concurrency: int, label: str) -> Pass:
        """Keep `concurrency` requests under way, after a warm-up in which kernels for such batches are compiled."""
        indices = choose_prompts(len(self.prompts), concurrency)
        max_tokens = self.config.max_new_tokens
        ask = partial(self._ask, client, max_tokens)
        ask_briefly = partial(self._ask, client, min(max_tokens, _MAX_WARM_UP_TOKENS))
        replies = []
        with ThreadPool(concurrency) as pool:  # its threads are daemons, so Ctrl-C does not wait for a request
            pool.map(ask_briefly, indices[: max(_MIN_WARM_UP_REQUESTS, concurrency)], chunksize=1)
            # vLLM compiles some kernels again for each class of prompt length, which stalls it for half a second.
            pool.map(partial(self._ask, client, _PREFILL_WARM_UP_TOKENS), dict.fromkeys(indices), chunksize=1)
            before = _read_counters(client)
            start = time.perf_counter()
            for reply in pool.imap(ask, indices):
                replies.append(reply)
                advance(f"Concurrency {concurrency}", len(replies), len(indices), label)
            seconds = time.perf_counter() - start
        return Pass(concurrency, replies, seconds, _read_counters(client).since(before))

    def _ask(self, client: LoopbackClient, max_tokens: int, index: int) -> Reply:
        config = self.config
        seed = config.seed + index
        body = completion_request(
            self.prompts[index], max_tokens, config.temperature, seed, self.stop_tokens, self.model
        )
        start = time.perf_counter()
        tokens = client.complete(body)
        return Reply(index, tokens, time.perf_counter() - start)


def _read_counters(client: LoopbackClient) -> Counters:
    return parse_counters(client.send("/metrics").decode())
