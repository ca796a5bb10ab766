"""Batched decoding with a transformers model: token ids in, token ids out.

On a GPU, the usual dense models go through `graphed`. All else goes through transformers' `generate`, which keeps
computing a row that has finished. So such a batch is stopped once half of its rows have, and the others go on in a
later batch, with their tokens so far as part of the prompt. That needs nothing of a model's cache.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from draftline.errors import InputError
from draftline.generate.graphed import GraphedBatch, can_be_graphed

MIN_STEPS = 256  # a batch has room for at least this many, so that its prefill pays

# cuDNN's attention plans anew for every length, and decoding has a new length at every step.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PREFILL_TOKENS_PER_DECODED = 4  # at the same cost
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so each position of an answer has its own seed


class CacheSize(NamedTuple):
    """The room for a batch, in tokens' keys and values."""

    num_tokens: int
    tokens_per_row: int = 0  # that a row's recurrent state is worth

    def max_width(self, num_rows: int) -> int:
        return self.num_tokens // num_rows - self.tokens_per_row


_UNLIMITED = CacheSize(1 << 60)


@dataclass
class _Request:
    prompt: list[int]
    max_tokens: int
    seed: int
    answer: list[int] = field(default_factory=list)  # so far

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def num_left(self) -> int:
        return self.max_tokens - len(self.answer)


class _GumbelNoise:
    """A logits processor that turns greedy decoding into sampling, with random numbers of its own for each row.

    This is the Gumbel-max trick: with E ~ Exponential(1) for each token, argmax(logits - T log E) is distributed as
    softmax(logits / T). A row's noise depends only on its seed and its position in the answer, and rounding in the
    logits changes its sample only at a near tie.
    """

    def __init__(self, batch: list[_Request], width: int, temperature: float, device: torch.device) -> None:
        self.batch = batch
        self.width = width
        self.temperature = temperature
        self.generator = torch.Generator(device)

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        """tokens: [rows, length]. logits and the result: [rows, vocab size], in fp32."""
        return self.add(logits, range(len(self.batch)), step=tokens.shape[1] - self.width)

    def add(self, logits: Tensor, rows: Sequence[int], step: int) -> Tensor:
        """Add the noise of one step to `logits`, which are those of the batch's `rows`."""
        noise = torch.empty_like(logits)
        for row, number in zip(noise, rows, strict=True):
            request = self.batch[number]
            position = len(request.answer) + step
            self.generator.manual_seed((request.seed + position * _SEED_STRIDE) % 2**63)
            row.exponential_(generator=self.generator)
        noise.clamp_(min=torch.finfo(noise.dtype).tiny)  # log(0) would choose the token, however improbable
        return logits.sub(noise.log_(), alpha=self.temperature)


class _HalfFinished:
    """A stopping criterion that ends the whole batch once half of it has finished, if a new prefill is the cheaper."""

    def __init__(self, batch: list[_Request], width: int, stop_tokens: list[int], device: torch.device) -> None:
        self.max_length = width + max(request.num_left for request in batch)
        self.final_lengths = torch.tensor([width + request.num_left for request in batch], device=device)
        self.stop_tokens = torch.tensor(stop_tokens, device=device)
        self.is_finished = torch.zeros(len(batch), dtype=torch.bool, device=device)

    def __call__(self, tokens: Tensor, scores: Any, **options: Any) -> Tensor:
        """tokens: [rows, length]. Returns which rows are to stop: [rows]."""
        num_rows, length = tokens.shape
        self.is_finished |= torch.isin(tokens[:, -1], self.stop_tokens) | (self.final_lengths <= length)
        num_finished = self.is_finished.sum()
        num_running = num_rows - num_finished
        saved = num_finished * (self.max_length - length) * _PREFILL_TOKENS_PER_DECODED
        return self.is_finished | ((num_finished >= num_running) & (saved >= num_running * length))


class Answerer:
    """Answers prompts with a loaded model, in batches that fit `cache`. That is halved whenever memory runs out."""

    def __init__(
        self, model: Any, stop_tokens: Collection[int], temperature: float, cache: CacheSize = _UNLIMITED
    ) -> None:
        self.model = model
        self.stop_tokens = frozenset(stop_tokens)
        self.temperature = temperature
        self.cache = cache
        self.max_positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.is_graphed = model.device.type == "cuda" and can_be_graphed(model)
        # The checkpoint's own penalties and filters would be merged into ours, and verification applies none.
        model.generation_config = GenerationConfig()

    def answer(
        self, prompts: Sequence[list[int]], limits: Sequence[int], seeds: Sequence[int] | None = None
    ) -> list[list[int]]:
        """Each prompt's answer, up to and including a stop token, or of as many tokens as its limit allows.

        `seeds` has one for each prompt, and by default counts from 0. Greedy decoding ignores it.
        """
        if seeds is None:
            seeds = range(len(prompts))
        requests = [_Request(*values) for values in zip(prompts, limits, seeds, strict=True)]
        while waiting := [request for request in requests if not self._is_finished(request)]:
            batch = self._next_batch(waiting)
            try:
                generated = self._generate(batch)
            except torch.OutOfMemoryError as error:
                self._shrink_cache(batch, error)
                continue
            for request, tokens in zip(batch, generated, strict=True):
                request.answer += self._up_to_stop(tokens[: request.num_left])
        return [request.answer for request in requests]

    def _is_finished(self, request: _Request) -> bool:
        if not request.num_left:
            return True
        return bool(request.answer) and request.answer[-1] in self.stop_tokens

    def _next_batch(self, waiting: list[_Request]) -> list[_Request]:
        """The shortest requests, as many as have room for some steps, and at least one."""
        first, *others = sorted(waiting, key=lambda request: request.length)
        batch = [first]
        for request in others:
            if request.length + min(request.num_left, MIN_STEPS) > self.cache.max_width(len(batch) + 1):
                break
            batch.append(request)
        return batch

    def _count_steps(self, batch: list[_Request], width: int) -> int:
        """The most steps that a batch may run, within the cache and the model's positions."""
        num_steps = max(request.num_left for request in batch)
        if len(batch) > 1:
            num_steps = min(num_steps, self.cache.max_width(len(batch)) - width)
        if self.max_positions and width < self.max_positions:
            num_steps = min(num_steps, self.max_positions - width)
        return num_steps

    def _shrink_cache(self, batch: list[_Request], error: Exception) -> None:
        """Allow half of what this batch could have come to."""
        width = max(request.length for request in batch)
        if len(batch) == 1:
            raise InputError(
                f"The GPU has no room to answer even one prompt of {width:,} tokens. "
                "Lower --max-new-tokens, or use --engine vllm or --server."
            ) from error
        tokens_per_row = width + self._count_steps(batch, width) + self.cache.tokens_per_row
        self.cache = self.cache._replace(num_tokens=len(batch) * tokens_per_row // 2)

    def _generate(self, batch: list[_Request]) -> list[list[int]]:
        """Further tokens for each row, which may go on past its stop token and its limit."""
        device = self.model.device
        pad_token = min(self.stop_tokens)
        width = max(request.length for request in batch)
        tokens = []  # [rows, width], padded on the left
        mask = []
        for request in batch:
            num_pads = width - request.length
            tokens.append([pad_token] * num_pads + request.prompt + request.answer)
            mask.append([0] * num_pads + [1] * request.length)
        decode = self._decode_graphed if self.is_graphed else self._decode_with_generate
        with sdpa_kernel(_ATTENTION_BACKENDS):
            return decode(batch, torch.tensor(tokens, device=device), torch.tensor(mask, device=device))

    def _decode_graphed(self, batch: list[_Request], tokens: Tensor, mask: Tensor) -> list[list[int]]:
        width = tokens.shape[1]
        noise = _GumbelNoise(batch, width, self.temperature, tokens.device)

        def choose(logits: Tensor, rows: list[int], step: int) -> Tensor:
            if self.temperature:
                logits = noise.add(logits.float(), rows, step)
            return logits.argmax(1)

        num_steps = self._count_steps(batch, width)
        limits = [min(request.num_left, num_steps) for request in batch]
        return GraphedBatch(self.model, tokens, mask, choose).answer(limits, self.stop_tokens)

    def _decode_with_generate(self, batch: list[_Request], tokens: Tensor, mask: Tensor) -> list[list[int]]:
        width = tokens.shape[1]
        stop_tokens = sorted(self.stop_tokens)
        processors = LogitsProcessorList()
        if self.temperature:
            processors.append(_GumbelNoise(batch, width, self.temperature, tokens.device))
        settings = GenerationConfig(
            max_new_tokens=self._count_steps(batch, width),
            do_sample=False,
            eos_token_id=stop_tokens,
            pad_token_id=stop_tokens[0],
        )
        output = self.model.generate(
            tokens,
            attention_mask=mask,
            generation_config=settings,
            logits_processor=processors,
            stopping_criteria=StoppingCriteriaList([_HalfFinished(batch, width, stop_tokens, tokens.device)]),
        )
        return output[:, width:].tolist()

    def _up_to_stop(self, tokens: list[int]) -> list[int]:
        for index, token in enumerate(tokens):
            if token in self.stop_tokens:
                return tokens[: index + 1]
        return tokens
