"""Render a long conversation's turns in about linear time.

To render every prompt whole takes time in the square of the turns. But what a turn adds to the prompt before it seldom
depends on more than its neighbours. So the turns ahead are each rendered within a short window of the conversation,
and the last of them is rendered whole as a check. It holds all that the others added, so it shows if the template
numbers turns or rewrites earlier ones. If it differs, those turns are rendered whole after all.
"""

from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from draftline.data.chat.transcript import Transcript
from draftline.data.read.faults import Unusable

_MIN_TURN = 16  # earlier prompts are hardly longer than a window


class _Predicted(NamedTuple):
    """One turn's texts. Its prompt is the beginning of the prompt that was checked."""

    prompt_length: int
    answer_text: str


class Lookahead:
    """The same texts as a `Transcript` gives, for its `turns`, which must be asked for in order."""

    def __init__(self, transcript: Transcript, turns: list[int]) -> None:
        self._transcript = transcript
        self._turns = turns
        self._predicted: dict[int, _Predicted] = {}
        self._checked_prompt = ""
        self._next_attempt = _MIN_TURN

    def prompt_text(self, turn: int) -> str:
        if turn in self._predicted:
            return self._checked_prompt[: self._predicted[turn].prompt_length]
        prompt_text = self._transcript.prompt_text(turn)
        if turn >= self._next_attempt:
            self._look_ahead(turn, prompt_text)
        return prompt_text

    def answer_text(self, turn: int, prompt_text: str) -> str:
        if turn in self._predicted:
            return self._predicted[turn].answer_text
        return self._transcript.answer_text(turn, prompt_text)

    def _look_ahead(self, turn: int, prompt_text: str) -> None:
        """Predict as many turns as have gone before, so that at most half the work lies beyond the length limit."""
        position = bisect_right(self._turns, turn)
        predicted = {}
        pieces = [prompt_text]
        length = len(prompt_text)
        with suppress(Unusable):  # the whole conversation will raise it again, if it is more than the window's fault
            for later in self._turns[position : 2 * position]:
                first = self._transcript.window_start(turn)
                before = self._transcript.prompt_text(turn, first)
                after = self._transcript.prompt_text(later, first)
                if not after.startswith(before):
                    break
                answer_text = self._transcript.answer_text(later, after, first)
                pieces.append(after[len(before) :])
                length += len(pieces[-1])
                predicted[later] = _Predicted(length, answer_text)
                turn = later
        if not predicted:
            return
        self._next_attempt = turn + 1
        last_prompt = "".join(pieces)
        if self._is_right(turn, last_prompt, predicted[turn].answer_text):
            self._predicted = predicted
            self._checked_prompt = last_prompt

    def _is_right(self, turn: int, prompt_text: str, answer_text: str) -> bool:
        with suppress(Unusable):
            has_right_prompt = self._transcript.prompt_text(turn) == prompt_text
            return has_right_prompt and self._transcript.answer_text(turn, prompt_text) == answer_text
        return False
