"""The target reading one sequence piece by piece, able to take back the end of what it last read."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from draftline.target.model import decoder_layers, tapped


class Reader:
    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self.model, self.taps, self.layers = model, taps, decoder_layers(model)
        parameters = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        # Made without the config, the cache keeps the keys that leave a sliding window, so it can always be cropped.
        self._cache = DynamicCache()

    def read(self, tokens: list[int], num_logits: int) -> tuple[Tensor, Tensor]:
        """Logits after the last `num_logits` tokens, and features [len(tokens), taps · hidden]."""
        outputs: dict[int, Tensor] = {}
        with tapped(self.layers, self.taps, outputs.__setitem__):
            logits = self.model(
                input_ids=torch.tensor([tokens], device=self.model.device),
                use_cache=True,
                logits_to_keep=num_logits,
                **{self._cache_argument: self._cache},
            ).logits[0, -num_logits:]
        features = [outputs[place][0] for place in range(len(self.taps))]
        return logits, torch.cat(features, 1) if features else logits.new_empty(len(tokens), 0)

    def forget(self, count: int) -> None:
        """Take back the last `count` tokens of the latest `read`."""
        if count:
            self._cache.crop(-count)
