"""A conversation as a request for an OpenAI chat completion."""

from typing import Any

from draftline.data.chat.template import encode_arguments
from draftline.data.read.conversations import Conversation
from draftline.data.read.messages import Message

_OUR_OWN_KEYS = ("weight", "token_ids", "token_check")


def chat_request(
    model: str, conversation: Conversation, max_tokens: int, temperature: float, seed: int
) -> dict[str, Any]:
    """The request body for the conversation's next answer. `seed` must be above 0: some servers take 0 for none."""
    body: dict[str, Any] = {
        "model": model,
        "messages": _to_openai(conversation.prompt()),
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    if conversation.tools:
        body["tools"] = conversation.tools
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
