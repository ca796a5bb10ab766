"""A conversation as a request for a chat completion."""

from typing import Any

from draftline.data.chat.template import encode_arguments
from draftline.data.read.conversations import Conversation
from draftline.data.read.messages import Message


def chat_request(
    model: str, conversation: Conversation, max_tokens: int, temperature: float, seed: int
) -> dict[str, Any]:
    """For the conversation's next answer. `seed` is above 0, which some servers take for none."""
    body = {"model": model, "messages": _to_openai(conversation.prompt()), "max_tokens": max_tokens}
    extras = {"tools": conversation.tools, "chat_template_kwargs": conversation.options, "seed": temperature and seed}
    return body | {"temperature": temperature} | {key: value for key, value in extras.items() if value}


def _to_openai(messages: list[Message]) -> list[Message]:
    """The protocol wants arguments as JSON strings, and ids that tie each result to its call."""
    converted, unanswered = [], []
    for turn, message in enumerate(messages):
        message = {key: value for key, value in message.items() if key not in ("weight", "token_ids", "token_check")}
        if "tool_calls" in message:
            calls = encode_arguments(message["tool_calls"])
            message["tool_calls"] = [{"id": f"call{turn:03}{index:02}"} | call for index, call in enumerate(calls)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        converted.append(message)
    return converted
