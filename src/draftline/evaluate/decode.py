"""Speculative decoding of one prompt: the drafter proposes a block, and the target verifies it in one pass.

N drafts in a round, H hidden size, V vocab size.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftline.drafter.arch.protocol import DraftInputs, Drafts
from draftline.drafter.blocks import slot_positions, visible_spans
from draftline.drafter.model import Drafter, KeysValues
from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.kernels.block_attention import DenseAttention
from draftline.target.hf.reader import Reader


@dataclass(frozen=True)
class Answer:
    """The result of decoding one prompt."""

    tokens: list[int]
    rounds: list[int]  # how many tokens each verification produced; the first token comes from the prompt alone
    seconds: float  # for the rounds


class Sampler:
    """Chooses and verifies tokens: greedily at temperature 0, and above it from exactly the target's distribution."""

    def __init__(self, temperature: float = 0.0, generator: torch.Generator | None = None) -> None:
        self.temperature = temperature
        self.generator = generator

    def choose(self, logits: Tensor) -> list[int]:
        """A token for each row of `logits` [rows, V]."""
        if self.temperature:
            return self._draw(self._probabilities(logits))
        return logits.argmax(-1).tolist()

    def verify(self, drafts: list[int], draft_logits: Tensor, target_logits: Tensor) -> list[int]:
        """Return the accepted drafts and one token more, given `draft_logits` [N, V] and `target_logits` [N + 1, V]."""
        if self.temperature and drafts:
            return self._verify_by_sampling(drafts, draft_logits, target_logits)
        wanted = self.choose(target_logits)
        num_accepted = 0
        while num_accepted < len(drafts) and drafts[num_accepted] == wanted[num_accepted]:
            num_accepted += 1
        return wanted[: num_accepted + 1]

    def _verify_by_sampling(self, drafts: list[int], draft_logits: Tensor, target_logits: Tensor) -> list[int]:
        """Speculative sampling (Leviathan et al.), with p the target's distribution and q the drafter's.

        A draft is accepted with probability min(1, p/q). The first that is not is replaced from max(0, p - q).
        """
        p = self._probabilities(target_logits)
        q = self._probabilities(draft_logits)
        rows = list(range(len(drafts)))
        uniform = torch.rand(len(drafts), generator=self.generator, device=p.device)
        is_accepted = uniform * q[rows, drafts] < p[rows, drafts]
        num_accepted = int(is_accepted.cumprod(0).sum())
        weights = p[num_accepted]
        if num_accepted < len(drafts):
            residual = (p[num_accepted] - q[num_accepted]).clamp(min=0)
            if residual.any():  # rounding can leave none
                weights = residual
        return drafts[:num_accepted] + self._draw(weights[None])

    def _probabilities(self, logits: Tensor) -> Tensor:
        return (logits.float() / self.temperature).softmax(-1)

    def _draw(self, weights: Tensor) -> list[int]:
        return torch.multinomial(weights, 1, generator=self.generator)[:, 0].tolist()


class Proposer:
    """A drafter, with the keys and values of one growing sequence."""

    def __init__(self, drafter: Drafter, embedding: Tensor) -> None:
        """`embedding` [V, H] is the target's."""
        self.drafter = drafter
        self.embedding = embedding
        self.context: list[KeysValues] = []
        self.context_row: Tensor | None = None  # [1, H], the last one, if the architecture reads it
        self.length = 0

    def extend(self, features: Tensor) -> None:
        """Append the tokens that have `features` [tokens, taps · H] to the context."""
        positions = torch.arange(self.length, self.length + len(features), device=features.device)
        context = self.drafter.context(features, positions)
        for layer, earlier in enumerate(self.context):
            keys = torch.cat([earlier.keys, context[layer].keys])
            values = torch.cat([earlier.values, context[layer].values])
            context[layer] = KeysValues(keys, values)
        self.context = context
        if self.drafter.spec.architecture.needs.context_rows:
            self.context_row = self.drafter.context_rows(features[-1:])
        self.length += len(features)

    def block(self, anchor_token: int, size: int) -> Tensor:
        """The drafter's output [size, H] for an anchor that follows the context."""
        spec = self.drafter.spec
        anchor = torch.tensor([self.length], device=self.embedding.device)
        attends = {}
        for pattern in set(spec.patterns):
            spans = visible_spans(anchor, anchor, size, self.length, pattern)
            attends[pattern] = DenseAttention(spans, self.length + size)
        hidden = self.drafter.embed(self.embedding[anchor_token][None], self.embedding[spec.mask_token], size)
        return self.drafter(hidden, slot_positions(anchor, size), self.context, attends)

    def propose(self, anchor_token: int, size: int, head: Tensor, sampler: Sampler) -> Drafts:
        """The drafts of a block of `size` slots, through the target's `head` [V, H]."""
        spec = self.drafter.spec
        architecture = spec.architecture
        num_drafts = size - architecture.first_draft_slot
        if architecture.needs.whole_blocks:
            size = spec.block_size
        hidden = self.block(anchor_token, size)[architecture.first_draft_slot :]
        inputs = DraftInputs(
            anchor_token=anchor_token,
            hidden=hidden,
            logits=self.drafter.logits(hidden, head),
            modules=self.drafter.output_modules,
            choose=sampler.choose,
            embedding=self.embedding,
            context_row=self.context_row,
        )
        drafts = architecture.choose_drafts(inputs)
        return Drafts(drafts.tokens[:num_drafts], drafts.logits[:num_drafts])


def check_block_size(spec: DrafterSpec, block_size: int | None) -> None:
    """Refuse a block size that the drafter has no weights for."""
    if block_size and block_size > spec.block_size and spec.architecture.needs.whole_blocks:
        raise InputError(
            f"--block-size is {block_size}, but this {spec.architecture.title} drafter's weights are made for blocks "
            f"of {spec.block_size}. Give at most that."
        )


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
    """Answer `prompt` with the target `model`. Without a drafter the same loop runs with no drafts, a token a round."""
    taps: tuple[int, ...] = ()
    proposer = None
    if drafter:
        check_block_size(drafter.spec, block_size)
        taps = drafter.spec.taps
        proposer = Proposer(drafter, model.get_input_embeddings().weight)
    reader = Reader(model, taps)
    logits, features = reader.read(prompt, 1)
    tokens = sampler.choose(logits)
    rounds = []
    started = time.perf_counter()
    while len(tokens) < max_new_tokens and tokens[-1] not in stop_tokens:
        num_left = max_new_tokens - len(tokens)
        drafts = Drafts([], logits[:0])
        if proposer:
            spec = proposer.drafter.spec
            size = min(block_size or spec.block_size, spec.architecture.first_draft_slot + num_left)
            proposer.extend(features)
            drafts = proposer.propose(tokens[-1], size, model.get_output_embeddings().weight, sampler)
        to_verify = [tokens[-1], *drafts.tokens]
        logits, features = reader.read(to_verify, len(to_verify))
        produced = sampler.verify(drafts.tokens, drafts.logits, logits)
        produced = _cut_after_stop(produced[:num_left], stop_tokens)
        reader.forget(len(to_verify) - len(produced))
        features = features[: len(produced)]
        tokens += produced
        rounds.append(len(produced))
    return Answer(tokens, rounds, time.perf_counter() - started)


def _cut_after_stop(tokens: list[int], stop_tokens: Collection[int]) -> list[int]:
    for index, token in enumerate(tokens):
        if token in stop_tokens:
            return tokens[: index + 1]
    return tokens
