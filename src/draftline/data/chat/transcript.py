"""One conversation under one chat template: the text of each turn's prompt, and the text and tokens of its answer.

An answer's prompt is what the template renders for the turns before it with a generation prompt, as an engine does.
The answer is what the template adds to that text when it is given the turn as well.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftline.data.chat.encoding import encode_answer
from draftline.data.chat.probe import ANSWER, ANSWER_MARKER
from draftline.data.chat.reasoning import extract_tagged_reasoning
from draftline.data.chat.template import Template
from draftline.data.chat.traits import TemplateTraits
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message
from draftline.data.read.parts import REASONING_KEYS

_PROMPT_ENDING = 16  # characters, which show how a prompt opens the turn
_REASONING_SAMPLE = 40  # characters, by which reasoning is found in an answer's text


@dataclass(frozen=True, eq=False)
class ChatFormat:
    """How a target writes conversations under one set of template options."""

    template: Template
    options: dict[str, Any]
    traits: TemplateTraits
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]  # the text of the stop tokens


class Transcript:
    """A conversation made ready for a template. A `turn` is an index into its messages.

    Where a method takes `first`, it renders a window: the first prompt, and then the messages from `first` on.
    """

    def __init__(self, conversation: Conversation, chat_format: ChatFormat) -> None:
        self._tools = conversation.tools
        self._format = chat_format
        self._template = chat_format.template
        self._traits = chat_format.traits
        self._messages = _tidy_answers(conversation, chat_format)
        self._adapted = [self._traits.adapt(message) for message in self._messages]
        self._roles = [message["role"] for message in self._messages]
        self._has_developer = "developer" in self._roles

    def prompt_text(self, turn: int, first: int = 0) -> str:
        """What an engine would feed the target to have it write `turn`, which may be the one after the last."""
        return self._render(self._history(turn, first), add_generation_prompt=True)

    def answer_text(self, turn: int, prompt_text: str, first: int = 0) -> str:
        """What the target writes for `turn` after its prompt, with whatever the template closes the turn with."""
        history = self._history(turn, first)
        answer = self._adapted[turn]
        text = self._continue_prompt(history, prompt_text, answer)
        if text is None:
            text = self._continue_bare_prompt(turn, prompt_text)
        delimiters = self._traits.reasoning.delimiters
        if delimiters and delimiters.is_opened_by(prompt_text):
            if text is not None and delimiters.closing.strip() in text:
                return text
            body = self._find_body(history, _without_reasoning(answer))
            return answer.get("reasoning_content", "").strip("\n") + delimiters.closing + body
        if text is None:
            return self._find_body(history, answer)
        return text

    def answer_tokens(self, turn: int, prompt_text: str, text: str, max_length: int) -> list[int]:
        """What the target would generate of the answer `text`: all of it, or more than `max_length` tokens."""
        message = self._messages[turn]
        if "finish_reason" in message:
            return encode_answer(self._template, prompt_text, self._strip_closing(text, message), max_length)
        return self._end_turn(encode_answer(self._template, prompt_text, text, max_length), message)

    def loses_reasoning(self, turn: int, text: str) -> bool:
        """Whether `turn` has reasoning that the template has left out of its `text`."""
        reasoning = self._messages[turn].get("reasoning_content")
        if reasoning is None:
            return False
        return self._traits.reasoning.delimiters is None or reasoning.strip()[:_REASONING_SAMPLE] not in text

    def check_tools_are_placed(self) -> None:
        """Raise `Unusable` if the target would never learn of the tools, from the template or a system message."""
        if not self._tools or self._traits.tools.writes_definitions:
            return
        opening = self._adapted[: [*self._roles, "assistant"].index("assistant", 1)]
        instructions = "".join(str(message["content"]) for message in opening if message["role"] != "user")
        if all(str(tool["function"]["name"]) in instructions for tool in self._tools):
            return
        opening = self._traits.place_instructions(opening)
        without_tools = self._template.render(opening, None, self._format.options, add_generation_prompt=True)
        if self._render(opening, add_generation_prompt=True) == without_tools:
            raise Unusable("the chat template cannot write tool definitions")

    def window_start(self, turn: int) -> int:
        """The `first` of the shortest window in which `turn` follows what it really does: the answer before it."""
        for earlier in reversed(range(turn)):
            if self._roles[earlier] == "assistant":
                return earlier
        return 0

    def _history(self, turn: int, first: int) -> list[Message]:
        if first == 0:
            return self._adapted[:turn]
        return self._adapted[: self._roles.index("assistant")] + self._adapted[first:turn]

    def _render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        if self._has_developer:
            messages = self._traits.place_instructions(messages)
        options = self._format.options
        return self._template.render(messages, self._tools, options, add_generation_prompt=add_generation_prompt)

    def _continue_prompt(self, history: list[Message], prompt_text: str, answer: Message) -> str | None:
        """What the template adds to the prompt for `answer`, or None if it does not write a turn after its prompt."""
        whole = self._render([*history, answer])
        if whole.startswith(prompt_text):
            return whole.removeprefix(prompt_text)
        return None

    def _continue_bare_prompt(self, turn: int, prompt_text: str) -> str | None:
        """As `_continue_prompt`, after a short history whose calls have no reasoning.

        Harmony keeps the reasoning of a chain of calls in the prompt, but drops it once the final answer follows. The
        answer reads the same after a history that has none to drop.
        """
        if "tool" not in self._roles[:turn]:
            return None
        bare_history = [_without_preamble(message) for message in self._history(turn, self.window_start(turn))]
        with suppress(Unusable):
            bare_prompt = self._render(bare_history, add_generation_prompt=True)
            if bare_prompt.endswith(prompt_text[-_PROMPT_ENDING:]):
                return self._continue_prompt(bare_history, bare_prompt, self._adapted[turn])
        return None

    def _find_body(self, history: list[Message], answer: Message) -> str:
        """An answer's text, where the generation prompt is not how the template opens a finished turn.

        The turn's body is still right, and a marker in its place shows where that begins.
        """
        before_body, found, _ = self._render([*history, self._traits.adapt(ANSWER)]).rpartition(ANSWER_MARKER)
        whole = self._render([*history, answer])
        if not found or not whole.startswith(before_body):
            raise Unusable("the chat template writes the answer under another prompt than it serves")
        return whole.removeprefix(before_body)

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


def _tidy_answers(conversation: Conversation, chat_format: ChatFormat) -> list[Message]:
    """The messages, with each answer's reasoning in its own field, and a `finish_reason` on each that was cut."""
    messages = list(conversation.messages)
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if conversation.cut and turn == len(messages) - 1:
            message = message | {"finish_reason": "length"}
        message = _without_end_of_turn(message, chat_format.stop_strings)
        messages[turn] = extract_tagged_reasoning(message, chat_format.traits, messages[turn - 1]["role"])
    return messages


def _without_end_of_turn(message: Message, stop_strings: tuple[str, ...]) -> Message:
    """An answer without the stop tokens that it was saved with, since the template writes its own."""
    content = message["content"]
    if not content.rstrip().endswith(stop_strings) or "token_ids" in message:  # we saved that one, without its stop
        return message
    while stop := next((text for text in stop_strings if content.rstrip().endswith(text)), None):
        content = content.rstrip().removesuffix(stop)
    whole = {key: value for key, value in message.items() if key != "finish_reason"}
    return whole | {"content": content}


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _without_preamble(message: Message) -> Message:
    """A turn of calls without the reasoning or text before them. Any other message stays as it is."""
    if "tool_calls" not in message:
        return message
    return _without_reasoning(message) | {"content": message["content"][:0]}
