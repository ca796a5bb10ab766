"""Turn conversations into documents with the target's own chat template, and generated tokens back into messages."""

import copy
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from draftline.data.chat.reasoning import parse_generated_text
from draftline.data.chat.template import Template
from draftline.data.chat.traits import probe_traits
from draftline.data.chat.transcript import ChatFormat, Transcript, encode_start
from draftline.data.read.conversations import Conversation, Document
from draftline.data.read.messages import Message
from draftline.errors import InputError

_SAMPLE_TEXT = " Ça va?\n\n  It's 12345 e\u0301, 東京."  # its tokens show most rules for splitting text
_MAX_CACHED_FORMATS = 256  # records may each bring their own options


@dataclass
class Tokenised:
    """The documents of one record, and what was lost in making them."""

    documents: list[Document] = field(default_factory=list)
    is_cut: bool = False  # supervised tokens were lost to the length limit
    lost_reasoning: bool = False  # the template has no place for it


class Chat:
    """A target's tokenizer, chat template and stop tokens. It can be pickled for worker processes."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self.template = Template(tokenizer)
        self.stop_tokens = frozenset(stop_tokens)
        self.options: dict[str, Any] = {}  # variables for the template
        vocabulary = tokenizer.get_vocab()
        self.vocabulary_size = max(vocabulary.values()) + 1
        self._vocabulary_digest = _digest(sorted(vocabulary.items()))
        self._special_tokens = json.dumps(tokenizer.special_tokens_map, sort_keys=True, default=str)
        stop_strings = [self.template.decode([token]) for token in self.stop_tokens]
        self._stop_strings = [text for text in stop_strings if text]
        self._formats: dict[str, ChatFormat] = {}  # by their options

    def with_options(self, options: dict[str, Any]) -> "Chat":
        """A copy that gives the template these variables. A record's own take precedence."""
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
        """A hash of whatever decides the tokens. Stored documents and answers are found by it."""
        return _digest(
            [
                self._vocabulary_digest,
                self._special_tokens,
                sorted(self.stop_tokens),
                [self.template.text, self.template.text_with_tools],
                self.options,
                self.template.encode(_SAMPLE_TEXT),
            ]
        )

    def prompt_tokens(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get the conversation's last answer."""
        return self.open_turn(replace(conversation, messages=conversation.prompt()))

    def open_turn(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get an answer that follows all the messages."""
        transcript = Transcript(conversation, self._format_for(conversation))
        return self.template.encode(transcript.prompt_text(len(conversation.messages)))

    def tokenise(self, conversation: Conversation, max_length: int) -> Tokenised:
        """Make documents in which every answer is supervised, and follows the very prompt that it would be served with.

        That is one document, unless the template rewrites earlier turns (to drop their reasoning, say).
        """
        transcript = Transcript(conversation, self._format_for(conversation))
        result = Tokenised()
        for turn in conversation.answers():
            prompt_text = transcript.prompt_text(turn)
            prompt = encode_start(self.template, prompt_text, max_length)
            room = max_length - len(prompt)
            if room <= 0:
                result.is_cut = True
                if conversation.messages[turn - 1]["role"] == "user":
                    break
                continue  # within a chain of tool calls, a later prompt may be shorter
            answer = self._recorded_tokens(conversation.messages[turn])
            if answer is None:
                answer = transcript.answer_tokens(turn, prompt_text, max_length)
                result.lost_reasoning |= transcript.loses_reasoning(turn)
            result.is_cut |= len(answer) > room
            _add_exchange(result.documents, prompt, answer[:room])
        result.documents = [document for document in result.documents if any(document.supervised)]
        return result

    def read_answer(self, conversation: Conversation, tokens: list[int]) -> Message:
        """The message that the target wrote as `tokens`, with its reasoning set apart, as an engine returns it."""
        is_cut = tokens[-1] not in self.stop_tokens
        text_tokens = tokens
        if not is_cut:
            text_tokens = tokens[:-1]
        traits = self._format_for(conversation).traits
        message = parse_generated_text(self.template.decode(text_tokens), traits, is_cut=is_cut)
        return self.with_tokens(message, tokens)

    def with_tokens(self, message: Message, tokens: list[int]) -> Message:
        """Record in an answer the tokens that were generated, since its text does not always tokenise back to them.

        A checksum lets them lapse when the text is edited, or when another vocabulary reads the file.
        """
        return message | {"token_ids": tokens, "token_check": self._token_checksum(message, tokens)}

    def _recorded_tokens(self, message: Message) -> list[int] | None:
        """The tokens that `with_tokens` recorded, if they still hold."""
        tokens = message.get("token_ids")
        if tokens and message["token_check"] == self._token_checksum(message, tokens):
            return tokens
        return None

    def _token_checksum(self, message: Message, tokens: Any) -> str:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        parts = [self._vocabulary_digest, message["content"], message.get("reasoning_content"), calls, tokens]
        return _digest(parts)[:12]

    def _format_for(self, conversation: Conversation) -> ChatFormat:
        """The format under the conversation's options. The template is probed once for each set of them."""
        options = self.options | conversation.options
        key = repr(options)
        chat_format = self._formats.get(key)
        if chat_format is None:
            traits = probe_traits(self.template, options)
            chat_format = ChatFormat(self.template, options, traits, self.stop_tokens, self._stop_strings)
            if len(self._formats) > _MAX_CACHED_FORMATS:
                self._formats = {}
            self._formats[key] = chat_format
        return chat_format


def _add_exchange(documents: list[Document], prompt: list[int], answer: list[int]) -> None:
    """Add a prompt and its answer to the last document if the prompt continues that, and otherwise as a new one."""
    if not documents or not _starts_with(prompt, documents[-1].tokens):
        documents.append(Document())
    document = documents[-1]
    document.extend(prompt[len(document.tokens) :], supervised=False)
    document.extend(answer, supervised=True)


def _starts_with(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
