"""Convert a message, in any of the spellings in use, to the one spelling that chat templates read."""

from typing import Any

from draftline.data.read.faults import Unreadable, Unusable
from draftline.data.read.parts import (
    MARK_KEYS,
    MEDIA,
    REASONING_KEYS,
    Content,
    is_nonzero,
    is_typed_parts,
    read_content,
    read_mark,
    read_reasoning,
    read_result,
)
from draftline.data.read.tools import CALL_ID_KEYS, UNPLACED_CALL, read_call, remove_null_arguments, split_call_text
from draftline.data.read.values import Fields, as_list, as_text, decoded, first_of, plain_keys, plain_name

# `role` and `content` always. Where they apply: `reasoning_content`, `tool_calls`, `tool_call_id`, `name`,
# `weight` (0, on an answer that is context only), `finish_reason` ("length", on an answer that says it was cut), and
# `token_ids` with `token_check` (see `Chat.with_tokens`).
Message = dict[str, Any]

FINISH_KEYS = ("finish_reason", "stop_reason", "done_reason")
# The target did not end such an answer itself: a limit or a filter did.
_CUT_REASONS = (
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded", "incomplete"),
    *("abort", "content_filter", "content_filtered", "guardrail_intervened", "safety", "recitation"),
)

# Each role's spellings. A `call` and a `thought` are pieces of an assistant's turn.
_ROLE_SPELLINGS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response", "tool_result"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_ROLE_OF_ITEM = {"function_call": "call", "function_call_output": "tool", "reasoning": "thought"}  # Responses API
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "content_parts")
_SPAN_KEYS = ("train_detail", "training_detail")  # axolotl's marks on spans of characters
_READ_KEYS = frozenset(
    [
        *(*_ROLE_KEYS, *_CONTENT_KEYS, *REASONING_KEYS, *MARK_KEYS, *_SPAN_KEYS, *FINISH_KEYS, *CALL_ID_KEYS),
        *("type", "status", "name", "tool_calls", "function_call", "arguments", "output"),
    ]
)


def says_something(message: Message) -> bool:
    """Whether a message has text, reasoning, tool calls or token ids."""
    if message["content"].strip():
        return True
    return any(key in message for key in ("reasoning_content", "tool_calls", "token_ids"))


def is_cut(finish_reason: Any) -> bool:
    """Whether an answer that ended for this reason, in any vendor's words, lacks its end-of-turn token."""
    if isinstance(finish_reason, dict):  # SGLang's
        finish_reason = finish_reason.get("type")
    return isinstance(finish_reason, str) and finish_reason.strip().lower() in _CUT_REASONS


def is_message(value: Any) -> bool:
    """Whether `value` is a message or an item of the Responses API, and not a part of a message's content."""
    if not isinstance(value, dict):
        return False
    entry = plain_keys(value)
    if "role" in entry or "from" in entry or "parts" in entry:
        return True
    if entry.get("type") == "reasoning":
        return "summary" in entry or isinstance(entry.get("content"), list)
    return str(entry.get("type")).endswith(("_call", "_call_output")) and ("call_id" in entry or "status" in entry)


def read_messages(entries: Any) -> list[Message]:
    """A list of messages, in the spelling that chat templates read."""
    return MessageReader().read(entries)


class MessageReader:
    """Reads the messages of one record, and notes what it could not put into them."""

    def __init__(self) -> None:
        self.unused_keys: set[str] = set()
        self.is_partly_supervised = False  # some answer has pieces to supervise and pieces not to
        self._is_padded = False  # a question has an answer's keys as nulls, as in an Arrow table
        self._calls_given_as_objects: list[dict[str, Any]] = []

    def read(self, entries: Any, weights: list[Any] | None = None) -> list[Message]:
        """Convert a list of messages. `weights`, if given, has one for each of them or for each answer."""
        if not isinstance(entries, list):
            raise Unreadable("messages are not a list")
        if weights is not None:
            entries = _with_weights(entries, weights)
        messages: list[Message] = []
        previous_role = None
        for entry in entries:
            if _is_plain(entry):
                role = entry["role"]
                new_messages = [{"role": role, "content": entry["content"]}]
            else:
                role, new_messages = self._read_entry(entry)
            if _continues_turn(previous_role, role) and new_messages[0]["role"] == "assistant":
                self._join(messages[-1], new_messages.pop(0))
            messages += new_messages
            previous_role = role
        return messages

    def remove_padding(self, tools: list[Any] | None) -> None:
        """Take Arrow's nulls out of the calls that were read. Arguments that came as text are the model's own."""
        for call in self._calls_given_as_objects:
            remove_null_arguments(call, tools, is_padded=self._is_padded)

    def _read_entry(self, given: Any) -> tuple[str, list[Message]]:
        """One entry's role and messages. It gives several if its content holds the results of tools."""
        entry = _plain_entry(given)
        role = _read_role(entry)
        if entry.get("images") or entry.get("image") or entry.get("audio"):
            raise Unusable(MEDIA)
        self._is_padded |= role == "user" and given.get("tool_calls", "") is None
        self._note_unused(entry)

        content = _read_entry_content(role, entry)
        message: Message = {"role": role, "content": content.text}
        if role in ("assistant", "call", "thought"):
            message["role"] = "assistant"
            self._add_answer_fields(message, entry, content)
        elif content.tool_calls or entry.get("tool_calls"):
            raise Unusable(UNPLACED_CALL, f"in a message of the {role}")
        elif role == "user" and not content.tool_results and not content.text.strip():
            raise Unreadable("empty prompt")
        if entry.get("name") and "arguments" not in entry:
            message["name"] = as_text(entry["name"])
        if role != "call" and (call_id := first_of(entry, *CALL_ID_KEYS)):
            message["tool_call_id"] = as_text(call_id)

        if role == "tool":  # what the message says of a result holds for the part that wraps it
            content.tool_results = [message | result for result in content.tool_results]
        if content.tool_results and not says_something(message):
            return "tool", content.tool_results
        return role, [*content.tool_results, message]

    def _note_unused(self, entry: Fields) -> None:
        for key in entry.keys() - _READ_KEYS:
            is_ours = key in ("token_ids", "token_check") and "token_check" in entry
            if not is_ours and entry[key] not in ("", [], {}):
                self.unused_keys.add(key)

    def _add_answer_fields(self, message: Message, entry: Fields, content: Content) -> None:
        """Give an assistant's `message` the reasoning, tool calls, weight and token ids that `entry` has."""
        reasoning = content.reasoning
        for key in REASONING_KEYS:
            if entry.get(key):
                reasoning = read_reasoning(entry[key])
                break
        if reasoning:
            message["reasoning_content"] = reasoning

        calls = content.tool_calls + as_list(decoded(entry.get("tool_calls") or entry.get("function_call")) or [])
        for given in calls:
            call, came_as_text = read_call(given)
            message.setdefault("tool_calls", []).append(call)
            if not came_as_text and "token_check" not in entry:
                self._calls_given_as_objects.append(call)
        if calls and message["content"].strip() == "null":  # Azure writes a missing text so
            message["content"] = ""

        if not self._is_supervised(entry, content):
            message["weight"] = 0
        if is_cut(first_of(entry, *FINISH_KEYS, "status")):
            message["finish_reason"] = "length"
        if "token_check" in entry and "token_ids" in entry:
            message["token_ids"] = entry["token_ids"]
            message["token_check"] = entry["token_check"]

    def _is_supervised(self, entry: Fields, content: Content) -> bool:
        """What an answer's marks say. A part without a mark follows its message."""
        default = read_mark(entry) is not False
        part_marks = set(content.marks)
        for span in as_list(first_of(entry, *_SPAN_KEYS) or []):
            part_marks.add(read_mark(_plain_entry(span)))
        marks = {default if mark is None else mark for mark in part_marks}
        self.is_partly_supervised |= len(marks) > 1
        if not marks:
            return default
        return any(marks)

    def _join(self, turn: Message, piece: Message) -> None:
        """Add to an assistant's turn the text, reasoning or calls that were logged as the next message."""
        if says_something(turn) and says_something(piece):
            self.is_partly_supervised |= ("weight" in turn) != ("weight" in piece)
        for key, value in piece.items():
            if key in ("content", "reasoning_content", "tool_calls") and key in turn:
                turn[key] += value
            else:
                turn.setdefault(key, value)


def _is_plain(entry: Any) -> bool:
    """Whether a message needs no converting, as most do not."""
    if type(entry) is not dict or len(entry) != 2 or entry.get("role") not in ("user", "assistant", "system"):
        return False
    content = entry.get("content")
    return type(content) is str and bool(content) and not content.isspace()


def _plain_entry(entry: Any) -> Fields:
    if not isinstance(entry, dict):
        raise Unreadable("a message is not an object")
    return plain_keys(entry)


def _continues_turn(previous_role: str | None, role: str) -> bool:
    """Whether two entries are one turn, which a target writes as its reasoning, then its text, then its calls."""
    if role == "call":
        return previous_role in ("thought", "assistant", "call")
    return previous_role == "thought" and role in ("thought", "assistant")


def _with_weights(entries: list[Any], weights: list[Any]) -> list[Any]:
    """Mark as context the entries whose weight is 0."""
    weighted = [_plain_entry(entry) for entry in entries]
    marked = weighted
    if len(weights) != len(marked):
        marked = [entry for entry in weighted if _read_role(entry) in ("assistant", "call")]
    if len(weights) != len(marked):
        raise Unreadable("a mask does not fit the messages", f"{len(weights)} marks for {len(entries)} messages")
    for entry, weight in zip(marked, weights, strict=True):
        if not is_nonzero(weight):
            entry["weight"] = 0
    return weighted


def _read_role(entry: Fields) -> str:
    spelling = first_of(entry, *_ROLE_KEYS)
    if isinstance(spelling, str) and (role := _ROLE_OF.get(plain_name(spelling))):
        return role
    if spelling is None:
        item_type = str(entry.get("type"))
        if item_type in _ROLE_OF_ITEM:
            return _ROLE_OF_ITEM[item_type]
        if item_type.endswith(("_call", "_call_output")):
            raise Unusable(UNPLACED_CALL, item_type)
        if "parts" in entry:  # Gemini lets the user's role be left out
            return "user"
    raise Unreadable("unknown role", repr(spelling))


def _read_entry_content(role: str, entry: Fields) -> Content:
    value = first_of(entry, *_CONTENT_KEYS)
    if role == "thought":  # its `summary` is not what the target wrote
        return Content(reasoning=read_reasoning(value))
    if role == "call":
        if "name" in entry and "arguments" in entry:
            return Content(tool_calls=[entry])
        if isinstance(value, str):
            reasoning, calls = split_call_text(value)
            return Content(reasoning=reasoning, tool_calls=calls)
        return Content(tool_calls=as_list(value or []))
    if role == "tool" and value is None:
        value = entry.get("output")
    if value is None and role != "assistant":
        raise Unreadable("a message has no content")
    if role == "tool" and not is_typed_parts(value):
        return Content(read_result(value))
    return read_content(value)
