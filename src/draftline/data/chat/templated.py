"""Text that has been through the target's chat template already: a completions prompt, or a whole conversation.

It is never templated again. It is cut into pieces at the starts and ends of the answers, and the pieces are the
messages of a conversation whose form is `TEMPLATED`. Joined, they are the very text.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from draftline.data.chat.encoding import encode_answer
from draftline.data.chat.probe import ANSWER, ANSWER_MARKER, QUESTION_MARKER, RESULT_MARKER, Probe
from draftline.data.chat.transcript import ChatFormat
from draftline.data.read.conversations import Conversation, Form
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message

OTHER_TEMPLATE = "text in another chat template than the target's"

_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|.", re.DOTALL)
# What comes before an answer in the best-known templates.
_ANY_TEMPLATES_TURN = re.compile(
    r"<\|im_start\|>assistant|<\|start_header_id\|>assistant|<start_of_turn>model|<\|turn>model|\[/INST\]"
    r"|<[|｜]assistant[|｜]>|<\|start\|>assistant",  # noqa: RUF001
    re.IGNORECASE,
)


class _Markers(NamedTuple):
    """How a template sets its turns apart. The examples are ChatML's."""

    start: str  # the BOS token, if the template begins with one
    user_header: str  # "<|im_start|>user"
    result_header: str  # what comes before a tool's result
    assistant_header: str  # "<|im_start|>assistant\n"
    generation_prompt: str  # that header, and perhaps the opening of the reasoning
    end_of_turn: str  # "<|im_end|>"
    before_next_question: str  # "<|im_end|>\n<|im_start|>user\n"


class TemplatedTranscript:
    """What a `Transcript` is to messages, for the pieces of templated text."""

    def __init__(self, conversation: Conversation, chat_format: ChatFormat) -> None:
        self._pieces = [message["content"] for message in conversation.messages]
        self._template = chat_format.template

    def prompt_text(self, turn: int) -> str:
        return "".join(self._pieces[:turn])

    def answer_text(self, turn: int, prompt_text: str) -> str:
        return self._pieces[turn]

    def answer_tokens(self, turn: int, prompt_text: str, text: str, max_length: int) -> list[int]:
        return encode_answer(self._template, prompt_text, text, max_length)

    def loses_reasoning(self, turn: int, text: str) -> bool:
        return False


def may_be_templated(conversation: Conversation) -> bool:
    """A quick test that spares nearly all conversations the rest: templates begin with a special token."""
    if conversation.form is Form.PROMPT:
        for message in conversation.messages:
            if message["role"] != "system":
                return message["content"].lstrip().startswith(("<", "["))
    return conversation.form is Form.TEXT


def split_templated(conversation: Conversation, chat_format: ChatFormat) -> Conversation:
    """`conversation` in pieces if its text is templated, and otherwise as it is."""
    markers = _find_markers(chat_format)
    question, *answers = [message for message in conversation.messages if message["role"] != "system"]
    text = question["content"]
    if not markers.user_header or not markers.assistant_header.strip() or markers.user_header not in text:
        if conversation.form is Form.TEXT or _ANY_TEMPLATES_TURN.search(text):
            raise Unusable(OTHER_TEMPLATE)
        return conversation
    system = conversation.messages[0]["content"]
    if system.strip() not in text or len(answers) > 1 or any("tool_calls" in answer for answer in answers):
        raise Unusable("a templated prompt beside messages that are not")
    if not text.lstrip().startswith(markers.start):
        text = markers.start + text  # a completions endpoint adds it

    pieces = _split_text(text, markers, chat_format.stop_strings)
    is_open = pieces[-1]["role"] == "assistant" and not pieces[-1]["content"].endswith(chat_format.stop_strings)
    if answers or (conversation.form is Form.PROMPT and is_open):  # then all of the text is the prompt
        prompt = _with_generation_prompt(text, markers, is_open=is_open)
        pieces = [{"role": "user", "content": prompt}]
        pieces += [_as_piece(answer, prompt, markers, chat_format, is_cut=conversation.cut) for answer in answers]
        return replace(conversation, messages=pieces, form=Form.TEMPLATED)

    if is_open and not pieces[-1]["content"].strip():
        pieces.pop()
    else:
        pieces = _with_last_question_open(pieces, markers)
    return replace(conversation, messages=pieces, form=Form.TEMPLATED, cut=False)


def _split_text(text: str, markers: _Markers, stop_strings: tuple[str, ...]) -> list[Message]:
    """Cut `text` where each answer starts and ends. An answer that the text ends in, or just before, has no stop."""
    pieces = []
    position = 0
    while (header := text.find(markers.assistant_header, position)) >= 0:
        start = header + len(markers.assistant_header)
        if text.startswith(markers.generation_prompt, header):
            start = header + len(markers.generation_prompt)
        end = _find_answer_end(text, start, markers, stop_strings)
        pieces.append(_as_context(text[position:start], markers, is_first=position == 0))
        pieces.append({"role": "assistant", "content": text[start:end]})
        position = end
    if position == 0 or markers.user_header in text[position:]:
        pieces.append({"role": "user", "content": text[position:]})
    return pieces


def _find_answer_end(text: str, start: int, markers: _Markers, stop_strings: tuple[str, ...]) -> int:
    """After the answer's stop token. Some templates end earlier answers with a token that the target never writes."""
    next_question = text.find(markers.before_next_question, start)
    limit = next_question + len(markers.before_next_question)
    if next_question < 0:
        next_question = len(text)
        limit = len(text)
    ends = []
    for stop in stop_strings:
        if (position := text.find(stop, start, limit)) >= 0:
            ends.append(position + len(stop))
    return min(ends, default=next_question)


def _as_context(piece: str, markers: _Markers, *, is_first: bool) -> Message:
    """The text between two answers. A tool's result is told apart, since the call before it cannot be written anew."""
    has_result_header = bool(markers.result_header) and markers.result_header in piece
    if not is_first and (has_result_header or markers.user_header not in piece):
        return {"role": "tool", "content": piece}
    return {"role": "user", "content": piece}


def _with_generation_prompt(text: str, markers: _Markers, *, is_open: bool) -> str:
    if is_open:
        return text
    if text.endswith(markers.assistant_header.rstrip()):  # tables and editors lose a last line break
        text = text.removesuffix(markers.assistant_header.rstrip())
    return text + markers.generation_prompt


def _with_last_question_open(pieces: list[Message], markers: _Markers) -> list[Message]:
    if pieces[-1]["role"] == "assistant":
        return pieces
    prompt = _with_generation_prompt(pieces[-1]["content"], markers, is_open=False)
    return [*pieces[:-1], pieces[-1] | {"content": prompt}]


def _as_piece(answer: Message, prompt: str, markers: _Markers, chat_format: ChatFormat, *, is_cut: bool) -> Message:
    """The completion of a templated prompt as the target wrote it: with its reasoning, and with one stop token."""
    text = answer["content"].removeprefix(markers.assistant_header)
    delimiters = chat_format.traits.reasoning.delimiters
    if "reasoning_content" in answer:
        if delimiters is None:
            raise Unusable("the chat template has no place for the reasoning of a templated prompt")
        text = answer["reasoning_content"] + delimiters.closing + text
        if not delimiters.is_opened_by(prompt):
            text = (delimiters.opening or delimiters.tag) + text
    if text.rstrip().endswith(chat_format.stop_strings):
        text = text.rstrip()
    elif not is_cut:
        text += markers.end_of_turn
    return {"role": "assistant", "content": text}


@lru_cache(maxsize=4)
def _find_markers(chat_format: ChatFormat) -> _Markers:
    """Read the markers off a probe's prompt, and off its history."""
    traits = chat_format.traits
    probe = Probe(chat_format.template, chat_format.options, traits.wants_parts)
    before_question, _, after_question = probe.render(add_generation_prompt=True).partition(QUESTION_MARKER)
    _, _, end_of_question = probe.render().partition(QUESTION_MARKER)
    if end_of_question == after_question:  # the template has no generation prompt, or always writes it
        end_of_question = ""
    before_answer, _, after_last_answer = probe.render(ANSWER).partition(QUESTION_MARKER)[2].partition(ANSWER_MARKER)
    in_history = probe.render(ANSWER, {"role": "user", "content": "?"}).partition(QUESTION_MARKER)[2]
    before_next_question, _, _ = traits.after_answer.partition(QUESTION_MARKER)

    start = chat_format.template.bos_token
    if not before_question.lstrip().startswith(start):
        start = ""
    header = _common_start(after_question, before_answer, in_history)
    return _Markers(
        start=start,
        user_header=_common_end(before_question, before_next_question).removeprefix(end_of_question).strip(),
        result_header=traits.tools.after_call.partition(RESULT_MARKER)[0].strip(),
        assistant_header=header.removeprefix(end_of_question),
        generation_prompt=after_question.removeprefix(end_of_question),
        end_of_turn=_up_to_stop(after_last_answer, chat_format) or _up_to_stop(before_next_question, chat_format),
        before_next_question=before_next_question,
    )


def _common_start(*texts: str) -> str:
    """What all of `texts` begin with, in whole tags."""
    return "".join(_take_equal([_TAG_OR_CHARACTER.findall(text) for text in texts]))


def _common_end(*texts: str) -> str:
    """What all of `texts` end with, in whole tags."""
    backwards = _take_equal([_TAG_OR_CHARACTER.findall(text)[::-1] for text in texts])
    return "".join(reversed(backwards))


def _take_equal(lists: list[list[str]]) -> list[str]:
    equal = []
    for items in zip(*lists, strict=False):
        if len(set(items)) > 1:
            break
        equal.append(items[0])
    return equal


def _up_to_stop(text: str, chat_format: ChatFormat) -> str:
    """The start of `text`, up to and including its first stop token. Empty if it has none."""
    ends = [text.find(stop) + len(stop) for stop in chat_format.stop_strings if stop in text]
    return text[: min(ends, default=0)]
