"""One conversation, as it is given the target's answers turn by turn."""

from dataclasses import dataclass, field, replace

from draftline.data.chat.tokens import Chat
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message, says_something


@dataclass(frozen=True)
class Limits:
    max_new_tokens: int
    max_length: int  # of prompt and answer together


@dataclass
class Dialogue:
    """Each later answer is written under the target's own earlier ones.

    Two kinds of turn stay as they are, unsupervised: those of weight 0, and calls of tools whose results follow,
    since no other call would fit those results.
    """

    number: int  # of the record, over all files
    file: int
    line: int
    original: Conversation
    prompt: list[int] = field(default_factory=list)  # for the next answer; empty once there is none to write
    room: int = 0  # the most tokens of that answer
    fault: Unusable | None = None
    is_cut: bool = False
    _messages: list[Message] = field(default_factory=list)
    _num_answered: int = 0  # messages up to and including the last new answer

    def so_far(self) -> Conversation:
        return replace(self.original, messages=self._messages, cut=False)

    def result(self) -> Conversation:
        return replace(self.original, messages=self._messages[: self._num_answered], cut=self.is_cut)

    def advance(self, chat: Chat, limits: Limits) -> None:
        """Move on to the next answer to write. Raises `Unusable` if there is not even a first."""
        self.prompt = []
        try:
            if not self._take_context():
                raise Unusable("nothing to answer")
            prompt = chat.open_turn(self.so_far())
            if len(prompt) >= limits.max_length:
                raise Unusable(f"no room for an answer within {limits.max_length:,} tokens")
        except Unusable:
            if not self._num_answered:
                raise
        else:
            self.prompt, self.room = prompt, min(limits.max_new_tokens, limits.max_length - len(prompt))

    def add(self, answer: Message, is_cut: bool, chat: Chat, limits: Limits) -> None:
        self._messages.append(answer)
        self._num_answered, self.is_cut, self.prompt = len(self._messages), is_cut, []
        # Nothing can follow half an answer, an empty one, or a call that nobody will carry out.
        if not is_cut and "tool_calls" not in answer and answer["content"].strip():
            self.advance(chat, limits)

    def _take_context(self) -> bool:
        """Copy messages up to the next answer, and say whether there is one."""
        messages = self.original.messages
        for turn in range(len(self._messages), len(messages)):
            message, following = messages[turn], messages[turn + 1]["role"] if turn + 1 < len(messages) else None
            if message["role"] == "assistant":
                is_context = "weight" in message or following in ("tool", "assistant") or turn == 0
                if not is_context or not says_something(message):
                    return turn > 0
                message = message | {"weight": 0}
            self._messages.append(message)
        return len(self._messages) == len(messages) and messages[-1]["role"] in ("user", "tool")
