"""Turn conversations into tokens with the target's own chat template, and find the tokens that the target wrote.

An answer's prompt is what the template renders for the turns before it with a generation prompt, tokenised in one
piece, as an engine does. The answer is what the template adds to that text when it is given the turn as well.
"""

import copy
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from draftline.data.chat.template import ANSWER, Template, TemplateTraits, probe_traits
from draftline.data.read.conversations import Conversation, Document
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message
from draftline.errors import InputError

_TAGGED = re.compile(r"(?:\s*+<think>(.*?)(?:</think>|\Z)|((?:(?!<think>).)*?)\n</think>)(.*)", re.DOTALL)
_CONTEXT = 16  # characters of the prompt that are tokenised with an answer
_CHARACTERS_PER_TOKEN = 16  # a generous guess, which is checked


@dataclass
class Tokenised:
    documents: list[Document] = field(default_factory=list)
    is_cut: bool = False  # supervised tokens were lost to the length limit
    lost_reasoning: bool = False  # the template has no place for it


class Chat:
    def __init__(self, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self.template = Template(tokenizer)
        self.stop_tokens = frozenset(stop_tokens)
        self._stop_words = [word for token in self.stop_tokens if (word := self.template.decode([token]))]
        self.options: dict[str, Any] = {}
        vocabulary = tokenizer.get_vocab()
        self.vocabulary_size = max(vocabulary.values()) + 1
        self._vocabulary = _digest(sorted(vocabulary.items()))
        self._special_tokens = json.dumps(tokenizer.special_tokens_map, sort_keys=True, default=str)
        self._traits: dict[str, TemplateTraits] = {}

    def with_options(self, options: dict[str, Any]) -> "Chat":
        """The same, with variables for the template. A record's own take precedence."""
        for name in options:
            if not re.search(rf"\b{re.escape(name)}\b", self.template.text + self.template.text_with_tools):
                raise InputError(
                    f"The target's chat template has no option `{name}`, so it would change nothing. "
                    "Check the spelling in --template-options, or leave it out."
                )
        chat = copy.copy(self)
        chat.options = options
        return chat

    def digest(self) -> str:
        """Changes with whatever changes the tokens."""
        sample = self.template.encode(" Ça va?\n\n  It's 12345 e\u0301, 東京.")  # shows most rules for splitting text
        templates = self.template.text, self.template.text_with_tools
        return _digest(
            [self._vocabulary, self._special_tokens, sorted(self.stop_tokens), templates, self.options, sample]
        )

    def prompt_tokens(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get the conversation's last answer."""
        return self.open_turn(replace(conversation, messages=conversation.prompt()))

    def open_turn(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get an answer that follows all the messages."""
        traits = self._traits_for(conversation)
        messages = [traits.spell(_untag(message, traits)) for message in conversation.messages]
        return self.template.encode(self._render(conversation, messages, open_turn=True))

    def tokenise(self, conversation: Conversation, max_length: int) -> Tokenised:
        """Every answer under the very prefix it would be served with.

        That is one document, unless the template rewrites earlier turns (to drop their reasoning, say).
        """
        traits, result = self._traits_for(conversation), Tokenised()
        messages = [_untag(message, traits) for message in conversation.messages]
        spelt, documents = [traits.spell(message) for message in messages], result.documents
        for turn in conversation.answers():
            before = self._render(conversation, spelt[:turn], open_turn=True)
            prompt = self._encode_start(before, max_length)
            if len(prompt) >= max_length:
                result.is_cut = True
                if messages[turn - 1]["role"] == "user":  # within a chain of tool calls, a later prompt may be shorter
                    break
                continue
            answer = self._exact_tokens(conversation.messages[turn])
            if answer is None:
                is_cut = conversation.cut and turn == len(messages) - 1
                text = self._answer_text(conversation, spelt[: turn + 1], before)
                text = self._leave_open(text, messages[turn]) if is_cut else text
                answer = self._encode_answer(before, text, max_length)
                answer = answer if is_cut else self._end_turn(answer, messages[turn], traits)
                result.lost_reasoning |= "reasoning_content" in messages[turn] and not traits.frame
            if not documents or prompt[: len(documents[-1].tokens)] != documents[-1].tokens:
                documents.append(Document())
            documents[-1].extend(prompt[len(documents[-1].tokens) :], supervised=False)
            documents[-1].extend(answer[: max_length - len(prompt)], supervised=True)
            result.is_cut |= len(prompt) + len(answer) > max_length
        result.documents = [document for document in documents if any(document.supervised)]
        return result

    def read_answer(self, conversation: Conversation, tokens: list[int]) -> Message:
        """The message that the target wrote as `tokens`, with its reasoning set apart, as an engine returns it."""
        traits, is_cut = self._traits_for(conversation), tokens[-1] not in self.stop_tokens
        text = self.template.decode(tokens if is_cut else tokens[:-1])
        message: Message = {"role": "assistant", "content": text.removeprefix(traits.lead)}
        if traits.frame:
            opening, closing = (part.strip() for part in traits.frame)
            reasoning, is_closed, content = text.partition(closing) if closing else (text, "", "")
            if text.lstrip().startswith(opening) and (is_closed or is_cut or opening):
                message["content"] = content.lstrip("\n")
                if reasoning := reasoning.lstrip().removeprefix(opening).strip("\n"):
                    message["reasoning_content"] = reasoning
        return self.with_tokens(message, tokens)

    def with_tokens(self, message: Message, tokens: list[int]) -> Message:
        """Text does not always tokenise back to the tokens that were written, so an answer carries them.

        The check lets them lapse when the text is edited, or when another vocabulary reads the file.
        """
        return message | {"token_ids": tokens, "token_check": self._check(message, tokens)}

    def _check(self, message: Message, tokens: Any) -> str:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return _digest([self._vocabulary, message["content"], message.get("reasoning_content"), calls, tokens])[:12]

    def _exact_tokens(self, message: Message) -> list[int] | None:
        tokens = message.get("token_ids")
        return tokens if tokens and message["token_check"] == self._check(message, tokens) else None

    def _traits_for(self, conversation: Conversation) -> TemplateTraits:
        options = self.options | conversation.options
        key = repr(options)
        if key not in self._traits:
            if len(self._traits) > 256:  # records may each bring their own options
                self._traits = {}
            self._traits[key] = traits = probe_traits(self.template, options)
            return traits
        return self._traits[key]

    def _render(self, conversation: Conversation, messages: list[Message], *, open_turn: bool) -> str:
        options = self.options | conversation.options
        return self.template.render(messages, conversation.tools, options, open_turn=open_turn)

    def _answer_text(self, conversation: Conversation, messages: list[Message], before: str) -> str:
        traits = self._traits_for(conversation)
        after = self._render(conversation, messages, open_turn=False)
        if after.startswith(before) and not traits.drops_reasoning:
            return after[len(before) :]
        # The generation prompt is not how the template opens a finished turn. The turn's body is still right.
        stand_in = [*messages[:-1], traits.spell({"role": "assistant", "content": ANSWER})]
        opening, found, _ = self._render(conversation, stand_in, open_turn=False).rpartition(ANSWER)
        if not found or not after.startswith(opening):
            raise Unusable("the chat template writes the answer under another prompt than it serves")
        if traits.frame and not traits.frame[0].strip():  # the prompt has opened the reasoning
            return messages[-1].get("reasoning_content", "").strip("\n") + traits.frame[1] + after[len(opening) :]
        return after[len(opening) :]

    def _leave_open(self, text: str, message: Message) -> str:
        """An answer that was cut stops where the data does, without whatever the template closes it with."""
        stop = max((text.rfind(word) for word in self._stop_words), default=-1)
        text = text[:stop] if stop >= 0 else text
        last = message["content"] if message["content"].strip() else message.get("reasoning_content", "")
        for spelling in (last, last.strip()):
            if spelling and spelling in text and "tool_calls" not in message:
                return text[: text.rfind(spelling) + len(spelling)]
        return text

    def _encode_start(self, text: str, num_tokens: int) -> list[int]:
        """The tokens of `text`, or more than `num_tokens` of the first. A huge text would take gigabytes whole."""
        enough = (num_tokens + 64) * _CHARACTERS_PER_TOKEN
        if len(text) > enough and len(tokens := self.template.encode(text[:enough])) > num_tokens + 32:
            return tokens
        return self.template.encode(text)

    def _encode_answer(self, before: str, text: str, max_length: int) -> list[int]:
        """Tokenised as a continuation, since some tokenizers put a space before the start of a text."""
        context = self.template.encode(before[-_CONTEXT:])
        tokens = self._encode_start(before[-_CONTEXT:] + text, max_length + len(context))
        if tokens[: len(context)] == context:
            return tokens[len(context) :]
        # A token spans the boundary in the joined text, but the target starts a new one when it answers.
        return self._encode_start(text, max_length)

    def _end_turn(self, answer: list[int], message: Message, traits: TemplateTraits) -> list[int]:
        """Up to the template's first stop token. Any that the message itself spells out come before that one."""
        stops = [index for index, token in enumerate(answer) if token in self.stop_tokens]
        if len(stops) > 1:
            own = str(
                [message["content"], traits.frame and message.get("reasoning_content"), message.get("tool_calls")]
            )
            stops = stops[sum(map(own.count, self._stop_words)) :] or stops[-1:]
        if stops:
            return answer[: stops[0] + 1]
        # Some templates leave a turn open, and the target ends it by writing the next speaker's token.
        following = self.template.encode(traits.after_call if "tool_calls" in message else traits.after_answer)[:1]
        if self.stop_tokens.intersection(following):
            return answer + following
        return answer[:-1] if answer and self.template.decode(answer[-1:]).isspace() else answer


def _untag(message: Message, traits: TemplateTraits) -> Message:
    """Move reasoning from `<think>` tags into its own field, where the template looks for it."""
    if message["role"] != "assistant" or traits.keeps_tags or "reasoning_content" in message:
        return message
    match = _TAGGED.match(message["content"]) if "think>" in message["content"] else None
    if match is None:
        return message
    reasoning = (match[1] or match[2] or "").strip("\n")
    return message | {"content": match[3].lstrip("\n")} | ({"reasoning_content": reasoning} if reasoning else {})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
