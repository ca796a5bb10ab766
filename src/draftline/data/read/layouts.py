"""Recognise a record by its columns, and make a conversation of it."""

import re
from dataclasses import dataclass
from typing import Any

from draftline.data.read.conversations import Conversation, Document
from draftline.data.read.faults import MAX_MESSAGES, Unreadable, Unusable, check_text, check_value, load_json
from draftline.data.read.messages import (
    MEDIA,
    REASONING_KEYS,
    Message,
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
_ENCODED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named."""

    prompt: str | None = None
    answer: str | None = None
    ignores_answers: bool = False  # they are about to be replaced, so it does not matter which column has them

    def leading(self) -> tuple[str, ...]:
        """The names of which a table must have one."""
        return (plain_name(self.prompt),) if self.prompt else (*_CHATS, *_PROMPTS, "input", "input_ids")

    def known(self) -> tuple[str, ...]:
        return (*self.leading(), *_CONTEXTS, *_ANSWERS, *_SYSTEMS, *_MASKS, plain_name(self.answer or "answer"))


def recognise(value: Any, columns: Columns) -> tuple[Conversation | Document, str]:
    """What the value of a `Record` holds, and in a few words the columns that it was read from."""
    record = _as_record(value, columns)
    if any(record.get(key) for key in _MEDIA):
        raise Unusable(MEDIA)
    chats = [key for key in _CHATS if _is_list(record.get(key))]
    if chats and not columns.prompt:
        layout = _only(chats, "--prompt-column")
        messages = _read_chat(decoded(record[layout]), layout)
        if columns.answer or (messages and messages[-1]["role"] == "user"):
            layout += _add_answer(messages, record, columns)
    elif "input_ids" in record and not columns.prompt:
        return _read_tokens(record)
    else:
        messages, layout = _read_prompt(record, columns)
        layout += _add_answer(messages, record, columns) or " alone" + _unread(record, layout)
    if not messages:
        raise Unreadable("no messages")
    if (system := first_of(record, *_SYSTEMS)) and messages[0]["role"] not in ("system", "developer"):
        messages = read_messages([{"role": "system", "content": system}]) + messages
    if len(messages) > MAX_MESSAGES:
        raise Unreadable(f"over {MAX_MESSAGES:,} messages")
    options, source = decoded(record.get("chat_template_kwargs")) or {}, record.get("source")
    if not isinstance(options, dict):
        raise Unreadable("chat_template_kwargs is not an object")
    tools = read_tools(record.get("tools") or record.get("functions"))
    is_cut = str(record.get("finish_reason")).lower() == "length"
    return Conversation(messages, None if source is None else str(source), tools, is_cut, options), layout


def _as_record(value: Any, columns: Columns) -> dict[str, Any]:
    if isinstance(value, Unreadable):
        raise value
    if isinstance(value, str):
        value = load_json(value)
    else:
        check_value(value)
        for cell in value.values():
            if isinstance(cell, str):
                check_text(cell)
    if isinstance(value, str | list):
        return {plain_name(columns.prompt or ("prompt" if isinstance(value, str) else "messages")): value}
    if not isinstance(value, dict):
        raise Unreadable("not a JSON object")
    return plain_keys(value)


def _is_list(value: Any) -> bool:
    """`turns` may be a count, and `conversation` a name."""
    return value.lstrip().startswith("[") if isinstance(value, str) else isinstance(value, list)


def _only(keys: list[str], flag: str) -> str:
    if len(keys) > 1:
        raise Unreadable(f"ambiguous columns: choose {' or '.join(f'`{key}`' for key in keys)} with {flag}")
    return keys[0]


def _read_chat(entries: Any, key: str) -> list[Message]:
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        # `turns` are one user's questions, each to be answered. Other lists of strings alternate.
        texts = [text for entry in entries for text in (entry, "")][:-1] if key == "turns" else entries
        entries = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return read_messages(entries)


def _as_messages(value: Any) -> list[Message] | None:
    """A prompt or an answer may itself be messages."""
    if isinstance(value, str):
        return read_messages(decoded(value)) if _ENCODED_MESSAGES.match(value) else None
    entries = value if isinstance(value, list) else [value]
    if entries and isinstance(entries[0], dict) and plain_keys(entries[0]).keys() & {"role", "from"}:
        return read_messages(entries)
    return None


def _read_prompt(record: dict[str, Any], columns: Columns) -> tuple[list[Message], str]:
    names = (plain_name(columns.prompt),) if columns.prompt else _PROMPTS
    keys = [key for key in names if key in record]
    if not keys and not columns.prompt:
        keys = [key for key in (*_CONTEXTS, "chosen") if key in record][:1]
        if keys and keys != ["input"] and _as_messages(record[keys[0]]) is None:
            keys = []
    if not keys:
        reason = f"no column `{columns.prompt}`" if columns.prompt else "no known column: name one with --prompt-column"
        raise Unreadable(reason, f"it has {', '.join(record) or 'none'}")
    key = _only([key for key in keys if record[key] != ""] or keys[:1], "--prompt-column")
    if (messages := _as_messages(record[key])) is not None:
        return messages, key
    if isinstance(record[key], list) and len(record[key]) > 1 and isinstance(record[key][0], str):
        return _read_chat(record[key], "turns"), key
    extras = [
        extra
        for extra in _CONTEXTS
        if record.get(extra, "") != "" and extra not in (key, plain_name(columns.answer or ""))
        if not columns.prompt or key == "instruction"
    ]
    texts = [record[key], *(record[extra] for extra in extras)]
    content = "\n\n".join(filter(None, map(as_text, texts))) if extras else record[key]
    return [*_read_history(record), *read_messages([{"role": "user", "content": content}])], " + ".join([key, *extras])


def _read_history(record: dict[str, Any]) -> list[Message]:
    history = decoded(record.get("history")) or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [text for pair in history for text in pair]
    return _read_chat(history, "history")


def _add_answer(messages: list[Message], record: dict[str, Any], columns: Columns) -> str:
    """Returns the words to add to the layout's name, which are none if there is no answer."""
    if columns.ignores_answers:
        return ""
    names = (plain_name(columns.answer),) if columns.answer else _ANSWERS
    if columns.answer and names[0] not in record:
        raise Unreadable(f"no column `{columns.answer}`", f"it has {', '.join(record)}")
    keys = [key for key in names if record.get(key, "") not in ("", []) and key != plain_name(columns.prompt or "")]
    if not keys:
        return ""
    key = _only(keys, "--answer-column")
    answer = _as_messages(record[key])
    if answer is None:
        if isinstance(record[key], list) and len(record[key]) > 1 and isinstance(record[key][0], str):
            raise Unreadable("several answers in one column", key)
        reasoning = {name: record[name] for name in REASONING_KEYS if isinstance(record.get(name), str)}
        answer = read_messages([{"role": "assistant", "content": record[key], **reasoning}])
    if answer[0]["role"] != "assistant":  # preference data repeats the prompt in `chosen`
        messages.clear()
    messages += answer
    return f" / {key}"


def _unread(record: dict[str, Any], layout: str) -> str:
    """An answer under an unusual name would be lost without a word, so the other columns are named."""
    used = (*layout.split(" + "), *_SYSTEMS, *_ANSWERS, "source", "id", "tools", "history", "chat_template_kwargs")
    others = sorted(key for key in record if key not in used)
    return f" (not read: {', '.join(others)[:100]})" if others else ""


def _read_tokens(record: dict[str, Any]) -> tuple[Document, str]:
    key = next((key for key in _MASKS if key in record), None)
    if key is None:
        raise Unreadable("`input_ids` without `loss_mask` or `labels`")
    tokens, mask = decoded(record["input_ids"]), decoded(record[key])
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise Unreadable("`input_ids` are not whole numbers")
    present = decoded(record.get("attention_mask")) or [1] * len(tokens)
    if not all(isinstance(marks, list) and len(marks) == len(tokens) for marks in (mask, present)):
        raise Unreadable("a mask and `input_ids` differ in length")
    if not all(
        mark in ((-100, token) if key == "labels" else (0, 1)) for token, mark in zip(tokens, mask, strict=True)
    ):
        raise Unreadable(
            "`labels` are not `input_ids` or -100" if key == "labels" else "the mask is not zeros and ones"
        )
    kept = [place for place, mark in enumerate(present) if mark]
    ignored = -100 if key == "labels" else 0
    return Document([tokens[at] for at in kept], [mask[at] != ignored for at in kept]), f"input_ids / {key}"
