"""Batched decoding with transformers' `generate`: token ids in, token ids out."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessorList

from draftline.errors import InputError

# cuDNN's attention plans anew for every length, and decoding has a new length at every step.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Request(NamedTuple):
    position: int  # among the caller's prompts
    prompt: list[int]
    max_tokens: int
    seed: int


class _GumbelNoise:
    """A logits processor that turns greedy decoding into sampling, with a random generator for each row.

    This is the Gumbel-max trick: with E ~ Exponential(1) for each token, argmax(logits - T log E) is distributed as
    softmax(logits / T). A row's noise does not depend on the rest of the batch, and rounding in the logits changes
    its sample only at a near tie.
    """

    def __init__(self, seeds: Sequence[int], temperature: float, device: torch.device) -> None:
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self.temperature = temperature

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """tokens: [rows, length]. logits and the result: [rows, vocab size], in fp32."""
        noise = torch.empty_like(logits)
        for row, generator in zip(noise, self.generators, strict=True):
            row.exponential_(generator=generator)
        noise.clamp_(min=torch.finfo(noise.dtype).tiny)  # log(0) would choose the token, however improbable
        return logits.sub(noise.log_(), alpha=self.temperature)


class Answerer:
    """Answers prompts with a loaded model, in batches that are halved whenever memory runs out."""

    def __init__(self, model: Any, stop_tokens: Collection[int], temperature: float) -> None:
        self.model = model
        self.stop_tokens = sorted(stop_tokens)
        self.temperature = temperature
        self.max_positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.max_rows = 1 << 20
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
        waiting = [_Request(row, prompts[row], limits[row], seeds[row]) for row in range(len(prompts))]
        waiting.sort(key=lambda request: (-request.max_tokens, len(request.prompt)))
        answers: dict[int, list[int]] = {}
        while waiting:
            batch = self._next_batch(waiting)
            try:
                generated = self._generate(batch)
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise InputError(
                        f"The GPU has no room to answer even one prompt of {len(batch[0].prompt):,} tokens. "
                        "Lower --max-new-tokens, or use `draftline regenerate --server`."
                    ) from error
                self.max_rows = len(batch) // 2
                continue
            for request, tokens in zip(batch, generated, strict=True):
                answers[request.position] = self._up_to_stop(tokens[: request.max_tokens])
            waiting = [request for request in waiting if request.position not in answers]
        return [answers[position] for position in range(len(prompts))]

    def _next_batch(self, waiting: list[_Request]) -> list[_Request]:
        """The first request, and those that can run for as long as it does within the model's positions."""
        first, *others = waiting
        if self.max_positions:
            max_prompt_length = self.max_positions - first.max_tokens
            others = [request for request in others if len(request.prompt) <= max_prompt_length]
        return [first, *others][: self.max_rows]

    def _generate(self, batch: list[_Request]) -> list[list[int]]:
        """The new tokens of each row. Rows that stop early are padded to the longest."""
        device = self.model.device
        pad_token = self.stop_tokens[0]
        width = max(len(request.prompt) for request in batch)
        tokens = []  # [rows, width], padded on the left
        mask = []
        for request in batch:
            num_pads = width - len(request.prompt)
            tokens.append([pad_token] * num_pads + request.prompt)
            mask.append([0] * num_pads + [1] * len(request.prompt))
        processors = LogitsProcessorList()
        if self.temperature:
            seeds = [request.seed for request in batch]
            processors.append(_GumbelNoise(seeds, self.temperature, device))
        settings = GenerationConfig(
            max_new_tokens=max(request.max_tokens for request in batch),
            do_sample=False,
            eos_token_id=self.stop_tokens,
            pad_token_id=pad_token,
        )
        with sdpa_kernel(_ATTENTION_BACKENDS):
            output = self.model.generate(
                torch.tensor(tokens, device=device),
                attention_mask=torch.tensor(mask, device=device),
                generation_config=settings,
                logits_processor=processors,
            )
        return output[:, width:].tolist()

    def _up_to_stop(self, tokens: list[int]) -> list[int]:
        for index, token in enumerate(tokens):
            if token in self.stop_tokens:
                return tokens[: index + 1]
        return tokens
