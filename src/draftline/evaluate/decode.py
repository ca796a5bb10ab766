"""Speculative decoding of one prompt: the drafter proposes a block, and the target verifies it in one pass."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftline.drafter.blocks import slot_positions, visible_spans
from draftline.drafter.model import Drafter, KeysValues
from draftline.kernels.block_attention import DenseAttention
from draftline.target.hf.reader import Reader


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    rounds: list[int]  # how many tokens each verification produced; the first token comes from the prompt alone
    seconds: float  # for the rounds


class Proposer:
    """A drafter, with the keys and values of one growing sequence."""

    def __init__(self, drafter: Drafter, embedding: Tensor) -> None:
        self.drafter, self.embedding = drafter, embedding
        self.context: list[KeysValues] = []
        self.length = 0

    def extend(self, features: Tensor) -> None:
        positions = torch.arange(self.length, self.length + len(features), device=features.device)
        added = self.drafter.context(features, positions)
        if self.context:
            pairs = zip(self.context, added, strict=True)
            added = [KeysValues(torch.cat([a.keys, b.keys]), torch.cat([a.values, b.values])) for a, b in pairs]
        self.context = added
        self.length += len(features)

    def block(self, anchor_token: int, size: int) -> Tensor:
        """The drafter's output [size, hidden] for an anchor that follows the context."""
        anchor = torch.tensor([self.length], device=self.embedding.device)
        attends = {
            pattern: DenseAttention(visible_spans(anchor, anchor, size, self.length, pattern), self.length + size)
            for pattern in set(self.drafter.spec.patterns)
        }
        hidden = self.drafter.embed(
            self.embedding[anchor_token][None], self.embedding[self.drafter.spec.mask_token], size
        )
        return self.drafter(hidden, slot_positions(anchor, size), self.context, attends)

    def propose(self, anchor_token: int, size: int, head: Tensor, sampler: "Sampler") -> tuple[list[int], Tensor]:
        """The drafts, and the logits that each was chosen from."""
        hidden, selector = self.block(anchor_token, size)[1:], self.drafter.candidate_selector
        logits = self.drafter.logits(hidden, head)
        if selector is None:
            return sampler.choose(logits), logits
        best, words = logits.topk(selector.top_k)
        scores, path = torch.full_like(logits, -torch.inf, dtype=torch.float32), [anchor_token]
        for slot in range(len(hidden)):
            one = slice(slot, slot + 1)
            scores[one].scatter_(
                1, words[one], best[one] + selector(hidden[one], words.new_tensor(path[-1:]), words[one])
            )
            path += sampler.choose(scores[one])
        return path[1:], scores


class Sampler:
    """Greedy at temperature 0. Above it, verified tokens follow the target's distribution exactly."""

    def __init__(self, temperature: float = 0.0, generator: torch.Generator | None = None) -> None:
        self.temperature, self.generator = temperature, generator

    def choose(self, logits: Tensor) -> list[int]:
        return self._draw(self._probabilities(logits)) if self.temperature else logits.argmax(-1).tolist()

    def verify(self, drafts: list[int], draft_logits: Tensor, target_logits: Tensor) -> list[int]:
        """The accepted drafts and one token more. `target_logits` has a row for each draft and one after them."""
        if not self.temperature or not drafts:
            wanted = self.choose(target_logits)
            count = next((slot for slot, draft in enumerate(drafts) if draft != wanted[slot]), len(drafts))
            return wanted[: count + 1]
        p, q = self._probabilities(target_logits), self._probabilities(draft_logits)
        slots = list(range(len(drafts)))
        luck = torch.rand(len(drafts), generator=self.generator, device=p.device)
        count = int((luck * q[slots, drafts] < p[slots, drafts]).cumprod(0).sum())
        # A draft is kept with probability min(1, p/q). After a rejection, what is left of p over q makes up the rest.
        left = p[count] if count == len(drafts) else (p[count] - q[count]).clamp(min=0)
        return drafts[:count] + self._draw((left if left.any() else p[count])[None])

    def _probabilities(self, logits: Tensor) -> Tensor:
        return (logits.float() / self.temperature).softmax(-1)

    def _draw(self, weights: Tensor) -> list[int]:
        return torch.multinomial(weights, 1, generator=self.generator)[:, 0].tolist()


@torch.inference_mode()
def decode(
    model: Any,
    drafter: Drafter | None,
    prompt: list[int],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    sampler: Sampler,
    block_size: int | None = None,
) -> Answer:
    """Without a drafter the same loop runs with empty drafts, one token a round."""
    reader = Reader(model, drafter.spec.taps if drafter else ())
    proposer = Proposer(drafter, model.get_input_embeddings().weight) if drafter else None
    logits, features = reader.read(prompt, 1)
    tokens, rounds = sampler.choose(logits), []
    started = time.perf_counter()
    while len(tokens) < max_new_tokens and tokens[-1] not in stop_tokens:
        room = max_new_tokens - len(tokens)
        drafts: list[int] = []
        draft_logits = logits[:0]
        if proposer:
            proposer.extend(features)
            size = min(block_size or proposer.drafter.spec.block_size, room + 1)
            drafts, draft_logits = proposer.propose(tokens[-1], size, model.get_output_embeddings().weight, sampler)
        logits, features = reader.read([tokens[-1], *drafts], 1 + len(drafts))
        produced = sampler.verify(drafts, draft_logits, logits)[:room]
        count = next((index + 1 for index, token in enumerate(produced) if token in stop_tokens), len(produced))
        reader.forget(1 + len(drafts) - count)
        features = features[:count]
        tokens += produced[:count]
        rounds.append(count)
    return Answer(tokens, rounds, time.perf_counter() - started)
