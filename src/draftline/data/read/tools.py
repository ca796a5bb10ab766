"""Convert tool definitions and tool calls, in any vendor's spelling, to OpenAI's, which chat templates read."""

import re
from typing import Any

from draftline.data.read.faults import Unreadable, Unusable
from draftline.data.read.values import (
    as_container,
    as_list,
    decoded,
    first_of,
    follow,
    plain_keys,
    plain_name,
    without_nulls,
)

UNPLACED_DEFINITION = "a tool definition cannot be placed in a prompt"
UNPLACED_CALL = "a tool call cannot be placed in an answer"
# `plain_name` does not part the `Id` of a name in camel case.
CALL_ID_KEYS = ("tool_call_id", "tool_callid", "call_id", "tool_use_id", "tool_useid")

_DEFINITION_WRAPPERS = ("function_declarations", "tool_spec")  # Gemini's and Bedrock's
_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
_NULLABLE_KEYWORDS = ("default", "const", "strict")  # any other null in a definition is padding
_REASONING_BEFORE_CALL = re.compile(r"\s*<(?P<tag>think|thinking|thought)>(?P<reasoning>.*?)</(?P=tag)>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_tools(value: Any) -> list[Any] | None:
    """A record's tool definitions in OpenAI's spelling, or None if it has none."""
    tools = []
    for entry in as_list(decoded(value) or []):
        entry = as_container(entry)
        if not isinstance(entry, dict):
            raise Unreadable("tools are not a list of objects")
        tools += [_read_definition(definition) for definition in _unwrap_definitions(entry)]
    # JSON in a string went through no table as it is, so it takes a null property to show that it did before.
    if _has_null_property(tools) or (not isinstance(value, str) and _has_padding(tools)):
        tools = without_nulls(tools)
    return tools or None


def _unwrap_definitions(entry: dict[str, Any]) -> list[Any]:
    """The definitions in one entry of a list of tools."""
    definitions = []
    for key, value in entry.items():
        name = plain_name(key)
        if value is None or name == "cache_point":
            continue
        if name not in _DEFINITION_WRAPPERS:
            return [entry]
        definitions += as_list(value)
    return definitions


def _read_definition(tool: Any) -> dict[str, Any]:
    """One function. A vendor's built-in tool, such as web search, has no definition that a template could write."""
    if not isinstance(tool, dict):
        raise Unreadable("tools are not a list of objects")
    function = as_container(tool.get("function"))
    if isinstance(function, dict) and function.get("name"):
        return tool | {"function": function}

    function = {}
    for key, value in tool.items():
        if plain_name(key) in _SCHEMA_KEYS:
            function["parameters"] = _unwrap_schema(value) or function.get("parameters", value)
        elif key != "type":
            function[key] = value
    is_function = tool.get("type") in (None, "function") or function.get("parameters")
    if not is_function or not function.get("name"):
        raise Unusable(UNPLACED_DEFINITION, str(tool.get("type") or ", ".join(tool)))
    return {"type": "function", "function": function}


def _unwrap_schema(schema: Any) -> Any:
    if isinstance(schema, dict) and list(schema) == ["json"]:  # Bedrock's
        return as_container(schema["json"])
    return schema


def _has_null_property(tools: list[Any]) -> bool:
    for tool in tools:
        properties = follow(tool, "function.parameters.properties")
        if isinstance(properties, dict) and None in properties.values():
            return True
    return False


def _has_padding(value: Any) -> bool:
    """Whether definitions hold a null that no schema would, as those do that went through an Arrow table."""
    if isinstance(value, list):
        return any(map(_has_padding, value))
    if not isinstance(value, dict):
        return False
    items = [item for key, item in value.items() if key not in _NULLABLE_KEYWORDS]
    return None in items or _has_padding(items)


def split_call_text(text: str) -> tuple[str, list[Any]]:
    """The reasoning and the calls of a turn that is text: JSON, perhaps in `<tool_call>` tags, after any reasoning."""
    reasoning = ""
    if match := _REASONING_BEFORE_CALL.match(text):
        reasoning = match["reasoning"].strip("\n")
        text = text[match.end() :]
    pieces = [text]
    if text.lstrip().startswith("<tool_call>") and not _TAGGED_CALL.sub("", text).strip():
        pieces = _TAGGED_CALL.findall(text)
    calls = []
    for piece in pieces:
        calls += as_list(decoded(piece) or [])
    return reasoning, calls


def read_call(value: Any) -> tuple[dict[str, Any], bool]:
    """One call with its arguments decoded, as engines give them to the template, and whether they came as text."""
    call = decoded(value)
    if not isinstance(call, dict):
        raise Unreadable("a tool call has no name")
    call = plain_keys(call)
    function = call
    if isinstance(call.get("function"), dict):
        function = plain_keys(call["function"])
    if not isinstance(function.get("name"), str):
        if call.get("type", "function") != "function":
            raise Unusable(UNPLACED_CALL, str(call["type"]))
        raise Unreadable("a tool call has no name")
    given_arguments = first_of(function, "arguments", "parameters", "input", "args")
    try:
        arguments = decoded(given_arguments) or {}
    except Unreadable as fault:
        raise Unreadable("a tool call has broken arguments", str(fault)) from None

    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    call_id = first_of(call, *CALL_ID_KEYS, "id")
    if isinstance(call_id, str):
        result = {"id": call_id, **result}
    return result, isinstance(value, str) or isinstance(given_arguments, str)


def remove_null_arguments(call: dict[str, Any], tools: list[Any] | None, *, is_padded: bool) -> None:
    """Remove from `call` the null arguments that its tool does not declare: they are other calls' arguments.

    Without the tool's definition, all nulls go if the record `is_padded` elsewhere, and otherwise none.
    """
    function = call["function"]
    for tool in tools or ():
        if tool["function"]["name"] == function["name"]:
            properties = follow(tool, "function.parameters.properties") or {}
            function["arguments"] = _without_undeclared_nulls(function["arguments"], {"properties": properties})
            return
    if is_padded:
        function["arguments"] = without_nulls(function["arguments"])


def _without_undeclared_nulls(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_without_undeclared_nulls(item, schema.get("items")) for item in value]
    declared = schema.get("properties")
    if not isinstance(value, dict) or not isinstance(declared, dict):
        return value
    kept = {}
    for key, item in value.items():
        if item is not None or key in declared:
            kept[key] = _without_undeclared_nulls(item, declared.get(key))
    return kept
