"""The bodies of OpenAI-compatible requests, and the token ids in their replies."""

from collections.abc import Collection
from typing import Any

from draftline.data.chat.template import encode_arguments
from draftline.data.read.conversations import Conversation
from draftline.data.read.messages import Message

_OUR_OWN_KEYS = ("weight", "token_ids", "token_check")

# What a request omits comes from the server's defaults or the model's generation_config.json. Verification applies no
# filter or penalty, so none may shape the answers. OpenAI's own protocol has the first group.
STANDARD_SAMPLING = {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
EXTRA_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


def completion_request(
    prompt: list[int],
    max_tokens: int,
    temperature: float,
    seed: int,
    stop_tokens: Collection[int],
    model: str | None = None,
) -> dict[str, Any]:
    """The body for /v1/completions: token ids in and out, so no template takes part.

    `model` is `ServedModel.request_name`. Without it, the server's base model answers.
    """
    body: dict[str, Any] = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "stop_token_ids": sorted(stop_tokens),
        "return_token_ids": True,
        **STANDARD_SAMPLING,
        **EXTRA_SAMPLING,
    }
    if model:
        body["model"] = model
    if temperature:  # a seed costs vLLM a generator of its own, which greedy decoding would not use
        body["seed"] = seed
    return body


def read_token_ids(choice: dict[str, Any]) -> list[Any]:
    """The answer's tokens in one of a reply's `choices`, as vLLM, SGLang or llama.cpp gives them. Empty if absent."""
    if tokens := choice.get("token_ids") or choice.get("response_token_ids"):
        return tokens
    logprobs = choice.get("logprobs") or {}
    return [entry.get("id") for entry in logprobs.get("content") or ()]


def chat_request(
    model: str,
    conversation: Conversation,
    max_tokens: int,
    temperature: float,
    seed: int,
    tool_choice: str | None = "none",
) -> dict[str, Any]:
    """The request body for the conversation's next answer. `seed` must be above 0: some servers take 0 for none.

    With `tool_choice` "none", vLLM shows the model its tools and returns calls as text. Without it, vLLM refuses tools
    unless it was started with a parser for calls.
    """
    body: dict[str, Any] = {
        "model": model,
        "messages": _to_openai(conversation.prompt()),
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    if conversation.tools:
        body["tools"] = conversation.tools
        if tool_choice:
            body["tool_choice"] = tool_choice
    if conversation.options:
        body["chat_template_kwargs"] = conversation.options
    if temperature:
        body["seed"] = seed
    return body


def _to_openai(messages: list[Message]) -> list[Message]:
    """The messages as the protocol wants them: arguments as JSON strings, and ids that tie results to calls."""
    converted = []
    open_call_ids: list[str] = []
    for turn, original in enumerate(messages):
        message = {key: value for key, value in original.items() if key not in _OUR_OWN_KEYS}
        if "tool_calls" in message:
            message["tool_calls"] = _with_ids(encode_arguments(message["tool_calls"]), turn)
            open_call_ids = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and open_call_ids:
            message.setdefault("tool_call_id", open_call_ids.pop(0))
        converted.append(message)
    return converted


def _with_ids(calls: list[dict[str, Any]], turn: int) -> list[dict[str, Any]]:
    """Give an id to each call that has none."""
    return [{"id": f"call{turn:03}{index:02}", **call} for index, call in enumerate(calls)]
