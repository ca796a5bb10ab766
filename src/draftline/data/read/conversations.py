"""What a record holds: a conversation or, once that is tokenised, documents."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from draftline.data.read.messages import Message, says_something


class Form(Enum):
    """How far a conversation's text may have been through a chat template. `Chat.interpret` settles the middle two."""

    MESSAGES = auto()  # not at all
    PROMPT = auto()  # its prompt came as one string, which may be templated
    TEXT = auto()  # its only message is a whole templated conversation
    TEMPLATED = auto()  # its messages are consecutive pieces of templated text


@dataclass(frozen=True)
class Conversation:
    """A record's messages, with all else that the chat template needs to render them."""

    messages: list[Message]
    source: str | None = None  # a label by which figures are grouped
    tools: list[Any] | None = None
    cut: bool = False  # the last answer ran into a length limit, so it has no end-of-turn token
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template
    form: Form = field(default=Form.MESSAGES, compare=False)
    is_regenerated: bool = False  # it is a row of `regenerate`, so its answers follow the target's own prompts

    def answers(self) -> list[int]:
        """The indices of the messages to supervise. A first message has no prompt, so it is never one of them."""
        turns = []
        for turn, message in enumerate(self.messages):
            is_answer = turn > 0 and message["role"] == "assistant"
            if is_answer and "weight" not in message and says_something(message):
                turns.append(turn)
        return turns

    def is_unanswered(self) -> bool:
        """Whether this is a bare prompt: it awaits an answer, and has none to supervise."""
        return self.messages[-1]["role"] in ("user", "tool") and not self.answers()

    def answers_to_rewrite(self) -> list[int]:
        """The indices of the messages that the target would write anew. A call stays if its result follows."""
        turns = []
        for turn, message in enumerate(self.messages):
            if turn == 0 or message["role"] != "assistant":
                continue
            following = self.messages[turn + 1 : turn + 2]
            is_built_on = bool(following) and following[0]["role"] in ("tool", "assistant")
            if not says_something(message) or not (is_built_on or "weight" in message):
                turns.append(turn)
        return turns

    def prompt(self) -> list[Message]:
        """The messages before the first missing answer or, if none is missing, before the last one."""
        for turn, message in enumerate(self.messages):
            if turn > 0 and message["role"] == "assistant" and not says_something(message):
                return self.messages[:turn]
        if self.messages[-1]["role"] == "assistant":
            return self.messages[:-1]
        return self.messages

    def to_record(self) -> dict[str, Any]:
        """The record that `layouts.recognise` reads back as this conversation."""
        record: dict[str, Any] = {"messages": self.messages, "finish_reason": "length" if self.cut else "stop"}
        if self.tools:
            record["tools"] = self.tools
        if self.options:
            record["chat_template_kwargs"] = self.options
        if self.source:
            record["source"] = self.source
        if self.form is Form.TEMPLATED:
            record["already_templated"] = True
        return record


@dataclass
class Document:
    """One sequence of token ids to train on, and for each whether it is supervised."""

    tokens: list[int] = field(default_factory=list)
    supervised: list[bool] = field(default_factory=list)
    readable_copy: Conversation | None = None  # what the record gives as messages beside its token ids

    def extend(self, tokens: list[int], *, supervised: bool) -> None:
        self.tokens += tokens
        self.supervised += [supervised] * len(tokens)

    def to_record(self) -> dict[str, Any]:
        """The record that `layouts.recognise` reads back as this document."""
        return {"input_ids": self.tokens, "loss_mask": list(map(int, self.supervised))}
