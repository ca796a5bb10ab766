"""Put a conversation together from a record's fields, once a layout has said which hold the prompt and the answer.

Each field that is used is removed from the record, so that what is left in the end is what was not used.
"""

import re
from itertools import chain
from typing import Any

from draftline.data.read.conversations import Conversation, Form
from draftline.data.read.envelopes import Opened
from draftline.data.read.faults import MAX_MESSAGES, Excused, Unreadable, Unusable
from draftline.data.read.messages import FINISH_KEYS, Message, MessageReader, is_cut, is_message
from draftline.data.read.parts import REASONING_KEYS
from draftline.data.read.tools import read_tools
from draftline.data.read.values import as_container, as_list, decoded, take_first

FAILED_REQUEST = "the request failed"
SYSTEMS = ("system", "system_prompt", "system_message")  # passed over if the messages have their own

_TOOLS = ("tools", "functions", "tool_definitions")
_TURN_MASKS = ("loss_mask", "loss_masks", "turn_mask", "train_mask", "message_mask", "assistant_mask")
_ENCODED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)


class Assembly:
    """One record on its way to a conversation."""

    def __init__(self, opened: Opened, *, ignores_answers: bool) -> None:
        self.opened = opened
        self.fields = opened.fields
        self.reader = MessageReader()
        self._ignores_answers = ignores_answers

    def name(self, key: str) -> str:
        """The dotted path that a field has in the record as it was saved."""
        return self.opened.origins.get(key, key)

    def unused_fields(self) -> set[str]:
        """The names of what has not been used. An object's fields are named one by one."""
        names = {f"messages[].{key}" for key in self.reader.unused_keys}
        for key, value in self.fields.items():
            if value in ("", [], {}):
                continue
            if isinstance(value, dict):
                names.update(f"{self.name(key)}.{inner}" for inner in value if value[inner] is not None)
            else:
                names.add(self.name(key))
        return names

    def read_turns(self, entries: Any, *, are_all_questions: bool, weights: list[Any] | None = None) -> list[Message]:
        """Read a list of messages, or of strings that alternate between user and assistant or are all questions."""
        if not isinstance(entries, list) or set(map(type, entries)) - {str}:
            return self.reader.read(entries, weights)
        if entries and is_message(as_container(entries[0])):  # each is in JSON
            return self.reader.read(list(map(decoded, entries)), weights)
        turns: list[Message] = []
        for text in entries:
            if are_all_questions and turns:
                turns.append({"role": "assistant", "content": ""})  # for the target to fill in
            role = "assistant" if len(turns) % 2 else "user"
            turns.append({"role": role, "content": text})
        return self.reader.read(turns, weights)

    def take_weights(self) -> list[Any] | None:
        """The record's list that marks which of its messages are supervised, if it has one."""
        if not self.fields:
            return None
        weights = decoded(take_first(self.fields, *_TURN_MASKS))
        if weights is not None and not isinstance(weights, list):
            raise Unreadable("a mask does not fit the messages", "it is not a list")
        return weights

    def take_history(self) -> list[Message]:
        """The earlier turns in `history`: messages, alternating strings, or pairs of a question and its answer."""
        history = decoded(self.fields.pop("history", None)) or []
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = list(chain.from_iterable(history))
        return self.read_turns(history, are_all_questions=False)

    def add_answer(self, messages: list[Message], key: str) -> list[Message]:
        """`messages`, followed by the answer in column `key`."""
        value = self.fields.pop(key)
        entries = as_entries(value)
        if entries is None:
            if is_several_texts(value):
                raise Unreadable("several answers in one column", key)
            entries = [{"role": "assistant", "content": value}]
        answer = self.reader.read(entries)
        if answer[0]["role"] != "assistant":
            return _join_repeated_prompt(messages, answer)
        if key == self.opened.reply_key and messages and messages[-1]["role"] == "assistant":
            if messages[-1]["content"].strip() not in ("", answer[0]["content"].strip()):
                raise Unusable("the request ends with the beginning of its answer")
            return [*messages[:-1], messages[-1] | answer[0], *answer[1:]]  # the log has it in both places
        return messages + answer

    def finish(self, messages: list[Message], form: Form = Form.MESSAGES) -> Conversation:
        """Join `messages` with the fields that any layout may have: system prompt, tools, options and so on."""
        if not messages:
            raise Unreadable("no messages")
        self._check_whole()
        conversation = self._with_other_fields(messages, form)
        if len(conversation.messages) > MAX_MESSAGES:
            raise Unreadable(f"over {MAX_MESSAGES:,} messages")
        self.reader.remove_padding(conversation.tools)
        return conversation

    def check_succeeded(self) -> None:
        """Raise for a logged request that got no answer, unless the target is to answer it anyway."""
        if self.opened.failure and not self._ignores_answers:
            raise Excused(FAILED_REQUEST, self.opened.failure)

    def _check_whole(self) -> None:
        if self.fields.get("previous_response_id"):
            raise Unusable("the request's history is not in the log", "previous_response_id")
        if self.reader.is_partly_supervised and not self._ignores_answers:
            raise Unusable("only a part of an answer is marked for training")

    def _with_other_fields(self, messages: list[Message], form: Form) -> Conversation:
        fields = self.fields
        if not fields:
            return Conversation(messages, form=form)
        options = decoded(fields.pop("chat_template_kwargs", None)) or {}
        if not isinstance(options, dict):
            raise Unreadable("chat_template_kwargs is not an object")
        if fields.pop("already_templated", None) is True:
            form = Form.TEMPLATED
        source = fields.pop("source", None)
        self._add_reasoning(messages[-1])
        return Conversation(
            self._take_system(messages) + messages,
            source=None if source is None else str(source),
            tools=read_tools(take_first(fields, *_TOOLS)),
            cut=is_cut(take_first(fields, *FINISH_KEYS)),
            options=options,
            form=form,
            is_regenerated=fields.pop("draftline", None) is not None,
        )

    def _take_system(self, messages: list[Message]) -> list[Message]:
        """The system message that the record has in a column, if it is to go before `messages`."""
        system = None
        if messages[0]["role"] not in ("system", "developer"):
            system = take_first(self.fields, *SYSTEMS)
        if system is None:
            system = take_first(self.fields, "system_instruction")  # an API sends this before any other
        if system is None:
            return []
        added = self.reader.read([{"role": "system", "content": system}])
        if added[0]["content"] == messages[0]["content"] and messages[0]["role"] != "user":
            return []
        return added

    def _add_reasoning(self, last: Message) -> None:
        """Give the last answer the reasoning that the record has in a column, unless it has its own."""
        if last["role"] != "assistant" or "reasoning_content" in last or "</think>" in last["content"]:
            return
        for key in REASONING_KEYS:
            if self.fields.get(key) and isinstance(self.fields[key], str):
                last["reasoning_content"] = self.fields.pop(key)
                return


def as_entries(value: Any) -> list[Any] | None:
    """The messages, still in the record's spelling, that a column holds. None if it holds something else."""
    if isinstance(value, str):
        if _ENCODED_MESSAGES.match(value):
            return decoded(value)
        return None
    entries = as_list(value)
    if not entries or not is_message(as_container(entries[0])):
        return None
    return list(map(as_container, entries))


def is_several_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and isinstance(value[0], str)


def _join_repeated_prompt(prompt: list[Message], chosen: list[Message]) -> list[Message]:
    """Preference data repeats the prompt in `chosen`, but may leave out its system message or its earlier turns."""
    for start in range(len(prompt)):
        repeated = prompt[start:]
        if chosen[: len(repeated)] == repeated:
            return prompt[:start] + chosen
    if chosen[0]["role"] == "tool":
        return prompt + chosen
    if chosen[0]["role"] == "user":
        return [message for message in prompt if message["role"] in ("system", "developer")] + chosen
    return chosen
