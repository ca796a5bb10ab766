"""Greedy acceptance on many prompts, for much less than decoding each with the drafter.

Under greedy decoding the text does not depend on the drafter. So the target writes the answers in batches, and the
drafter is replayed on each, teacher-forced. That gives the rounds of `decode`, with two exceptions: rounding may flip a
near tie, and `decode` shortens its last blocks before the length limit, where a replay, like an engine, does not.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from draftline.drafter.model import Drafter
from draftline.evaluate.decode import Answer
from draftline.evaluate.figures import ByContext, acceptance_by_context, acceptance_length
from draftline.evaluate.ngram import replay_ngram
from draftline.evaluate.replay import replay
from draftline.generate.attention import use_grouped_attention
from draftline.generate.decoding import Answerer, CacheSize
from draftline.system.progress import advance

_MIN_BATCH_PROMPTS = 4  # however long they are


class Prompt(NamedTuple):
    """A prompt, and the limit on its answer."""

    tokens: list[int]
    max_new_tokens: int


class Budget(NamedTuple):
    """What a measurement may cost."""

    batch_prompts: int
    batch_tokens: int  # of prompts and answers
    seconds: float  # after so many, no further batch is begun


class Replays(NamedTuple):
    """The same answers, with the rounds of each way to draft."""

    drafter: list[Answer]
    ngram: list[Answer]

    def add(self, prompt: Prompt, answer: Answer, num_prompts: int) -> None:
        """Record an answer that has the drafter's rounds, find n-gram's, and show the progress."""
        self.drafter.append(answer)
        self.ngram.append(replay_ngram(prompt.tokens, answer.tokens))
        so_far = acceptance_length(self.drafter) or 0
        advance("Measuring", len(self.drafter), num_prompts, f"acceptance length {so_far:.3f}")

    def by_context(self, prompts: Sequence[Prompt]) -> ByContext:
        """The drafter's figures by context length. `prompts` may go on past the last that was answered."""
        answered = prompts[: len(self.drafter)]
        return acceptance_by_context(self.drafter, [len(prompt.tokens) for prompt in answered])


def answer_and_replay(
    model: Any, drafter: Drafter, prompts: Sequence[Prompt], stop_tokens: Collection[int], budget: Budget
) -> Replays:
    """Find the rounds for `prompts`, from the first on, as far as `budget` allows and for at least one batch."""
    use_grouped_attention(model)
    cache = CacheSize(2 * budget.batch_tokens)  # so that at most half of a full batch is padding
    answerer = Answerer(model, stop_tokens, temperature=0.0, cache=cache)
    replays = Replays([], [])
    started = time.monotonic()
    for batch in _split_into_batches(prompts, budget):
        limits = [prompt.max_new_tokens for prompt in batch]
        answers = answerer.answer([prompt.tokens for prompt in batch], limits)
        for prompt, answer in zip(batch, answers, strict=True):
            replayed = replay(model, drafter, prompt.tokens, answer, drafter.spec.num_drafts)
            replays.add(prompt, replayed, num_prompts=len(prompts))
        if time.monotonic() - started >= budget.seconds:
            break
    return replays


def _split_into_batches(prompts: Sequence[Prompt], budget: Budget) -> Iterator[list[Prompt]]:
    """Consecutive batches. Sorting by length would save padding, but an early end would then leave a biased sample."""
    batch: list[Prompt] = []
    num_tokens = 0
    for prompt in prompts:
        length = len(prompt.tokens) + prompt.max_new_tokens
        is_too_long = len(batch) >= _MIN_BATCH_PROMPTS and num_tokens + length > budget.batch_tokens
        if len(batch) == budget.batch_prompts or is_too_long:
            yield batch
            batch = []
            num_tokens = 0
        batch.append(prompt)
        num_tokens += length
    if batch:
        yield batch
