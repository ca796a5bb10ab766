"""Turn conversations into tokens with the target's own chat template, and find the tokens that the target wrote."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import jinja2

from draftline.data.conversations import Conversation, Message, Unusable


@dataclass
class Document:
    tokens: list[int] = field(default_factory=list)
    supervised: list[bool] = field(default_factory=list)

    def extend(self, tokens: list[int], *, supervised: bool) -> None:
        self.tokens += tokens
        self.supervised += [supervised] * len(tokens)


class Chat:
    def __init__(self, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = frozenset(stop_tokens)

    def prompt_tokens(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get the conversation's last answer."""
        return self._encode(self._render(conversation, conversation.prompt(), open_turn=True))

    def documents(self, conversation: Conversation) -> list[Document]:
        """Every answer under the very prefix it would be served with.

        That is one document, unless the template rewrites earlier turns (to drop their reasoning, say).
        """
        documents: list[Document] = []
        for turn, message in enumerate(conversation.messages):
            if message["role"] != "assistant" or turn == 0:
                continue
            prompt, answer = self._turn(conversation, turn)
            if not documents or prompt[: len(documents[-1].tokens)] != documents[-1].tokens:
                documents.append(Document())
            documents[-1].extend(prompt[len(documents[-1].tokens) :], supervised=False)
            documents[-1].extend(answer, supervised=True)
        if not documents:
            raise Unusable("no assistant turn")
        return documents

    def _turn(self, conversation: Conversation, turn: int) -> tuple[list[int], list[int]]:
        before = self._render(conversation, conversation.messages[:turn], open_turn=True)
        after = self._render(conversation, conversation.messages[: turn + 1], open_turn=False)
        if not after.startswith(before):
            raise Unusable("the template writes the answer under another prompt than it serves")
        prompt, whole = self._encode(before), self._encode(after)
        # A token may span the boundary in the joined text, but the target starts a new one when it answers.
        answer = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode(after[len(before) :])
        stops = [index for index, token in enumerate(answer) if token in self.stop_tokens]
        if stops:
            is_cut = conversation.cut and turn == len(conversation.messages) - 1
            answer = answer[: stops[-1] + (not is_cut)]
        return prompt, answer

    def _render(self, conversation: Conversation, messages: list[Message], *, open_turn: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, add_generation_prompt=open_turn, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise Unusable("rejected by the chat template") from error

    def _encode(self, text: str) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except (TypeError, UnicodeError) as error:
            raise Unusable("text is not valid Unicode") from error
