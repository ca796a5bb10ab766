"""Recognise a record's layout by its columns, and make a conversation of it.

To read another spelling of a column, add it to one of the lists of names below. To add a layout, write a function like
`_read_chat_layout`, and list it in `LAYOUTS` at the end of this file.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, NamedTuple

from draftline.data.read.conversations import Conversation, Document
from draftline.data.read.faults import MAX_MESSAGES, Unreadable, Unusable, check_text, check_value, load_json
from draftline.data.read.messages import (
    MEDIA,
    REASONING_KEYS,
    Message,
    as_list,
    as_text,
    decoded,
    first_of,
    plain_keys,
    plain_name,
    read_messages,
    read_tools,
)

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "prompts", "inputs")
_CONTEXTS = ("input", "context")
_ANSWERS = (
    *("response", "completion", "output", "answer", "solution", "assistant", "chosen", "reply"),
    *("target", "targets", "outputs", "gpt"),
)
_SYSTEMS = ("system", "system_prompt", "system_message")
_MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask", "mask", "labels")
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_NEVER_ANSWERS = (*_SYSTEMS, "source", "id", "tools", "history", "chat_template_kwargs")

_ENCODED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_IGNORED_LABEL = -100

Fields = dict[str, Any]  # a decoded record, with plain names for keys and without nulls


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named."""

    prompt: str | None = None
    answer: str | None = None
    ignores_answers: bool = False  # they are about to be replaced, so it does not matter which column has them

    def leading(self) -> tuple[str, ...]:
        """The names of which a table's header must have one."""
        if self.prompt:
            return (plain_name(self.prompt),)
        return tuple(name for layout in LAYOUTS for name in layout.main_columns)

    def known(self) -> tuple[str, ...]:
        """The names that speak for a line being a table's header."""
        return (*self.leading(), *_CONTEXTS, *_ANSWERS, *_SYSTEMS, *_MASKS, plain_name(self.answer or "answer"))


class Recognised(NamedTuple):
    """What a record holds."""

    content: Conversation | Document
    layout: str  # the columns that it was read from, as `inspect` lists them: "instruction + input / output"


class Layout(NamedTuple):
    """One way in which records hold their data."""

    main_columns: tuple[str, ...]  # a table's header is found by these
    read: Callable[[Fields, Columns], Recognised | None]  # returns None for a record of another layout


def recognise(value: Any, columns: Columns) -> Recognised:
    """Read the value of a `Record` by the first layout that fits it. Raises `Unusable` for one that must be dropped."""
    record = _decode_record(value, columns)
    if any(map(record.get, _MEDIA)):
        raise Unusable(MEDIA)
    for layout in LAYOUTS:
        if recognised := layout.read(record, columns):
            return recognised
    reason = "no known column: name one with --prompt-column"
    if columns.prompt:
        reason = f"no column `{columns.prompt}`"
    raise Unreadable(reason, f"it has {', '.join(record) or 'none'}")


def _decode_record(value: Any, columns: Columns) -> Fields:
    """A record's fields, held to the limits. A bare string is a prompt, and a bare list is messages."""
    if isinstance(value, Unreadable):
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


def _read_chat_layout(record: Fields, columns: Columns) -> Recognised | None:
    """A list of messages (OpenAI, ShareGPT). Its last answer may have a column of its own."""
    keys = [key for key in _CHATS if key in record and _holds_list(record[key])]
    if columns.prompt or not keys:
        return None
    key = _only_one(keys, "--prompt-column")
    messages = _read_turns(decoded(record[key]), are_all_questions=key == "turns")
    layout = key
    ends_with_question = bool(messages) and messages[-1]["role"] == "user"
    if columns.answer or ends_with_question:
        answer_key = _find_answer_column(record, columns)
        if answer_key is not None:
            messages = _with_answer(messages, record, answer_key)
            layout += f" / {answer_key}"
    return Recognised(_make_conversation(messages, record), layout)


def _read_token_layout(record: Fields, columns: Columns) -> Recognised | None:
    """`input_ids` with a loss mask or unshifted `labels`. Padding, which `attention_mask` marks, is removed."""
    if columns.prompt or "input_ids" not in record:
        return None
    key = next((key for key in _MASKS if key in record), None)
    if key is None:
        raise Unreadable("`input_ids` without `loss_mask` or `labels`")
    tokens = decoded(record["input_ids"])
    mask = decoded(record[key])
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise Unreadable("`input_ids` are not whole numbers")
    attention_mask = decoded(record.get("attention_mask")) or [1] * len(tokens)
    for marks in (mask, attention_mask):
        if not isinstance(marks, list) or len(marks) != len(tokens):
            raise Unreadable("a mask and `input_ids` differ in length")

    if key == "labels":
        if any(label not in (_IGNORED_LABEL, token) for token, label in zip(tokens, mask, strict=True)):
            raise Unreadable("`labels` are not `input_ids` or -100")
        supervised = [label != _IGNORED_LABEL for label in mask]
    else:
        if any(mark not in (0, 1) for mark in mask):
            raise Unreadable("the mask is not zeros and ones")
        supervised = [mark != 0 for mark in mask]
    document = Document(list(compress(tokens, attention_mask)), list(compress(supervised, attention_mask)))
    return Recognised(document, f"input_ids / {key}")


def _read_prompt_layout(record: Fields, columns: Columns) -> Recognised | None:
    """A prompt in one column and perhaps its answer in another, with Alpaca's `input` and `history`."""
    key = _find_prompt_column(record, columns)
    if key is None:
        return None
    messages, keys = _read_prompt(record, key, columns)
    layout = " + ".join(keys)
    answer_key = _find_answer_column(record, columns)
    if answer_key is None:
        layout += " alone" + _describe_unread(record, keys)
    else:
        messages = _with_answer(messages, record, answer_key)
        layout += f" / {answer_key}"
    return Recognised(_make_conversation(messages, record), layout)


def _make_conversation(messages: list[Message], record: Fields) -> Conversation:
    """Join `messages` with the fields that any layout may have: system prompt, tools, template options and so on."""
    if not messages:
        raise Unreadable("no messages")
    system = first_of(record, *_SYSTEMS)
    if system and messages[0]["role"] not in ("system", "developer"):
        messages = read_messages([{"role": "system", "content": system}]) + messages
    if len(messages) > MAX_MESSAGES:
        raise Unreadable(f"over {MAX_MESSAGES:,} messages")
    options = decoded(record.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise Unreadable("chat_template_kwargs is not an object")
    source = record.get("source")
    return Conversation(
        messages,
        source=None if source is None else str(source),
        tools=read_tools(record.get("tools") or record.get("functions")),
        cut=str(record.get("finish_reason")).lower() == "length",
        options=options,
    )


def _find_prompt_column(record: Fields, columns: Columns) -> str | None:
    if columns.prompt:
        key = plain_name(columns.prompt)
        return key if key in record else None
    keys = [key for key in _PROMPTS if key in record]
    if keys:
        filled_keys = [key for key in keys if record[key] != ""]
        return _only_one(filled_keys or keys[:1], "--prompt-column")
    if "input" in record:
        return "input"
    # `context` and `chosen` stand in for the prompt only if they hold messages.
    key = "context" if "context" in record else "chosen"
    if _as_messages(record.get(key)) is None:
        return None
    return key


def _find_answer_column(record: Fields, columns: Columns) -> str | None:
    """The column that holds an answer to use, if any does."""
    if columns.ignores_answers:
        return None
    names: tuple[str, ...] = _ANSWERS
    if columns.answer:
        names = (plain_name(columns.answer),)
        if names[0] not in record:
            raise Unreadable(f"no column `{columns.answer}`", f"it has {', '.join(record)}")
    prompt_key = plain_name(columns.prompt or "")
    keys = [key for key in names if key != prompt_key and record.get(key, "") not in ("", [])]
    if not keys:
        return None
    return _only_one(keys, "--answer-column")


def _read_prompt(record: Fields, key: str, columns: Columns) -> tuple[list[Message], list[str]]:
    """The messages of the prompt in column `key`, and the columns that they were read from."""
    prompt = record[key]
    messages = _as_messages(prompt)
    if messages is not None:
        return messages, [key]
    if _is_several_texts(prompt):
        return _read_turns(prompt, are_all_questions=True), [key]

    keys = [key]
    if not columns.prompt or key == "instruction":
        taken = (key, plain_name(columns.answer or ""))
        keys += [name for name in _CONTEXTS if name not in taken and record.get(name, "") != ""]
    if len(keys) > 1:
        texts = [as_text(record[name]) for name in keys]
        prompt = "\n\n".join(text for text in texts if text)
    messages = _read_history(record) + read_messages([{"role": "user", "content": prompt}])
    return messages, keys


def _read_history(record: Fields) -> list[Message]:
    """The earlier turns in `history`: messages, alternating strings, or pairs of a question and its answer."""
    history = decoded(record.get("history")) or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = list(chain.from_iterable(history))
    return _read_turns(history, are_all_questions=False)


def _read_turns(entries: Any, *, are_all_questions: bool) -> list[Message]:
    """Read a list of messages, or of strings that alternate between user and assistant or are all questions."""
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        return read_messages(entries)
    turns: list[Message] = []
    for text in entries:
        if are_all_questions and turns:
            turns.append({"role": "assistant", "content": ""})  # for the target to fill in
        role = "assistant" if len(turns) % 2 else "user"
        turns.append({"role": role, "content": text})
    return read_messages(turns)


def _with_answer(messages: list[Message], record: Fields, key: str) -> list[Message]:
    """`messages`, followed by the answer in column `key`."""
    answer = _as_messages(record[key])
    if answer is None:
        if _is_several_texts(record[key]):
            raise Unreadable("several answers in one column", key)
        reasoning = {name: record[name] for name in REASONING_KEYS if isinstance(record.get(name), str)}
        answer = read_messages([{"role": "assistant", "content": record[key], **reasoning}])
    if answer[0]["role"] != "assistant":  # preference data repeats the prompt in `chosen`
        return answer
    return messages + answer


def _as_messages(value: Any) -> list[Message] | None:
    """The messages that a prompt's or an answer's column holds, or None if it holds something else."""
    if isinstance(value, str):
        if _ENCODED_MESSAGES.match(value):
            return read_messages(decoded(value))
        return None
    entries = as_list(value)
    if not entries or not isinstance(entries[0], dict):
        return None
    first = plain_keys(entries[0])
    if "role" in first or "from" in first:
        return read_messages(entries)
    return None


def _describe_unread(record: Fields, prompt_keys: list[str]) -> str:
    """Name the other columns of a bare prompt, because an answer under an unusual name would be lost silently."""
    expected = (*prompt_keys, *_ANSWERS, *_NEVER_ANSWERS)
    others = sorted(key for key in record if key not in expected)
    if not others:
        return ""
    return f" (not read: {', '.join(others)[:100]})"


def _holds_list(value: Any) -> bool:
    """Whether `value` is a list, or one in JSON. `turns` may also be a count, and `conversation` a name."""
    if isinstance(value, str):
        return value.lstrip().startswith("[")
    return isinstance(value, list)


def _is_several_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and isinstance(value[0], str)


def _only_one(keys: list[str], flag: str) -> str:
    """The only one of `keys`. If there are several, the user must choose with `flag`."""
    if len(keys) > 1:
        choices = " or ".join(f"`{key}`" for key in keys)
        raise Unreadable(f"ambiguous columns: choose {choices} with {flag}")
    return keys[0]


# Tried in this order, for each record by itself.
LAYOUTS = (
    Layout(_CHATS, _read_chat_layout),
    Layout(("input_ids",), _read_token_layout),
    Layout((*_PROMPTS, "input"), _read_prompt_layout),
)
