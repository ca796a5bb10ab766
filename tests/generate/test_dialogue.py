"""Which of a conversation's turns are written anew."""

from itertools import product

from draftline.config import TargetOptions
from draftline.data.read.conversations import Conversation
from draftline.generate.dialogue import Dialogue, Limits
from draftline.target.source import Source

QUESTION = {"role": "user", "content": "Q"}
OLD = {"role": "assistant", "content": "old"}
NEW = {"role": "assistant", "content": "new"}
TURNS = [QUESTION, OLD, OLD | {"weight": 0}, OLD | {"content": ""}, {"role": "tool", "content": "7"}]
LIMITS = Limits(max_new_tokens=8, max_length=1000)


def test_the_turns_written_are_those_that_the_search_for_repeats_expects(target):
    chat = Source.open(TargetOptions(target=target)).chat
    for first, *middle in product([QUESTION, OLD], TURNS, TURNS):
        conversation = Conversation([first, *middle, QUESTION, OLD])
        dialogue = Dialogue(0, 0, 1, conversation)
        dialogue.advance(chat, LIMITS)
        while dialogue.prompt:
            dialogue.add(NEW, False, chat, LIMITS)
        messages = dialogue.result().messages
        assert [turn for turn, message in enumerate(messages) if message == NEW] == conversation.answers_to_rewrite()
        assert all(message["weight"] == 0 for message in messages if message["content"] == "old")
