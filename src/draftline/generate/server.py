"""Answer through an OpenAI-compatible server's chat completions."""

import queue
import threading
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message, read_messages, says_something
from draftline.engine.client import Client, Rejected, Unavailable
from draftline.engine.protocol import chat_request
from draftline.errors import InputError, RunError
from draftline.generate.dialogue import Dialogue, Limits
from draftline.system.progress import log

FAILED = "the server kept failing (the same command tries again)"
_FAILURES_IN_A_ROW = 8  # records; more than this is the server's fault and not theirs


class Server:
    def __init__(self, config: RegenerateConfig, chat: Chat, limits: Limits) -> None:
        assert config.server
        self.config, self.chat, self.client = config, chat, Client(config.server, config.timeout)
        listed = self.client.list_models()
        only = next(iter(listed)) if len(listed) == 1 else None
        self.model = config.server_model or only or config.target
        entry = listed.get(self.model, {})
        positions = entry.get("max_model_len")
        self.limits = (
            replace(limits, max_length=min(limits.max_length, positions)) if type(positions) is int else limits
        )
        # llama.cpp gives token ids with its log-probabilities. vLLM has a switch, which others ignore or refuse.
        self._asking_for_ids = {"logprobs": True} if entry.get("owned_by") == "llamacpp" else {"return_token_ids": True}
        self._has_warned = False

    def finish(self, dialogue: Dialogue) -> Dialogue:
        """Take a dialogue to its end, or give it a fault."""
        try:
            while dialogue.prompt:
                if len(dialogue.prompt) >= self.limits.max_length:
                    raise Unusable(f"no room for an answer within {self.limits.max_length:,} tokens")
                dialogue.add(*self._read_reply(self._ask(dialogue), dialogue), self.chat, self.limits)
        except Unusable as fault:
            dialogue.fault = fault
        except Unavailable as error:
            dialogue.fault = Unusable(FAILED, str(error))
        except Rejected as error:
            if error.status in (404, 405):
                raise InputError(
                    f"The server at {self.client.url} has no chat completions for the model {self.model} ({error}). "
                    "Check --server and --server-model."
                ) from error
            dialogue.fault = Unusable("rejected by the server", str(error))
        return dialogue

    def _ask(self, dialogue: Dialogue) -> dict[str, Any]:
        room = min(dialogue.room, self.limits.max_length - len(dialogue.prompt))
        seed = 1 + (self.config.seed * 1_000_003 + dialogue.number) % (2**31 - 1)
        body = chat_request(self.model, dialogue.so_far(), room, self.config.temperature, seed)
        if asking := self._asking_for_ids:
            try:
                return self.client.request("/chat/completions", body | asking)
            except Rejected:
                pass
        reply = self.client.request("/chat/completions", body)
        self._asking_for_ids = {}
        return reply

    def _read_reply(self, reply: dict[str, Any], dialogue: Dialogue) -> tuple[Message, bool]:
        try:
            choice = reply["choices"][0]
            (answer,) = read_messages([choice["message"] | {"role": "assistant"}])
            served_prompt = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
            num_served = (reply.get("usage") or {}).get("prompt_tokens")
            tokens = choice.get("token_ids") or [
                entry.get("id") for entry in (choice.get("logprobs") or {}).get("content") or ()
            ]
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Unusable(FAILED, "the reply is not a chat completion") from error
        ending = choice.get("finish_reason")
        if ending in ("abort", "error", "content_filter"):
            raise Unusable(FAILED, f"finish_reason is {ending}")
        is_other = (
            served_prompt != dialogue.prompt if served_prompt else num_served not in (None, 0, len(dialogue.prompt))
        )
        if is_other and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The server makes other tokens of a prompt than {self.config.target} does, so its answers may fit "
                "worse. Check that it runs this model, with the same chat template and options."
            )
        if self._spell(tokens, answer, is_cut=ending == "length"):
            answer = self.chat.with_tokens(answer, tokens)
        if not says_something(answer):
            raise Unusable("the server's answer is empty")
        return answer, ending == "length"

    def _spell(self, tokens: Any, answer: Message, *, is_cut: bool) -> bool:
        """Whether `tokens` are the whole of the answer in the target's vocabulary."""
        size = self.chat.vocabulary_size
        if not (
            isinstance(tokens, list) and tokens and all(type(token) is int and 0 <= token < size for token in tokens)
        ):
            return False
        text = self.chat.template.decode(tokens)
        parts = answer["content"], answer.get("reasoning_content", "")
        return all(part.strip() in text for part in parts) and (is_cut or tokens[-1] in self.chat.stop_tokens)


def answer_remotely(
    dialogues: Iterable[Dialogue], config: RegenerateConfig, chat: Chat, limits: Limits
) -> Generator[Dialogue, None, None]:
    """In the order in which they finish, with at most `--concurrency` under way."""
    server: Server | None = None
    finished: queue.SimpleQueue[Dialogue | Exception] = queue.SimpleQueue()
    num_open = num_failed = 0

    def work(server: Server, dialogue: Dialogue) -> None:
        try:
            finished.put(server.finish(dialogue))
        except Exception as error:
            finished.put(error)

    waiting = iter(dialogues)
    try:
        while True:
            while num_open < config.concurrency and (dialogue := next(waiting, None)):
                server = server or Server(config, chat, limits)  # a finished job needs none
                # Daemons, so that Ctrl-C does not wait for a stalled request.
                threading.Thread(target=work, args=(server, dialogue), daemon=True).start()
                num_open += 1
            if not num_open:
                return
            outcome, num_open = finished.get(), num_open - 1
            if isinstance(outcome, Exception):
                raise outcome
            if outcome.fault is None:
                num_failed = 0
            elif outcome.fault.reason == FAILED and (num_failed := num_failed + 1) >= _FAILURES_IN_A_ROW:
                raise RunError(
                    f"The server has failed on {num_failed} records in a row ({outcome.fault.detail}). "
                    "Once it is well, the same command carries on."
                )
            yield outcome
    finally:
        if server:
            server.client.closed.set()
