"""What a record holds: a conversation or, once that is tokenised, documents."""

from dataclasses import dataclass, field
from typing import Any

from draftline.data.read.messages import Message, says_something


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    source: str | None = None
    tools: list[Any] | None = None
    cut: bool = False  # the last answer ran into a length limit, so it has no end-of-turn token
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template

    def answers(self) -> list[int]:
        """The turns to supervise."""
        return [
            turn
            for turn, message in enumerate(self.messages)
            if turn and message["role"] == "assistant" and "weight" not in message and says_something(message)
        ]

    def is_unanswered(self) -> bool:
        return self.messages[-1]["role"] in ("user", "tool") and not self.answers()

    def prompt(self) -> list[Message]:
        """The messages before the first missing answer or, if none is missing, before the last one."""
        for turn, message in enumerate(self.messages):
            if turn and message["role"] == "assistant" and not says_something(message):
                return self.messages[:turn]
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    def to_record(self) -> dict[str, Any]:
        extras = {"tools": self.tools, "chat_template_kwargs": self.options, "source": self.source}
        record = {"messages": self.messages, "finish_reason": "length" if self.cut else "stop"}
        return record | {key: value for key, value in extras.items() if value}


@dataclass
class Document:
    tokens: list[int] = field(default_factory=list)
    supervised: list[bool] = field(default_factory=list)

    def extend(self, tokens: list[int], *, supervised: bool) -> None:
        self.tokens += tokens
        self.supervised += [supervised] * len(tokens)

    def to_record(self) -> dict[str, Any]:
        return {"input_ids": self.tokens, "loss_mask": list(map(int, self.supervised))}
