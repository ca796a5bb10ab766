"""Recognise a record's layout by its columns, and make a conversation of it.

To read another spelling of a column, add it to one of the lists of names below. To add a layout, write a function like
`_read_chat_layout`, and list it in `LAYOUTS` at the end of this file.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.data.read.assembly import SYSTEMS, Assembly, as_entries, is_several_texts
from draftline.data.read.conversations import Conversation, Document, Form
from draftline.data.read.envelopes import Opened, open_envelopes
from draftline.data.read.faults import Unreadable, Unusable, check_text, check_value, load_json
from draftline.data.read.messages import Message
from draftline.data.read.parts import MEDIA
from draftline.data.read.token_ids import MASKS, take_document
from draftline.data.read.values import Fields, as_text, decoded, follow, plain_keys, plain_name, split_path

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "prompts", "inputs")
_REQUESTS = ("request", "request_body")  # a table may keep a logged request as JSON
_CONTEXTS = ("input", "context")
_ANSWERS = (
    *("response", "completion", "output", "answer", "solution", "assistant", "chosen", "reply"),
    *("target", "targets", "outputs", "gpt"),
)
_RARE_ANSWERS = ("preferred_output", "chosen_response")  # looked for only if there is none of the above
_MEDIA = frozenset(["image", "images", "image_url", "audio", "audios", "video", "videos"])
_NEVER_ANSWERS = (*SYSTEMS, "source", "id", "tools", "history", "chat_template_kwargs")
_OUTER_PROMPTS = frozenset([*_CHATS, *_PROMPTS]) - {"inputs", "user"}  # these two mean other things in logs
_PLAIN_COLUMNS = frozenset([*_CHATS, "prompt", "tools", "source", "id"])  # most records have only these
_SPECIAL_TOKEN = re.compile(r"\s*(<[|｜]|<(s|bos|start_of_turn)>|\[(INST|SYSTEM_PROMPT|gMASK)\])")  # noqa: RUF001


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. Each may be a dotted path."""

    prompt: str | None = None
    answer: str | None = None
    ignores_answers: bool = False  # they are about to be replaced, so it does not matter which column has them

    def leading(self) -> tuple[str, ...]:
        """The names of which a table's header must have one."""
        if self.prompt:
            return (plain_name(self.prompt), split_path(self.prompt)[0])
        return tuple(name for layout in LAYOUTS for name in layout.main_columns)

    def known(self) -> tuple[str, ...]:
        """The names that speak for a line being a table's header."""
        return (*self.leading(), *_CONTEXTS, *_ANSWERS, *SYSTEMS, *MASKS, plain_name(self.answer or "answer"))


class Recognised(NamedTuple):
    """What a record holds."""

    content: Conversation | Document
    layout: str  # the columns that it was read from, as `inspect` lists them: "instruction + input / output"


class Layout(NamedTuple):
    """One way in which records hold their data."""

    main_columns: tuple[str, ...]  # a table's header is found by these
    read: Callable[[Assembly, Columns], Recognised | None]  # returns None for a record of another layout


def recognise(value: Any, columns: Columns, unused: set[str] | None = None) -> Recognised:
    """Read the value of a `Record` by the first layout that fits it. Raises `Unusable` for one that must be dropped.

    The names of the fields that were not used are added to `unused`.
    """
    record = _open_record(_decode_record(value, columns), columns)
    fields = record.fields
    if not _MEDIA.isdisjoint(fields) and any(map(fields.get, _MEDIA)):
        raise Unusable(MEDIA)
    for layout in LAYOUTS:
        if recognised := layout.read(record, columns):
            if unused is not None:
                unused |= record.unused_fields()
            return recognised
    record.check_succeeded()
    reason = "no known column: name one with --prompt-column"
    if columns.prompt:
        reason = f"no column `{columns.prompt}`"
    raise Unreadable(reason, f"it has {', '.join(map(record.name, fields)) or 'none'}")


def _decode_record(value: Any, columns: Columns) -> Fields:
    """A record's fields, held to the limits. A bare string is a prompt, and a bare list is messages."""
    if isinstance(value, Unusable):
        raise value
    if isinstance(value, str):
        value = load_json(value)
    else:
        check_value(value)
        for cell in value.values():
            if isinstance(cell, str):
                check_text(cell)

    if isinstance(value, dict):
        return plain_keys(value)
    if isinstance(value, str):
        return {plain_name(columns.prompt or "prompt"): value}
    if isinstance(value, list):
        return {plain_name(columns.prompt or "messages"): value}
    raise Unreadable("not a JSON object")


def _open_record(fields: Fields, columns: Columns) -> Assembly:
    """Bring what the user's dotted paths lead to, and what envelopes hold, to the top of the record."""
    if not columns.prompt and not columns.answer and fields.keys() <= _PLAIN_COLUMNS:
        return Assembly(Opened(fields), ignores_answers=columns.ignores_answers)
    prompt_key = _lift_column(fields, columns.prompt)
    answer_key = _lift_column(fields, columns.answer)
    has_prompt = not _OUTER_PROMPTS.isdisjoint(fields)
    if prompt_key is not None:
        has_prompt = prompt_key in fields
    opened = open_envelopes(fields, prompt_key, answer_key, has_prompt=has_prompt)
    for path in (columns.prompt, columns.answer):
        if path and len(split_path(path)) > 1:
            _remove_path(fields, split_path(path))
    return Assembly(opened, ignores_answers=columns.ignores_answers)


def _lift_column(fields: Fields, path: str | None) -> str | None:
    """The key of a column that the user has named. What a dotted path leads to becomes a field under that key."""
    if not path:
        return None
    key = plain_name(path)
    if key in fields or (value := follow(fields, path)) is None:
        return key
    fields[key] = value
    parent, _, _ = path.rpartition(".")
    for name in ("tools", "finish_reason"):  # these belong to the messages beside them
        if parent and name not in fields and (sibling := follow(fields, f"{parent}.{name}")):
            fields[name] = sibling
            _remove_path(fields, (*split_path(parent), name))
    return key


def _remove_path(fields: Fields, steps: tuple[str, ...]) -> None:
    """Take the branch that a dotted path went down out of its column, so that only the others count as unused."""
    column = fields.get(steps[0])
    if isinstance(column, dict):
        fields[steps[0]] = {key: value for key, value in column.items() if plain_name(key) != steps[1]}
    elif len(steps) > 1 and steps[-1] not in ("tools", "finish_reason"):
        fields.pop(steps[0], None)


def _read_token_layout(record: Assembly, columns: Columns) -> Recognised | None:
    """`input_ids` with a loss mask. They are exact, so they come before any messages that the record has too."""
    if columns.prompt or "input_ids" not in record.fields:
        return None
    has_messages = bool(_find_chat_columns(record.fields))
    try:
        document, key = take_document(record.fields)
    except Unreadable:
        if has_messages:
            return None
        raise
    if has_messages and columns.ignores_answers:
        return None
    with suppress(Unusable):
        copy = _read_chat_layout(record, columns)
        if copy is not None and isinstance(copy.content, Conversation):
            document.readable_copy = copy.content
    return Recognised(document, f"input_ids / {key}")


def _read_chat_layout(record: Assembly, columns: Columns) -> Recognised | None:
    """A list of messages (OpenAI, ShareGPT, Gemini). Its last answer may have a column of its own."""
    keys = _find_chat_columns(record.fields)
    if columns.prompt or not keys:
        return None
    key = _only_one(keys, "--prompt-column")
    entries = decoded(record.fields.pop(key))
    messages = record.read_turns(entries, are_all_questions=key == "turns", weights=record.take_weights())
    layout = record.name(key)
    awaits_answer = bool(messages) and messages[-1]["role"] in ("user", "tool")
    if awaits_answer:
        record.check_succeeded()
    if columns.answer or awaits_answer or record.opened.reply_key:
        answer_key = _find_answer_column(record, columns)
        if answer_key is not None:
            messages = record.add_answer(messages, answer_key)
            layout += f" / {answer_key}"
    return Recognised(record.finish(messages), layout)


def _read_prompt_layout(record: Assembly, columns: Columns) -> Recognised | None:
    """A prompt in one column and perhaps its answer in another, with Alpaca's `input` and `history`."""
    fields = record.fields
    key = _find_prompt_column(record, columns)
    if key is None:
        return None
    record.check_succeeded()
    if key == "input" and "instructions" in fields:  # the Responses API's system message
        fields["system_instruction"] = fields.pop("instructions")
    form = Form.MESSAGES
    if isinstance(fields[key], str) and as_entries(fields[key]) is None:
        form = Form.PROMPT
    messages, keys = _take_prompt(record, key, columns)
    layout = " + ".join(map(record.name, keys))

    answer_key = _find_answer_column(record, columns)
    if answer_key is not None:
        messages = record.add_answer(messages, answer_key)
        return Recognised(record.finish(messages, form), f"{layout} / {answer_key}")
    if key == "chosen" and not columns.ignores_answers:
        return Recognised(record.finish(messages), "chosen / chosen")
    conversation = record.finish(messages, form)
    return Recognised(conversation, f"{layout} alone{_describe_unread(fields)}")


def _read_text_layout(record: Assembly, columns: Columns) -> Recognised | None:
    """A whole conversation that a chat template has written. Only the target's template can tell its turns apart."""
    text = record.fields.get("text")
    if columns.prompt or not isinstance(text, str) or not _SPECIAL_TOKEN.match(text):
        return None
    del record.fields["text"]
    return Recognised(record.finish([{"role": "user", "content": text}], Form.TEXT), "text")


def _find_chat_columns(fields: Fields) -> list[str]:
    keys = [key for key in _CHATS if key in fields and _holds_list(fields[key])]
    if not keys and as_entries(fields.get("contents")) is not None and _holds_list(fields["contents"]):
        return ["contents"]
    return keys


def _find_prompt_column(record: Assembly, columns: Columns) -> str | None:
    fields = record.fields
    if columns.prompt:
        key = record.opened.prompt_key or plain_name(columns.prompt)
        return key if key in fields else None
    keys = [key for key in _PROMPTS if key in fields]
    if "user" in keys and "model" in fields and (len(keys) > 1 or "input" in fields):
        keys.remove("user")  # in a request, it says who sent it
    if keys:
        filled_keys = [key for key in keys if fields[key] != ""]
        return _only_one(filled_keys or keys[:1], "--prompt-column")
    if "input" in fields:
        return "input"
    if "contents" in record.opened.origins:
        return "contents"
    # These stand in for the prompt only if they hold messages.
    key = next((key for key in ("context", "chosen", "contents", "request") if key in fields), "")
    if as_entries(fields.get(key)) is None:
        return None
    return key


def _find_answer_column(record: Assembly, columns: Columns) -> str | None:
    """The column that holds an answer to use, if any does."""
    fields = record.fields
    if columns.ignores_answers:
        return None
    if record.opened.reply_key:
        return record.opened.reply_key
    if columns.answer and plain_name(columns.answer) not in fields:
        raise Unreadable(f"no column `{columns.answer}`", f"it has {', '.join(fields) or 'only the prompt'}")
    choices = [(plain_name(columns.answer),)] if columns.answer else [_ANSWERS, _RARE_ANSWERS]
    for names in choices:
        if keys := [key for key in names if fields.get(key, "") not in ("", [], {})]:
            return _only_one(keys, "--answer-column")
    return None


def _take_prompt(record: Assembly, key: str, columns: Columns) -> tuple[list[Message], list[str]]:
    """The messages of the prompt in column `key`, and the columns that they were read from."""
    fields = record.fields
    prompt = fields.pop(key)
    if key == plain_name(columns.answer or ""):
        fields[key] = ""  # the column holds both
    entries = as_entries(prompt)
    if entries is not None:
        return record.reader.read(entries, record.take_weights()), [key]
    if is_several_texts(prompt):
        return record.read_turns(prompt, are_all_questions=True), [key]

    context_keys = []
    if not columns.prompt or key == "instruction":
        answer_key = plain_name(columns.answer or "")
        context_keys = [name for name in _CONTEXTS if name != answer_key and fields.get(name, "") != ""]
    if context_keys:
        texts = [as_text(prompt), *(as_text(fields.pop(name)) for name in context_keys)]
        prompt = "\n\n".join(text for text in texts if text)
    messages = record.take_history() + record.reader.read([{"role": "user", "content": prompt}])
    return messages, [key, *context_keys]


def _describe_unread(fields: Fields) -> str:
    """Name the other columns of a bare prompt, because an answer under an unusual name would be lost silently."""
    others = sorted(key for key in fields if key not in _ANSWERS and key not in _NEVER_ANSWERS)
    if not others:
        return ""
    return f" (not read: {', '.join(others)[:100]})"


def _holds_list(value: Any) -> bool:
    """Whether `value` is a list, or one in JSON. `turns` may also be a count, and `conversation` a name."""
    if isinstance(value, str):
        return value.lstrip().startswith("[")
    return isinstance(value, list)


def _only_one(keys: list[str], flag: str) -> str:
    """The only one of `keys`. If there are several, the user must choose with `flag`."""
    if len(keys) > 1:
        choices = " or ".join(f"`{key}`" for key in keys)
        raise Unreadable(f"ambiguous columns: choose {choices} with {flag}")
    return keys[0]


# Tried in this order, for each record by itself.
LAYOUTS = (
    Layout(("input_ids",), _read_token_layout),
    Layout((*_CHATS, *_REQUESTS), _read_chat_layout),
    Layout((*_PROMPTS, "input"), _read_prompt_layout),
    Layout((), _read_text_layout),
)
