"""The target reading one sequence piece by piece, able to take back the end of what it last read.

Keys and values can simply be cropped. A recurrent state cannot, and transformers' own way of rolling one back is
silently wrong in some releases. So for such a target the cache is copied before each read; after a rejection the copy
is restored, and the accepted tokens are read again at the front of the next block, which costs no pass of its own.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from draftline.target.hf.model import decoder_layers, tapped

_MOST_READ_AGAIN = 32


class Reader:
    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self.model, self.taps, self.layers = model, taps, decoder_layers(model)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
        kinds = set(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())
        plain_kinds = {"full_attention", "sliding_attention", "chunked_attention"}
        self._is_recurrent = getattr(model, "_is_stateful", False) or not kinds <= plain_kinds
        # Made without the config, a cache keeps the keys that leave a sliding window, so it can always be cropped.
        self._cache = None if self._is_recurrent else DynamicCache()
        self._owed: list[int] = []  # accepted, but not in the cache
        self._before: tuple[Any, list[int]] = None, []  # the cache before the latest read, and all that was read then

    def read(self, tokens: list[int], num_logits: int) -> tuple[Tensor, Tensor]:
        """Logits after the last `num_logits` tokens, and features [len(tokens), taps · hidden]."""
        if len(self._owed) > _MOST_READ_AGAIN:
            self._forward(self._owed, 1)
            self._owed = []
        fed, self._owed = self._owed + tokens, []
        if self._is_recurrent and len(tokens) > 1:
            self._before = copy.deepcopy(self._cache), fed
        outputs: dict[int, Tensor] = {}
        with tapped(self.layers, self.taps, outputs.__setitem__):
            logits = self._forward(fed, num_logits)
        features = [outputs[place][0, -len(tokens) :] for place in range(len(self.taps))]
        return logits, torch.cat(features, 1) if features else logits.new_empty(len(tokens), 0)

    def forget(self, count: int) -> None:
        """Take back the last `count` tokens of the latest `read`, which must leave at least one."""
        if count and self._is_recurrent:
            self._cache, self._owed = self._before[0], self._before[1][:-count]
        elif count:
            assert self._cache is not None
            self._cache.crop(-count)

    def _forward(self, tokens: list[int], num_logits: int) -> Tensor:
        output = self.model(
            input_ids=torch.tensor([tokens], device=self.model.device),
            use_cache=True,
            logits_to_keep=num_logits,
            **{self._cache_name: self._cache},
        )
        self._cache = getattr(output, self._cache_name)
        return output.logits[0, -num_logits:]
