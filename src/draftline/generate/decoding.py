"""The target's own answers to prompts, many at a time."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig

from draftline.errors import InputError

# cuDNN's attention plans anew for every length, and decoding has a new length at every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Answerer:
    def __init__(self, model: Any, stop_tokens: Collection[int], temperature: float) -> None:
        self.model, self.stop_tokens, self.temperature = model, sorted(stop_tokens), temperature
        self.positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.most_rows = 1 << 20  # lowered whenever memory runs out
        # The checkpoint's own penalties and filters would be merged into ours, and verification applies none.
        model.generation_config = GenerationConfig()

    def answer(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        """Each prompt's answer, up to and including a stop token, or of as many tokens as its limit allows."""
        answers: dict[int, list[int]] = {}
        waiting = sorted(range(len(prompts)), key=lambda row: (-limits[row], len(prompts[row])))
        while waiting:
            longest = limits[waiting[0]]  # all rows run for as long as this one, and must stay within the positions
            fitting = [
                row for row in waiting[1:] if not self.positions or len(prompts[row]) + longest <= self.positions
            ]
            rows = [waiting[0], *fitting][: self.most_rows]
            try:
                generated = self._generate([prompts[row] for row in rows], longest)
            except torch.OutOfMemoryError as error:
                if len(rows) == 1:
                    raise InputError(
                        f"The GPU has no room to answer even one prompt of {len(prompts[rows[0]]):,} tokens. "
                        "Lower --max-new-tokens, or use `draftline regenerate --server`."
                    ) from error
                self.most_rows = len(rows) // 2
                continue
            for row, tokens in zip(rows, generated, strict=True):
                end = next((index + 1 for index, token in enumerate(tokens) if token in self.stop_tokens), len(tokens))
                answers[row] = tokens[: min(end, limits[row])]
            waiting = [row for row in waiting if row not in answers]
        return [answers[row] for row in range(len(prompts))]

    def _generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        padding, width = self.stop_tokens[0], max(map(len, prompts))
        tokens = [[padding] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        sampling = {"temperature": self.temperature, "top_k": 0} if self.temperature else {}
        settings = GenerationConfig(
            max_new_tokens=max_new_tokens,
            do_sample=bool(sampling),
            eos_token_id=self.stop_tokens,
            pad_token_id=padding,
            **sampling,
        )
        with sdpa_kernel(_BACKENDS):
            output = self.model.generate(
                torch.tensor(tokens, device=self.model.device),
                attention_mask=torch.tensor(mask, device=self.model.device),
                generation_config=settings,
            )
        return output[:, width:].tolist()
