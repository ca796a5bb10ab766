"""Turn conversations into documents with the target's own chat template, and generated tokens back into messages."""

import copy
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from draftline.data.chat.encoding import PromptEncoder
from draftline.data.chat.lookahead import Lookahead
from draftline.data.chat.reasoning import parse_generated_text
from draftline.data.chat.template import Template
from draftline.data.chat.templated import TemplatedTranscript, may_be_templated, split_templated
from draftline.data.chat.traits import probe_traits
from draftline.data.chat.transcript import ChatFormat, Transcript
from draftline.data.read.conversations import Conversation, Document, Form
from draftline.data.read.messages import Message
from draftline.errors import InputError

_SAMPLE_TEXT = " Ça va?\n\n  It's 12345 e\u0301, 東京."  # its tokens show most rules for splitting text
_MAX_CACHED_FORMATS = 256  # records may each bring their own options
_QUESTION_SAMPLE = 40  # characters, by which a question is found in the text of token ids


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
        self._stop_strings = tuple(text for text in stop_strings if text.strip())
        self._prompts = PromptEncoder(self.template, self.template.find_boundaries(self.stop_tokens))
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

    def interpret(self, content: Conversation | Document) -> Conversation | Document:
        """Settle what only the target can tell of a record. Raises `Unusable`.

        Templated text is cut into turns. Token ids give way to their readable copy if another tokenizer made them.
        """
        if isinstance(content, Conversation):
            return self._split_if_templated(content)
        if content.readable_copy and not self._spells(content, content.readable_copy):
            return content.readable_copy
        return content

    def check_tools(self, conversation: Conversation) -> None:
        """Raise `Unusable` if the conversation's answers were written with tools that their prompts would lack."""
        if conversation.tools and not conversation.is_regenerated and conversation.form is not Form.TEMPLATED:
            Transcript(conversation, self._format_for(conversation)).check_tools_are_placed()

    def prompt_tokens(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get the conversation's last answer."""
        conversation = self._split_if_templated(conversation)
        return self.open_turn(replace(conversation, messages=conversation.prompt()))

    def open_turn(self, conversation: Conversation) -> list[int]:
        """What an engine would feed the target to get an answer that follows all the messages."""
        conversation = self._split_if_templated(conversation)
        return self.template.encode(self._transcribe(conversation).prompt_text(len(conversation.messages)))

    def tokenise(self, conversation: Conversation, max_length: int) -> Tokenised:
        """Make documents in which every answer is supervised, and follows the very prompt that it would be served with.

        That is one document, unless the template rewrites earlier turns (to drop their reasoning, say).
        The last prompt's tokens are kept for the next call, so only one thread may use this method.
        """
        conversation = self._split_if_templated(conversation)
        self.check_tools(conversation)
        transcript = self._transcribe(conversation)
        turns = conversation.answers()
        texts = Lookahead(transcript, turns) if isinstance(transcript, Transcript) else transcript
        builder = _DocumentBuilder(self._prompts, max_length)
        result = Tokenised()
        skip_before = 0
        for turn in turns:
            if turn < skip_before:
                continue
            prompt_text = texts.prompt_text(turn)
            is_growing = builder.extends_overlong_prompt(prompt_text)
            if is_growing or not builder.set_prompt(prompt_text):
                result.is_cut = True
                if conversation.messages[turn - 1]["role"] == "user":
                    break
                if is_growing:  # after a chain of tool calls a prompt may be shorter again, but not within this one
                    skip_before = _find_next_question(conversation, turn)
                continue
            answer = self._recorded_tokens(conversation.messages[turn])
            if answer is None:
                text = texts.answer_text(turn, prompt_text)
                answer = transcript.answer_tokens(turn, prompt_text, text, max_length)
                result.lost_reasoning |= transcript.loses_reasoning(turn, text)
            result.is_cut |= not builder.add_answer(answer)
        result.documents = [document for document in builder.documents if any(document.supervised)]
        return result

    def read_answer(self, conversation: Conversation, tokens: list[int]) -> Message:
        """The message that the target wrote as `tokens`, with its reasoning set apart, as an engine returns it."""
        if conversation.form is Form.TEMPLATED:
            return self.with_tokens({"role": "assistant", "content": self.template.decode(tokens)}, tokens)
        is_cut = tokens[-1] not in self.stop_tokens
        text_tokens = tokens
        if not is_cut:
            text_tokens = tokens[:-1]
        traits = self._format_for(conversation).traits
        previous_role = "tool" if conversation.messages[-1]["role"] == "tool" else "user"
        message = parse_generated_text(self.template.decode(text_tokens), traits, previous_role, is_cut=is_cut)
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

    def _split_if_templated(self, conversation: Conversation) -> Conversation:
        if may_be_templated(conversation):
            return split_templated(conversation, self._format_for(conversation))
        return conversation

    def _transcribe(self, conversation: Conversation) -> Transcript | TemplatedTranscript:
        if conversation.form is Form.TEMPLATED:
            return TemplatedTranscript(conversation, self._format_for(conversation))
        return Transcript(conversation, self._format_for(conversation))

    def _spells(self, document: Document, conversation: Conversation) -> bool:
        """Whether `document` is supervised somewhere and, under this tokenizer, holds one of the questions."""
        if not any(document.supervised) or not all(0 <= token < self.vocabulary_size for token in document.tokens):
            return False
        text = self.template.decode(document.tokens)
        questions = [message["content"] for message in conversation.messages if message["role"] == "user"]
        return any(question.strip()[:_QUESTION_SAMPLE] in text for question in questions)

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


class _DocumentBuilder:
    """Adds each prompt and its answer to the last document if the prompt continues that, and otherwise to a new one."""

    def __init__(self, prompts: PromptEncoder, max_length: int) -> None:
        self.documents: list[Document] = []
        self._prompts = prompts
        self._max_length = max_length
        self._num_shared = 0  # the last document and the prompt are known to begin with this many equal tokens
        self._overlong_prompt: str | None = None

    def extends_overlong_prompt(self, text: str) -> bool:
        """Whether the prompt `text` begins with the last one, and that had no room for an answer."""
        return self._overlong_prompt is not None and text.startswith(self._overlong_prompt)

    def set_prompt(self, text: str) -> bool:
        """Take the next prompt, and say whether it leaves room for an answer."""
        self._num_shared = min(self._num_shared, self._prompts.advance(text, self._max_length))
        has_room = len(self._prompts.tokens) < self._max_length
        self._overlong_prompt = None if has_room else text
        return has_room

    def add_answer(self, answer: list[int]) -> bool:
        """Add the prompt and as much of its answer as there is room for, and say whether that is all of it."""
        prompt = self._prompts.tokens
        if not self._continues_document(prompt):
            self.documents.append(Document())
        document = self.documents[-1]
        room = self._max_length - len(prompt)
        document.extend(prompt[len(document.tokens) :], supervised=False)
        document.extend(answer[:room], supervised=True)
        self._num_shared = len(prompt)
        return len(answer) <= room

    def _continues_document(self, prompt: list[int]) -> bool:
        if not self.documents:
            return False
        tokens = self.documents[-1].tokens
        return prompt[self._num_shared : len(tokens)] == tokens[self._num_shared :]


def _find_next_question(conversation: Conversation, turn: int) -> int:
    """The index of the first user's message after `turn`, or the number of messages."""
    roles = [message["role"] for message in conversation.messages]
    return [*roles, "user"].index("user", turn)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
