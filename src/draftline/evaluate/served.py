"""Tokens/s of a server with a drafter against one without, at several concurrencies."""

import time
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from draftline.config import EvalConfig
from draftline.data.chat.templated import may_be_templated
from draftline.data.read.conversations import Conversation, Form
from draftline.data.read.faults import Unusable
from draftline.engine.client import Client, Rejected, Unavailable
from draftline.engine.listing import Listing, find_adapter_model, list_adapter_models
from draftline.engine.protocol import chat_request
from draftline.errors import InputError, RunError
from draftline.system.hub import find_adapter, locate_target
from draftline.system.progress import advance, log
from draftline.target.source import Source

# At least this many times the concurrency are sent, so that the end, with fewer under way, counts for little.
_MIN_WAVES = 4
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")

# Messages, which the server templates, or the tokens of text that is templated already.
_Prompt = Conversation | list[int]


@dataclass(frozen=True)
class Served:
    """The two servers compared at one concurrency."""

    concurrency: int
    requests: int
    tokens_per_second: float  # completion tokens of all requests, over the time from the first sent to the last done
    baseline_tokens_per_second: float
    speedup: float
    same_text: float | None  # the share of answers that equal the baseline's; None when sampling


class _Reply(NamedTuple):
    text: tuple[Any, ...]  # a completion's text, or a message's value of each of `_TEXT_FIELDS`
    num_tokens: int


class _Measurement(NamedTuple):
    tokens_per_second: float
    replies: list[_Reply]  # in the prompts' order


class _Server:
    """One of the two servers that are compared."""

    def __init__(self, client: Client, config: EvalConfig) -> None:
        self.client = client
        self.config = config
        self.model = _choose_model(client, config)

    def ask(self, prompt: _Prompt) -> _Reply:
        """Send one request, and only once: waiting to send it again would be measured too."""
        url = self.client.url
        flag = self.client.flag
        path, body = self._request_for(prompt)
        try:
            reply = self.client.request(path, body, attempts=1, attempts_when_busy=1)
        except Rejected as error:
            raise InputError(f"{url} refused a prompt ({error}). Check {flag} and the prompts.") from error
        except Unavailable as error:
            raise RunError(f"{url} failed ({error}). If it is overloaded, lower --concurrency.") from error
        try:
            text = _read_text(reply["choices"][0], prompt)
            return _Reply(text, int(reply["usage"]["completion_tokens"]))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{url} gave no completion with a count of tokens. Check {flag}.") from error

    def _request_for(self, prompt: _Prompt) -> tuple[str, dict[str, Any]]:
        """The endpoint and the body. Both kinds of request leave the other sampling settings to the server."""
        config = self.config
        seed = config.seed + 1
        if isinstance(prompt, Conversation):
            return "/chat/completions", chat_request(
                self.model, prompt, config.max_new_tokens, config.temperature, seed
            )
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": config.max_new_tokens,
            "temperature": config.temperature,
        }
        if config.temperature:
            body["seed"] = seed
        return "/completions", body

    def measure(self, prompts: list[_Prompt], concurrency: int) -> _Measurement:
        """Time the answers to all `prompts`, with `concurrency` of them under way."""
        task = f"{self.client.flag} at concurrency {concurrency}"
        replies = []
        with ThreadPool(concurrency) as pool:  # its threads are daemons, so Ctrl-C does not wait for a request
            start = time.perf_counter()
            for reply in pool.imap(self.ask, prompts):
                replies.append(reply)
                advance(task, len(replies), len(prompts))
            seconds = time.perf_counter() - start
        num_tokens = sum(reply.num_tokens for reply in replies)
        if not num_tokens:
            raise InputError(f"{self.client.url} counted no tokens in its answers. Check {self.client.flag}.")
        return _Measurement(num_tokens / seconds, replies)


def _read_text(choice: dict[str, Any], prompt: _Prompt) -> tuple[Any, ...]:
    if isinstance(prompt, Conversation):
        return tuple(choice["message"].get(name) for name in _TEXT_FIELDS)
    return (choice["text"],)


def _tokenise_templated(config: EvalConfig, conversations: list[Conversation]) -> list[_Prompt]:
    """Replace each templated prompt by its tokens. The target's tokenizer is opened only if there may be one."""
    prompts: list[_Prompt] = list(conversations)
    suspects = {
        index: conversation
        for index, conversation in enumerate(conversations)
        if conversation.form is Form.TEMPLATED or may_be_templated(conversation)
    }
    if not suspects:
        return prompts
    try:
        chat = Source.open(config).chat
    except InputError as error:
        if any(conversation.form is not Form.PROMPT for conversation in suspects.values()):
            raise InputError(
                f"{config.prompts} has templated text, which needs the target's tokenizer. {error}"
            ) from error
        log.warning(
            f"Some prompts begin like templated text. They are sent as messages, since the target cannot tell: {error}"
        )
        return prompts
    for index, conversation in suspects.items():
        try:
            interpreted = chat.interpret(conversation)
            assert isinstance(interpreted, Conversation)
            if interpreted.form is Form.TEMPLATED:
                prompts[index] = chat.prompt_tokens(interpreted)
        except Unusable as reason:
            raise InputError(f"Prompt {index + 1} of {config.prompts}: {reason}. Correct or remove it.") from reason
    return prompts


def _choose_model(client: Client, config: EvalConfig) -> str:
    """The adapter's model, or else `--target` if it is listed, or else the first."""
    listed = client.list_models()
    remedy = f"If {client.flag} has it merged, give the merged model as --target, without an adapter."
    if config.adapter:
        return find_adapter_model(listed, config.adapter, config.target, client.url, remedy)
    if _is_adapter(config.target, listed):
        return find_adapter_model(listed, config.target, None, client.url, remedy)
    if listed and config.target not in listed:
        return next(iter(listed))
    return config.target


def _is_adapter(target: str, listed: Listing) -> bool:
    """Whether `--target` is an adapter, by its folder or by the server's list. Nothing is fetched to tell."""
    if find_adapter(Path(target).expanduser()):
        return locate_target(target) is None
    return any(listed[name].get("parent") for name in list_adapter_models(listed, target))


def compare_servers(config: EvalConfig, conversations: list[Conversation]) -> list[Served]:
    """Measure `--server` against `--baseline-server` at each concurrency."""
    assert config.server and config.baseline_server
    prompts = _tokenise_templated(config, conversations)
    with (
        closing(Client(config.server, config.timeout, "--server")) as client,
        closing(Client(config.baseline_server, config.timeout, "--baseline-server")) as baseline_client,
    ):
        server = _Server(client, config)
        baseline = _Server(baseline_client, config)
        # A first request may compile kernels.
        server.ask(prompts[0])
        baseline.ask(prompts[0])
        return [_compare(server, baseline, prompts, concurrency) for concurrency in config.concurrency]


def _compare(server: _Server, baseline: _Server, prompts: list[_Prompt], concurrency: int) -> Served:
    """Measure one server at a time, since they may share a machine."""
    num_requests = max(len(prompts), _MIN_WAVES * concurrency)
    requests = list(islice(cycle(prompts), num_requests))
    with_drafter = server.measure(requests, concurrency)
    without_drafter = baseline.measure(requests, concurrency)
    same_text = None
    if not server.config.temperature:
        pairs = zip(with_drafter.replies, without_drafter.replies, strict=True)
        same_text = sum(reply.text == expected.text for reply, expected in pairs) / num_requests
    return Served(
        concurrency=concurrency,
        requests=num_requests,
        tokens_per_second=with_drafter.tokens_per_second,
        baseline_tokens_per_second=without_drafter.tokens_per_second,
        speedup=with_drafter.tokens_per_second / without_drafter.tokens_per_second,
        same_text=same_text,
    )
