"""Read a message's content, be it text or a list of typed parts, and the marks that say whether to supervise it."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from draftline.data.read.faults import Unreadable, Unusable
from draftline.data.read.tools import CALL_ID_KEYS, UNPLACED_CALL
from draftline.data.read.values import Fields, as_list, as_text, first_of, follow, plain_keys, plain_name

MEDIA = "image, audio or video"  # the reason under which such a record is dropped
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# An answer is context only if one of these is 0 or false, or if torchtune's `masked` is true.
_WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
MARK_KEYS = frozenset([*_WEIGHT_KEYS, "masked"])

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = (*REASONING_KEYS, "reasoning_text", "thought")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_RESULT_TYPES = ("tool_result", "function_response")
_KEYS_THAT_NAME_A_TYPE = ("text", *_REASONING_TYPES[:-1], *_CALL_TYPES, *_RESULT_TYPES)
_EMPTY_TYPES = ("cache_point", "thought_signature")  # they hold nothing that the target reads or writes
_MEDIA_TYPES = re.compile("image|audio|video|file|document|inline_data")
_BUILT_IN_TOOL_TYPES = re.compile("tool_use|tool_result|executable_code|code_execution")


@dataclass(slots=True)
class Content:
    """What a message's content holds."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Any] = field(default_factory=list)  # still in the record's spelling
    tool_results: list[dict[str, Any]] = field(default_factory=list)  # as messages
    marks: set[bool | None] = field(default_factory=set)  # what `read_mark` found on its parts


def read_content(value: Any) -> Content:
    """Sort a message's content into text, reasoning, tool calls and their results."""
    if value is None:
        return Content()
    if not isinstance(value, list | dict):
        return Content(as_text(value))
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    content = Content()
    for part in as_list(value):
        if isinstance(part, dict):
            _add_part(content, plain_keys(part))
        else:
            content.text += as_text(part)
            content.marks.add(None)
    return content


def read_reasoning(value: Any) -> str:
    """Reasoning that is given as text or as a list of parts."""
    content = read_content(value)
    return content.reasoning + content.text


def read_result(value: Any) -> str:
    """A tool's result as text. Data of the tool's own is written as JSON."""
    if isinstance(value, bool) or (isinstance(value, dict | list) and not is_typed_parts(value)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return read_content(value).text


def is_typed_parts(value: Any) -> bool:
    """Whether a tool's result is text, media or results in typed parts, rather than data of the tool's own."""
    parts = as_list(value)
    for part in parts:
        if not isinstance(part, dict):
            return False
        part_type = str(part.get("type"))
        is_result = plain_name(part_type) in _RESULT_TYPES or any(plain_name(key) in _RESULT_TYPES for key in part)
        if not is_result and not part_type.endswith("text") and not _MEDIA_TYPES.match(part_type):
            return False
    return bool(parts)


def read_mark(entry: Fields) -> bool | None:
    """Whether a message or a part says that it is to be supervised. None if it does not say."""
    if MARK_KEYS.isdisjoint(entry):
        return None
    marks = [is_nonzero(entry[key]) for key in _WEIGHT_KEYS if key in entry]
    if "masked" in entry:
        marks.append(not is_nonzero(entry["masked"]))
    return all(marks)


def is_nonzero(weight: Any) -> bool:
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


def _add_part(content: Content, part: Fields) -> None:
    part_type = _read_part_type(part)
    payload = first_of(part, "text", "value", "content", part_type)
    if part_type in _EMPTY_TYPES:
        return
    if part_type in _REASONING_TYPES or (part_type in _TEXT_TYPES and part.get("thought")):
        content.reasoning += _read_thought(payload)
    elif part_type in _TEXT_TYPES:
        content.text += as_text(payload)
    elif part_type in _CALL_TYPES:
        content.tool_calls.append(payload or part)
    elif part_type in _RESULT_TYPES:
        content.tool_results.append(_read_result_part(part, payload))
    elif _MEDIA_TYPES.search(part_type):
        raise Unusable(MEDIA)
    elif _BUILT_IN_TOOL_TYPES.search(part_type):
        raise Unusable(UNPLACED_CALL, part_type)
    else:
        raise Unreadable("unknown kind of content", repr(part_type))
    content.marks.add(read_mark(part))


def _read_part_type(part: Fields) -> str:
    """A part's `type`. One that has none is named by the key that holds its payload."""
    if part.get("type"):
        return plain_name(str(part["type"]))
    for key in _KEYS_THAT_NAME_A_TYPE:
        if key in part:
            return key
    return next((key for key in part if key not in _EMPTY_TYPES), next(iter(part), ""))


def _read_thought(payload: Any) -> str:
    if isinstance(payload, dict):  # Bedrock's
        payload = follow(payload, "reasoning_text.text")
    if isinstance(payload, list):
        return read_reasoning(payload)
    return as_text(payload)


def _read_result_part(part: Fields, payload: Any) -> dict[str, Any]:
    """The tool's message that a part holds, without the vendor's wrapper around the result."""
    call_id = first_of(part, *CALL_ID_KEYS)
    name = None
    if "type" not in part and isinstance(payload, dict):  # Gemini and Bedrock nest the result under the part's name
        wrapper = plain_keys(payload)
        call_id = first_of(wrapper, *CALL_ID_KEYS, "id")
        name = wrapper.get("name")
        payload = first_of(wrapper, "response", "content")
        if "response" not in wrapper:
            payload = "".join(map(_read_result_block, as_list(payload or [])))

    message = {"role": "tool", "content": read_result(payload)}
    if name:
        message["name"] = as_text(name)
    if call_id:
        message["tool_call_id"] = as_text(call_id)
    return message


def _read_result_block(block: Any) -> str:
    if isinstance(block, dict) and block.get("json") is not None:
        return json.dumps(block["json"], ensure_ascii=False, default=str)
    return read_content(block).text
