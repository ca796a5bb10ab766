"""One conversation, as it is given the target's answers turn by turn."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from draftline.data.chat.tokens import Chat
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message, says_something

# Why a backend may leave a record unanswered.
FAILED = "the server kept failing (the same command tries again)"
REJECTED = "rejected by the server"


@dataclass(frozen=True)
class Limits:
    """Length limits, in tokens."""

    max_new_tokens: int  # of one answer
    max_length: int  # of prompt and answer together

    def check_room(self, prompt: list[int]) -> None:
        """Raise `Unusable` if no answer can follow `prompt`."""
        if len(prompt) >= self.max_length:
            raise Unusable(f"no room for an answer within {self.max_length:,} tokens")

    def max_tokens_after(self, prompt: list[int]) -> int:
        """The length of the longest answer to `prompt`."""
        return min(self.max_new_tokens, self.max_length - len(prompt))


class ServerModel(NamedTuple):
    """The model on someone's server that writes answers."""

    name: str  # as the requests give it
    # The server's only model, where that has another name. Some servers, such as llama.cpp, ignore the request's.
    served_as: str | None = None

    def __str__(self) -> str:
        if self.served_as:
            return f"{self.name} (on a server that lists only {self.served_as})"
        return self.name


class Assignment(NamedTuple):
    """What a backend is told of its job, beside the dialogues."""

    limits: Limits
    earlier_model: ServerModel | None  # who wrote the file's answers so far, if its rows say so
    num_missing: int  # records without a row, some of which may need no answer
    log_stem: Path  # an engine's logs are LOG_STEM-0.log and so on


@dataclass
class Dialogue:
    """A conversation whose answers are being replaced. Each is written under the target's own earlier ones.

    Two kinds of turn stay as they are, unsupervised: those of weight 0, and calls of tools whose results follow,
    since no other call would fit those results.
    """

    number: int  # of the record, over all files
    file: int
    line: int
    original: Conversation
    prompt: list[int] = field(default_factory=list)  # for the next answer; empty once there is none to write
    fault: Unusable | None = None  # why the backend gave up on it
    server_model: ServerModel | None = None  # who answered, if a server did
    is_cut: bool = False
    _messages: list[Message] = field(default_factory=list)
    _num_answered: int = 0  # messages up to and including the last new answer

    def so_far(self) -> Conversation:
        """The conversation that the next answer follows."""
        return replace(self.original, messages=self._messages, cut=False)

    def result(self) -> Conversation:
        """The conversation up to its last new answer."""
        return replace(self.original, messages=self._messages[: self._num_answered], cut=self.is_cut)

    def sampling_seed(self, job_seed: int) -> int:
        """A 63-bit seed for the next answer, from the job's seed, the record and the turn alone."""
        key = f"{job_seed} {self.number} {len(self._messages)}"
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 1

    def advance(self, chat: Chat, limits: Limits) -> None:
        """Move on to the next answer to write. Raises `Unusable` if there is not even a first."""
        self.prompt = []
        try:
            self.prompt = self._next_prompt(chat, limits)
        except Unusable:
            if not self._num_answered:
                raise

    def add(self, answer: Message, is_cut: bool, chat: Chat, limits: Limits) -> None:
        """Take the answer to `prompt`, and move on to the next."""
        self._messages.append(answer)
        self._num_answered = len(self._messages)
        self.is_cut = is_cut
        self.prompt = []
        # Nothing can follow half an answer, an empty one, or a call that nobody will carry out.
        if not is_cut and "tool_calls" not in answer and answer["content"].strip():
            self.advance(chat, limits)

    def add_tokens(self, tokens: list[int], chat: Chat, limits: Limits) -> None:
        """Take the answer to `prompt` as token ids, which end in a stop token unless it was cut."""
        answer = chat.read_answer(self.so_far(), tokens)
        is_cut = tokens[-1] not in chat.stop_tokens
        self.add(answer, is_cut, chat, limits)

    def _next_prompt(self, chat: Chat, limits: Limits) -> list[int]:
        if not self._copy_context():
            raise Unusable("nothing to answer")
        prompt = chat.open_turn(self.so_far())
        limits.check_room(prompt)
        return prompt

    def _copy_context(self) -> bool:
        """Copy the original's messages up to the next answer, and say whether there is one."""
        messages = self.original.messages
        to_rewrite = self.original.answers_to_rewrite()
        for turn in range(len(self._messages), len(messages)):
            message = messages[turn]
            if message["role"] != "assistant":
                self._messages.append(message)
            elif turn in to_rewrite:
                return True
            elif says_something(message):
                self._messages.append(message | {"weight": 0})
            else:  # an empty first message, which has no prompt to answer
                return False
        return len(self._messages) == len(messages) and messages[-1]["role"] in ("user", "tool")
