"""One conversation under one chat template: the tokens of each turn's prompt, and those of its answer.

An answer's prompt is what the template renders for the turns before it with a generation prompt, tokenised in one
piece, as an engine does. The answer is what the template adds to that text when it is given the turn as well.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from draftline.data.chat.reasoning import extract_tagged_reasoning
from draftline.data.chat.template import Template
from draftline.data.chat.traits import ANSWER_MARKER, TemplateTraits
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message

_CONTEXT_CHARACTERS = 16  # of the prompt, which are tokenised with an answer
_CHARACTERS_PER_TOKEN = 16  # a generous guess, which is checked
_SPARE_TOKENS = 32  # the last tokens of a text that was cut short may differ from those of the whole


@dataclass(frozen=True)
class ChatFormat:
    """How a target writes conversations under one set of template options."""

    template: Template
    options: dict[str, Any]
    traits: TemplateTraits
    stop_tokens: frozenset[int]
    stop_strings: list[str]  # the text of the stop tokens


class Transcript:
    """A conversation made ready for a template. A `turn` is an index into its messages."""

    def __init__(self, conversation: Conversation, chat_format: ChatFormat) -> None:
        self._conversation = conversation
        self._format = chat_format
        self._template = chat_format.template
        self._traits = chat_format.traits
        self._messages = [extract_tagged_reasoning(message, self._traits) for message in conversation.messages]
        self._adapted = [self._traits.adapt(message) for message in self._messages]

    def prompt_text(self, turn: int) -> str:
        """What an engine would feed the target to have it write `turn`, which may be the one after the last."""
        return self._render(self._adapted[:turn], add_generation_prompt=True)

    def answer_tokens(self, turn: int, prompt_text: str, max_length: int) -> list[int]:
        """What the target would generate for `turn`: all of it, or more than `max_length` of the first tokens."""
        message = self._messages[turn]
        text = self._answer_text(turn, prompt_text)
        is_cut = self._conversation.cut and turn == len(self._messages) - 1
        if is_cut:
            return self._encode_answer(prompt_text, self._strip_closing(text, message), max_length)
        return self._end_turn(self._encode_answer(prompt_text, text, max_length), message)

    def loses_reasoning(self, turn: int) -> bool:
        """Whether `turn` has reasoning that the template has no place for."""
        return "reasoning_content" in self._messages[turn] and self._traits.reasoning.delimiters is None

    def _render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        tools = self._conversation.tools
        return self._template.render(messages, tools, self._format.options, add_generation_prompt=add_generation_prompt)

    def _answer_text(self, turn: int, prompt_text: str) -> str:
        """What the template writes for `turn` after the prompt, with whatever it closes the turn with."""
        whole = self._render(self._adapted[: turn + 1])
        if whole.startswith(prompt_text) and not self._traits.reasoning.is_dropped:
            return whole.removeprefix(prompt_text)

        # The generation prompt is not how the template opens a finished turn. The turn's body is still right, and a
        # marker in its place shows where that begins.
        marker = self._traits.adapt({"role": "assistant", "content": ANSWER_MARKER})
        before_body, found, _ = self._render([*self._adapted[:turn], marker]).rpartition(ANSWER_MARKER)
        if not found or not whole.startswith(before_body):
            raise Unusable("the chat template writes the answer under another prompt than it serves")
        body = whole.removeprefix(before_body)
        delimiters = self._traits.reasoning.delimiters
        if delimiters and not delimiters.opening.strip():  # the prompt has opened the reasoning
            reasoning = self._adapted[turn].get("reasoning_content", "").strip("\n")
            return reasoning + delimiters.closing + body
        return body

    def _strip_closing(self, text: str, message: Message) -> str:
        """End an answer that was cut where the data does, without whatever the template closes it with."""
        last_stop = max(map(text.rfind, self._format.stop_strings), default=-1)
        if last_stop >= 0:
            text = text[:last_stop]
        if "tool_calls" in message:
            return text
        last_part = message["content"]
        if not last_part.strip():
            last_part = message.get("reasoning_content", "")
        for written in (last_part, last_part.strip()):  # some templates trim it
            if written and written in text:
                return text[: text.rfind(written) + len(written)]
        return text

    def _encode_answer(self, prompt_text: str, text: str, max_length: int) -> list[int]:
        """Tokenise an answer as a continuation, since some tokenizers put a space before the start of a text."""
        context_text = prompt_text[-_CONTEXT_CHARACTERS:]
        context = _encode_context(self._template, context_text)
        tokens = encode_start(self._template, context_text + text, max_length + len(context))
        if tuple(tokens[: len(context)]) == context:
            return tokens[len(context) :]
        # A token spans the boundary in the joined text, but the target starts a new one when it answers.
        return encode_start(self._template, text, max_length)

    def _end_turn(self, answer: list[int], message: Message) -> list[int]:
        """End an answer where generation would: at the first stop token that the template itself writes."""
        stop_tokens = self._format.stop_tokens
        stops = [index for index, token in enumerate(answer) if token in stop_tokens]
        if len(stops) > 1:  # any that the message spells out come first
            closing = min(self._count_own_stops(message), len(stops) - 1)
            return answer[: stops[closing] + 1]
        if stops:
            return answer[: stops[0] + 1]

        # Some templates leave a turn open, and the target ends it by writing the next speaker's token.
        following = self._traits.after_answer
        if "tool_calls" in message:
            following = self._traits.tools.after_call
        next_token = self._template.encode(following)[:1]
        if stop_tokens.intersection(next_token):
            return answer + next_token
        if answer and self._template.decode(answer[-1:]).isspace():  # the template's separator between turns
            return answer[:-1]
        return answer

    def _count_own_stops(self, message: Message) -> int:
        """How many stop tokens are spelt out in the parts of `message` that the template writes."""
        parts = [message["content"], message.get("tool_calls")]
        if self._traits.reasoning.delimiters:
            parts.append(message.get("reasoning_content"))
        return sum(map(str(parts).count, self._format.stop_strings))


def encode_start(template: Template, text: str, num_tokens: int) -> list[int]:
    """The tokens of `text`, or more than `num_tokens` of the first. A huge text would take gigabytes whole."""
    enough_characters = (num_tokens + 2 * _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
    if len(text) > enough_characters:
        tokens = template.encode(text[:enough_characters])
        if len(tokens) > num_tokens + _SPARE_TOKENS:
            return tokens
    return template.encode(text)


@lru_cache(maxsize=4)
def _encode_context(template: Template, text: str) -> tuple[int, ...]:
    """The tokens of the end of a prompt. That is mostly the generation prompt, and so the same every time."""
    return tuple(template.encode(text))
