"""One message, in any of the spellings in use, to the one spelling that chat templates read."""

import ast
import functools
import json
import math
import re
from contextlib import suppress
from typing import Any

from draftline.data.read.faults import Unreadable, Unusable, load_json

# `role` and `content` always. Where they apply: `reasoning_content`, `tool_calls`, `tool_call_id`, `name`,
# `weight` (0, on an answer that is context only), and `token_ids` with `token_check` (see `Chat.with_tokens`).
Message = dict[str, Any]

MEDIA = "image, audio or video"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response", "tool_result"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_MEDIA_WORDS = re.compile("image|audio|video|file|document|inline_data")


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Tool Calls`, `tool-calls` and `toolCalls` all give `tool_calls`."""
    name = re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z]{2})", "_", name.strip())
    return re.sub(r"[\s-]+", "_", name.lower())


def plain_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """With plain names for keys, and without nulls."""
    present = [(plain_name(key), value) for key, value in entry.items() if value is not None]
    plain = dict(present)
    if len(plain) < len(present):
        raise Unreadable("keys that differ only in spelling", ", ".join(entry))
    return plain


def first_of(entry: dict[str, Any], *keys: str) -> Any:
    return next((entry[key] for key in keys if key in entry), None)


def decoded(value: Any) -> Any:
    """Tables, and many datasets, keep lists and objects as JSON in a string."""
    if not isinstance(value, str):
        return value
    if value.startswith(("[{'", "{'")):  # pandas writes them in Python's notation
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.dumps(ast.literal_eval(value))
    return load_json(value) if value.strip() else None


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise Unreadable("content is not text", type(value).__name__)


def says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or any(
        key in message for key in ("reasoning_content", "tool_calls", "token_ids")
    )


def read_messages(entries: Any) -> list[Message]:
    if not isinstance(entries, list):
        raise Unreadable("messages are not a list")
    messages: list[Message] = []
    was_call = False
    for entry in entries:
        if not isinstance(entry, dict):
            raise Unreadable("a message is not an object")
        entry = plain_keys(entry)
        name = first_of(entry, "role", "from", "speaker")
        role = _ROLE_OF.get(plain_name(name)) if isinstance(name, str) else None
        if role is None:
            raise Unreadable("unknown role", repr(name))
        if role == "call" and was_call:  # calls made together are one turn
            messages[-1]["tool_calls"] += _read_message(role, entry)[0]["tool_calls"]
        else:
            messages += _read_message(role, entry)
        was_call = role == "call"
    return messages


def read_tools(value: Any) -> list[Any] | None:
    tools = decoded(value) or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise Unreadable("tools are not a list of objects")
    return [tool if "function" in tool else _wrap_tool(tool) for tool in tools] or None


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _read_message(role: str, entry: dict[str, Any]) -> list[Message]:
    """Usually one message; more if its content holds the results of tools."""
    content = first_of(entry, "content", "value", "text", "parts")
    if any(entry.get(key) for key in ("images", "image", "audio")):
        raise Unusable(MEDIA)
    if role == "call":
        role, content, entry = "assistant", "", entry | {"tool_calls": content}
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    text, reasoning, calls, results = _read_content("" if content is None else content)
    message: Message = {"role": "assistant" if role == "call" else role, "content": text}
    if role == "assistant":
        _add_answer_fields(message, entry, reasoning, calls)
    elif content is None:
        raise Unreadable("a message has no content")
    elif role == "user" and not results and not text.strip():
        raise Unreadable("empty prompt")
    message |= {key: as_text(entry[key]) for key in ("name", "tool_call_id") if entry.get(key)}
    return results if results and not text else [*results, message]


def _add_answer_fields(message: Message, entry: dict[str, Any], reasoning: str, calls: list[Any]) -> None:
    if reasoning := as_text(next((entry[key] for key in REASONING_KEYS if entry.get(key)), reasoning)):
        message["reasoning_content"] = reasoning
    given = decoded(entry.get("tool_calls") or entry.get("function_call")) or []
    if calls := calls + (given if isinstance(given, list) else [given]):
        message["tool_calls"] = [_read_call(call) for call in calls]
    if not _is_trained(first_of(entry, "weight", "loss_weight", "loss", "train", "training")):
        message["weight"] = 0
    if "token_check" in entry and "token_ids" in entry:
        message |= {"token_ids": entry["token_ids"], "token_check": entry["token_check"]}


def _is_trained(weight: Any) -> bool:
    if isinstance(weight, str):
        try:
            weight = json.loads(weight.lower()[:20])
        except ValueError:
            raise Unreadable("weight is not a number", repr(weight)) from None
    if weight is not None and not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise Unreadable("weight is not a number", repr(weight))
    return weight != 0


def _is_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in parts]
    return bool(kinds) and all(kind.endswith("text") or _MEDIA_WORDS.match(kind) for kind in kinds)


def _read_content(content: Any) -> tuple[str, str, list[Any], list[Message]]:
    """Text, reasoning, calls of tools, and their results."""
    if not isinstance(content, list | dict):
        return as_text(content), "", [], []
    texts, thoughts, calls, results = [], [], [], []
    for part in content if isinstance(content, list) else [content]:
        part = plain_keys(part) if isinstance(part, dict) else {"text": part}
        kind = plain_name(str(part.get("type") or ("text" if "text" in part else next(iter(part), ""))))
        value = first_of(part, "text", "value", "content", kind)
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text(value))
        elif kind in REASONING_KEYS:
            thoughts.append(as_text(value))
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls.append(part if value is None else value)
        elif kind == "tool_result":
            entry = {"content": value or "", "tool_call_id": part.get("tool_use_id")}
            results += _read_message("tool", entry)
        elif _MEDIA_WORDS.search(kind):
            raise Unusable(MEDIA)
        else:
            raise Unreadable("unknown kind of content", repr(kind))
    return "".join(texts), "".join(thoughts), calls, results


def _read_call(call: Any) -> dict[str, Any]:
    call = decoded(call)
    call = plain_keys(call) if isinstance(call, dict) else {}
    function = plain_keys(call["function"]) if isinstance(call.get("function"), dict) else call
    if not isinstance(function.get("name"), str):
        raise Unreadable("a tool call has no name")
    try:  # engines decode the arguments before the template sees them
        arguments = decoded(first_of(function, "arguments", "parameters", "input", "args")) or {}
    except Unreadable as fault:
        raise Unreadable("a tool call has broken arguments", str(fault)) from None
    identity = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
