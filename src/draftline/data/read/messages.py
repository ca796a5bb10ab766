"""Convert a message, in any of the spellings in use, to the one spelling that chat templates read."""

import ast
import functools
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from draftline.data.read.faults import Unreadable, Unusable, load_json

# `role` and `content` always. Where they apply: `reasoning_content`, `tool_calls`, `tool_call_id`, `name`,
# `weight` (0, on an answer that is context only), and `token_ids` with `token_check` (see `Chat.with_tokens`).
Message = dict[str, Any]

MEDIA = "image, audio or video"  # the reason under which such a record is dropped
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# Each role's spellings. A `call` becomes an assistant's message with `tool_calls`.
_ROLE_SPELLINGS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response", "tool_result"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")
_MEDIA_TYPES = re.compile("image|audio|video|file|document|inline_data")


@dataclass(slots=True)
class _Content:
    """What a message's content holds, be it text or a list of typed parts."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Any] = field(default_factory=list)  # still in the record's spelling
    tool_results: list[Message] = field(default_factory=list)


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A key or a role in snake case: `Tool Calls`, `tool-calls` and `toolCalls` all give `tool_calls`."""
    name = re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z]{2})", "_", name.strip())
    return re.sub(r"[\s-]+", "_", name.lower())


def plain_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """A copy of `entry` with plain names for keys, and without nulls."""
    plain = {}
    for key, value in entry.items():
        if value is None:
            continue
        name = plain_name(key)
        if name in plain:
            raise Unreadable("keys that differ only in spelling", ", ".join(entry))
        plain[name] = value
    return plain


def first_of(entry: dict[str, Any], *keys: str) -> Any:
    """The value of the first of `keys` that `entry` has, or None."""
    for key in keys:
        if key in entry:
            return entry[key]
    return None


def decoded(value: Any) -> Any:
    """`value`, decoded if it is a string. Tables, and many datasets, keep lists and objects as JSON in a string."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    if value.startswith(("[{'", "{'")):  # pandas writes them in Python's notation
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.dumps(ast.literal_eval(value))
    return load_json(value)


def as_list(value: Any) -> list[Any]:
    """`value` if it is a list, or else a list of it alone."""
    if isinstance(value, list):
        return value
    return [value]


def as_text(value: Any) -> str:
    """A string as it is, or a number written out. Anything else makes the record unreadable."""
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise Unreadable("content is not text", type(value).__name__)


def says_something(message: Message) -> bool:
    """Whether a message has text, reasoning, tool calls or token ids."""
    if message["content"].strip():
        return True
    return any(key in message for key in ("reasoning_content", "tool_calls", "token_ids"))


def read_messages(entries: Any) -> list[Message]:
    """A record's list of messages, in the spelling that chat templates read."""
    if not isinstance(entries, list):
        raise Unreadable("messages are not a list")
    messages: list[Message] = []
    previous_role = None
    for entry in entries:
        if not isinstance(entry, dict):
            raise Unreadable("a message is not an object")
        entry = plain_keys(entry)
        role = _read_role(entry)
        new_messages = _read_message(role, entry)
        if role == "call" and previous_role == "call":  # calls made together are one turn
            for call in new_messages[0].get("tool_calls", []):
                messages[-1].setdefault("tool_calls", []).append(call)
        else:
            messages += new_messages
        previous_role = role
    return messages


def read_tools(value: Any) -> list[Any] | None:
    """A record's tool definitions in OpenAI's spelling, or None if it has none."""
    tools = decoded(value)
    if not tools:
        return None
    tools = as_list(tools)
    if not all(isinstance(tool, dict) for tool in tools):
        raise Unreadable("tools are not a list of objects")
    return [_read_tool(tool) for tool in tools]


def _read_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    function = {}
    for key, value in tool.items():
        if key == "input_schema":  # Anthropic's name
            function["parameters"] = value
        elif key != "type":
            function[key] = value
    return {"type": "function", "function": function}


def _read_role(entry: dict[str, Any]) -> str:
    spelling = first_of(entry, "role", "from", "speaker")
    if isinstance(spelling, str) and (role := _ROLE_OF.get(plain_name(spelling))):
        return role
    raise Unreadable("unknown role", repr(spelling))


def _read_message(role: str, entry: dict[str, Any]) -> list[Message]:
    """Convert one entry. It gives one message, or more if its content holds the results of tools."""
    if entry.get("images") or entry.get("image") or entry.get("audio"):
        raise Unusable(MEDIA)
    value = first_of(entry, "content", "value", "text", "parts")
    if role == "call":
        role = "assistant"
        entry = entry | {"tool_calls": value}
        value = ""
    if role == "tool" and isinstance(value, dict | list) and not _is_typed_parts(value):
        value = json.dumps(value, ensure_ascii=False)

    content = _read_content(value)
    message: Message = {"role": role, "content": content.text}
    if role == "assistant":
        _add_answer_fields(message, entry, content)
    elif value is None:
        raise Unreadable("a message has no content")
    elif role == "user" and not content.tool_results and not content.text.strip():
        raise Unreadable("empty prompt")
    for key in ("name", "tool_call_id"):
        if entry.get(key):
            message[key] = as_text(entry[key])

    if content.tool_results and not content.text:
        return content.tool_results
    return [*content.tool_results, message]


def _add_answer_fields(message: Message, entry: dict[str, Any], content: _Content) -> None:
    """Give an assistant's `message` the reasoning, tool calls, weight and token ids that `entry` has."""
    reasoning = content.reasoning
    for key in REASONING_KEYS:
        if entry.get(key):
            reasoning = as_text(entry[key])
            break
    if reasoning:
        message["reasoning_content"] = reasoning

    calls = content.tool_calls
    if listed_calls := decoded(entry.get("tool_calls") or entry.get("function_call")):
        calls = calls + as_list(listed_calls)
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]

    if not _is_supervised(first_of(entry, *_WEIGHT_KEYS)):
        message["weight"] = 0
    if "token_check" in entry and "token_ids" in entry:
        message["token_ids"] = entry["token_ids"]
        message["token_check"] = entry["token_check"]


def _is_supervised(weight: Any) -> bool:
    """Whether an answer of this weight is trained on. Only 0 and false, or their text, say no."""
    if isinstance(weight, str):
        try:
            weight = json.loads(weight.lower()[:20])
        except ValueError:
            raise Unreadable("weight is not a number", repr(weight)) from None
    if weight is None:
        return True
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise Unreadable("weight is not a number", repr(weight))
    return weight != 0


def _is_typed_parts(value: Any) -> bool:
    """Whether a tool's result is text or media in typed parts, rather than data of the tool's own."""
    parts = as_list(value)
    for part in parts:
        if not isinstance(part, dict):
            return False
        part_type = str(part.get("type"))
        if not part_type.endswith("text") and not _MEDIA_TYPES.match(part_type):
            return False
    return bool(parts)


def _read_content(value: Any) -> _Content:
    if value is None:
        return _Content()
    if not isinstance(value, list | dict):
        return _Content(as_text(value))
    content = _Content()
    texts = []
    thoughts = []
    for part in as_list(value):
        if not isinstance(part, dict):
            texts.append(as_text(part))
            continue
        part = plain_keys(part)
        part_type = _read_part_type(part)
        payload = first_of(part, "text", "value", "content", part_type)
        if part_type in ("text", "input_text", "output_text"):
            texts.append(as_text(payload))
        elif part_type in REASONING_KEYS:
            thoughts.append(as_text(payload))
        elif part_type in ("tool_call", "tool_use", "function_call"):
            content.tool_calls.append(part if payload is None else payload)
        elif part_type == "tool_result":
            result = {"content": payload or "", "tool_call_id": part.get("tool_use_id")}
            content.tool_results += _read_message("tool", result)
        elif _MEDIA_TYPES.search(part_type):
            raise Unusable(MEDIA)
        else:
            raise Unreadable("unknown kind of content", repr(part_type))
    content.text = "".join(texts)
    content.reasoning = "".join(thoughts)
    return content


def _read_part_type(part: dict[str, Any]) -> str:
    """A part's `type`. One that has none is text if it has that key, or else is named by its first key."""
    if part.get("type"):
        return plain_name(str(part["type"]))
    if "text" in part:
        return "text"
    return next(iter(part), "")


def _read_call(value: Any) -> dict[str, Any]:
    """One tool call in OpenAI's spelling, but with its arguments decoded, as engines give them to the template."""
    call = decoded(value)
    if not isinstance(call, dict):
        raise Unreadable("a tool call has no name")
    call = plain_keys(call)
    function = call
    if isinstance(call.get("function"), dict):
        function = plain_keys(call["function"])
    if not isinstance(function.get("name"), str):
        raise Unreadable("a tool call has no name")
    try:
        arguments = decoded(first_of(function, "arguments", "parameters", "input", "args")) or {}
    except Unreadable as fault:
        raise Unreadable("a tool call has broken arguments", str(fault)) from None

    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if isinstance(call.get("id"), str):
        return {"id": call["id"], **result}
    return result
