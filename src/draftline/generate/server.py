"""The answer backend for someone else's server: OpenAI-compatible chat completions."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message, read_messages, says_something
from draftline.engine.client import Client, Rejected, Unavailable
from draftline.engine.listing import Listing, find_adapter_model, is_base_of_adapter
from draftline.engine.protocol import EXTRA_SAMPLING, STANDARD_SAMPLING, chat_request, read_token_ids
from draftline.errors import InputError, RunError
from draftline.generate.dialogue import FAILED, REJECTED, Assignment, Dialogue, Limits, ServerModel
from draftline.generate.threads import map_unordered
from draftline.system.progress import log
from draftline.target.source import Source

_ENDPOINT = "/chat/completions"
_FAILURES_BEFORE_PROBE = 8  # records in a row
_PROBE = Conversation([{"role": "user", "content": "Hello"}])
_PROBE_TOKENS = 16
_PROBE_ATTEMPTS = 3
_VLLM_NEEDS_TOOL_CHOICE = "--enable-auto-tool-choice"  # in its refusal


class _ServerFailure(Unusable):
    """A record's fault that may also mean that the server is down."""


class _Completion(NamedTuple):
    """What we use of a chat completion. Only `answer` has been checked."""

    answer: Message
    finish_reason: Any
    token_ids: Any
    prompt_token_ids: Any
    num_prompt_tokens: Any


class ServerBackend:
    """An `AnswerBackend` that sends messages to `--server`, which applies its own chat template."""

    runs_on_cpu = False
    reads_weights = False

    def __init__(self, config: RegenerateConfig, chat: Chat, source: Source) -> None:
        self.config = config
        self.chat = chat
        self.source = source

    def answer(self, dialogues: Iterable[Dialogue], assignment: Assignment) -> Generator[Dialogue, None, None]:
        """Yield the dialogues as they finish, with at most `--concurrency` under way."""
        config = self.config
        earlier_model = assignment.earlier_model
        assert config.server
        if earlier_model and config.server_model and config.server_model != earlier_model.name:
            raise _other_model(earlier_model, ServerModel(config.server_model))
        waiting = iter(dialogues)
        first = next(waiting, None)
        if first is None:
            return  # a finished job needs no server
        with closing(Client(config.server, config.timeout)) as client:
            session = _Session(client, config, self.source, self.chat, assignment.limits)
            if earlier_model and session.model != earlier_model:
                raise _other_model(earlier_model, session.model)
            finished = map_unordered(session.finish, chain([first], waiting), config.concurrency)
            yield from _while_server_is_up(finished, session)


def _other_model(earlier: ServerModel, present: ServerModel) -> InputError:
    return InputError(
        f"The answers so far were written by the model {earlier}, and the rest would be by {present}. "
        f"Serve the first again and give --server-model {earlier.name}, or choose another --out."
    )


def _while_server_is_up(finished: Iterator[Dialogue], session: "_Session") -> Iterator[Dialogue]:
    """Pass the dialogues on, and raise `RunError` once the server is down.

    Failures in a row do not prove that: a resumed job meets all the records that failed before, one after another.
    So a request of our own decides.
    """
    num_failures = 0
    has_warned = False
    for dialogue in finished:
        fault = dialogue.fault
        if fault is None:
            num_failures = 0
        elif isinstance(fault, _ServerFailure):
            num_failures += 1
        if fault and num_failures == _FAILURES_BEFORE_PROBE:
            problem = f"The server has failed on {num_failures} records in a row ({fault.detail})"
            if not session.is_up():
                raise RunError(f"{problem}. Once it is well, the same command carries on.")
            if not has_warned:
                log.warning(f"{problem}. It answers a short test prompt, so the job goes on without them.")
                has_warned = True
            num_failures = 0
        yield dialogue


class _Session:
    """One job's requests to a server, whose model and limits it looks up first. Many threads share it."""

    def __init__(self, client: Client, config: RegenerateConfig, source: Source, chat: Chat, limits: Limits) -> None:
        self.client = client
        self.config = config
        self.chat = chat
        listed = client.list_models()
        self.model = _choose_model(config, source, listed)
        entry = listed.get(self.model.name, {})
        parent = listed.get(str(entry.get("parent")), {})  # an adapter's entry leaves the length to its base's
        max_length = entry.get("max_model_len") or parent.get("max_model_len")
        self.limits = limits
        if type(max_length) is int:
            self.limits = replace(limits, max_length=min(limits.max_length, max_length))
        self._optional_fields = _optional_fields(entry.get("owned_by"))
        # vLLM refuses tools without this unless it has a parser for calls. Others would leave the tools out of the
        # prompt, or keep the model from calling them.
        self._tool_choice = "none" if entry.get("owned_by") == "vllm" else None
        self._has_warned_of_template = False

    def finish(self, dialogue: Dialogue) -> Dialogue:
        """Take a dialogue to its end, or give it a fault."""
        dialogue.server_model = self.model
        try:
            while dialogue.prompt:
                self._answer_turn(dialogue)
        except Unusable as fault:
            dialogue.fault = fault
        except Unavailable as error:
            dialogue.fault = _ServerFailure(FAILED, str(error))
        except Rejected as error:
            if error.status in (404, 405):
                raise InputError(
                    f"The server at {self.client.url} has no chat completions for the model {self.model.name} "
                    f"({error}). Check --server and --server-model."
                ) from error
            dialogue.fault = Unusable(REJECTED, str(error))
        return dialogue

    def is_up(self) -> bool:
        """Whether the server deals with a short prompt of our own. /models would answer with a dead engine too."""
        body = chat_request(self.model.name, _PROBE, _PROBE_TOKENS, self.config.temperature, seed=1)
        try:
            reply = self.client.request(_ENDPOINT, body, attempts=_PROBE_ATTEMPTS, attempts_when_busy=_PROBE_ATTEMPTS)
            _read_completion(reply)
        except (Unavailable, _ServerFailure):
            return False
        except (Rejected, Unusable):
            pass  # it is working, and dislikes this prompt
        return True

    def _answer_turn(self, dialogue: Dialogue) -> None:
        self.limits.check_room(dialogue.prompt)  # the server may have fewer positions than the target
        completion = _read_completion(self._request(dialogue))
        self._warn_of_other_template(completion, dialogue.prompt)
        answer = completion.answer
        is_cut = completion.finish_reason == "length"
        if self._tokens_match(completion.token_ids, answer, is_cut=is_cut):
            answer = self.chat.with_tokens(answer, completion.token_ids)
        if not says_something(answer):
            raise Unusable("the server's answer is empty")
        dialogue.add(answer, is_cut, self.chat, self.limits)

    def _request(self, dialogue: Dialogue) -> dict[str, Any]:
        """Ask for the next answer, with as many optional fields as the server takes."""
        max_tokens = self.limits.max_tokens_after(dialogue.prompt)
        seed = 1 + (self.config.seed * 1_000_003 + dialogue.number) % (2**31 - 1)
        conversation = dialogue.so_far()
        tool_choice = self._tool_choice
        body = chat_request(self.model.name, conversation, max_tokens, self.config.temperature, seed, tool_choice)
        choices = self._optional_fields
        while True:
            try:
                reply = self.client.request(_ENDPOINT, body | choices[0])
            except Rejected as error:
                if tool_choice is None and _VLLM_NEEDS_TOOL_CHOICE in str(error):  # vLLM behind a gateway
                    self._tool_choice = "none"
                    return self._request(dialogue)
                if len(choices) == 1:
                    raise
                choices = choices[1:]
                continue
            if len(choices) < len(self._optional_fields):  # it was fields that the server refused, and not the prompt
                self._optional_fields = choices
                log.warning("The server refuses some sampling settings, so its own defaults may shape the answers.")
            return reply

    def _warn_of_other_template(self, completion: _Completion, prompt: list[int]) -> None:
        """Warn, once, if the server's tokens for a prompt are not ours."""
        if completion.prompt_token_ids:
            differs = completion.prompt_token_ids != prompt
        else:
            differs = completion.num_prompt_tokens not in (None, 0, len(prompt))
        if differs and not self._has_warned_of_template:
            self._has_warned_of_template = True
            log.warning(
                f"The server makes other tokens of a prompt than {self.config.target} does, so its answers may fit "
                "worse. Check that it runs this model, with the same chat template and options."
            )

    def _tokens_match(self, tokens: Any, answer: Message, *, is_cut: bool) -> bool:
        """Whether `tokens` are the whole of the answer in the target's vocabulary."""
        if not isinstance(tokens, list) or not tokens:
            return False
        if not all(type(token) is int and 0 <= token < self.chat.vocabulary_size for token in tokens):
            return False
        if not is_cut and tokens[-1] not in self.chat.stop_tokens:
            return False
        text = self.chat.template.decode(tokens)
        reasoning = answer.get("reasoning_content", "")
        return answer["content"].strip() in text and reasoning.strip() in text


def _optional_fields(owner: Any) -> list[dict[str, Any]]:
    """The sets of fields to try, the fullest first. They pin the sampling settings and ask for token ids."""
    extensions: dict[str, Any] = {"return_token_ids": True}
    if owner == "llamacpp":  # it gives token ids with log-probabilities, and has its own name for the penalty
        extensions = {"logprobs": True, "repeat_penalty": 1.0}
    return [STANDARD_SAMPLING | EXTRA_SAMPLING | extensions, STANDARD_SAMPLING, {}]


def _choose_model(config: RegenerateConfig, source: Source, listed: Listing) -> ServerModel:
    """`--server-model`, or else the adapter's model, or else the server's only model, or else `--target`."""
    if source.adapter is not None:
        adapter = source.adapter.name
        if config.server_model is None:
            remedy = "If the server has it under another name, or merged, give that name as --server-model."
            return ServerModel(find_adapter_model(listed, adapter, source.name, str(config.server), remedy))
        if is_base_of_adapter(listed, config.server_model, adapter):
            raise InputError(
                f"--server-model {config.server_model} is the base model, which answers without the adapter "
                f"{adapter}. Leave --server-model out."
            )
    if len(listed) != 1:
        return ServerModel(config.server_model or config.target)
    (only_model,) = listed
    if config.server_model and config.server_model != only_model:
        return ServerModel(config.server_model, served_as=only_model)
    return ServerModel(only_model)


def _read_completion(reply: dict[str, Any]) -> _Completion:
    """Read a reply in any server's dialect. Raises `Unusable` if it holds no answer."""
    try:
        choice = reply["choices"][0]
        (answer,) = read_messages([choice["message"] | {"role": "assistant"}])
        usage = reply.get("usage") or {}
        completion = _Completion(
            answer=answer,
            finish_reason=choice.get("finish_reason"),
            token_ids=read_token_ids(choice),
            prompt_token_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
            num_prompt_tokens=usage.get("prompt_tokens"),
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _ServerFailure(FAILED, "the reply is not a chat completion") from error
    if completion.finish_reason in ("abort", "error"):
        raise _ServerFailure(FAILED, f"finish_reason is {completion.finish_reason}")
    if completion.finish_reason == "content_filter":  # a working server's verdict on this one prompt
        raise Unusable(FAILED, "finish_reason is content_filter")
    return completion
