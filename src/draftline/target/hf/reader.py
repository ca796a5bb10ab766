"""The target reading one sequence piece by piece, able to take back the end of what it last read.

Keys and values can simply be cropped. A recurrent state cannot, and transformers' own way of rolling one back is
silently wrong in some releases. So for such a target the cache is copied before each read; after a rejection the copy
is restored, and the accepted tokens are read again at the front of the next block, which costs no pass of its own.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from draftline.target.hf.model import tapped
from draftline.target.skeleton import decoder_layers

_MAX_PENDING = 32  # more tokens than this are read again in a pass of their own
_CROPPABLE_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class _Snapshot(NamedTuple):
    """A recurrent target's cache before a read, and the tokens that were then fed to it."""

    cache: Any
    tokens: list[int]


class Reader:
    """A transformers model with the cache of one sequence."""

    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self.model = model
        self.taps = taps
        self.layers = decoder_layers(model)
        self._cache_name = cache_argument(model)
        self._is_recurrent = _is_recurrent(model)
        self._shares_keys = bool(getattr(model.config.get_text_config(decoder=True), "num_kv_shared_layers", 0))
        self._cache: Any = None  # a recurrent model makes its own
        if not self._is_recurrent:
            # Made without the config, a cache keeps the keys that leave a sliding window, so it can always be cropped.
            self._cache = DynamicCache()
        self._pending: list[int] = []  # accepted, but not in the cache
        self._snapshot = _Snapshot(None, [])

    def read(self, tokens: list[int], num_logits: int) -> tuple[Tensor, Tensor]:
        """Logits [num_logits, vocab size] after the last tokens, and features [len(tokens), taps · hidden]."""
        if len(self._pending) > _MAX_PENDING:
            self._forward(self._pending, 1)
            self._pending = []
        fed = self._pending + tokens
        self._pending = []
        if self._is_recurrent and len(tokens) > 1:
            self._snapshot = _Snapshot(copy.deepcopy(self._cache), fed)

        outputs: dict[int, Tensor] = {}
        with tapped(self.layers, self.taps, outputs.__setitem__):
            logits = self._forward(fed, num_logits)
        if not self.taps:
            return logits, logits.new_empty(len(tokens), 0)
        features = [outputs[index][0, -len(tokens) :] for index in range(len(self.taps))]
        return logits, torch.cat(features, 1)

    def forget(self, count: int) -> None:
        """Take back the last `count` tokens of the latest `read`, which must leave at least one."""
        if not count:
            return
        if self._is_recurrent:
            self._cache = self._snapshot.cache
            self._pending = self._snapshot.tokens[:-count]
        else:
            self._cache.crop(-count)

    def _forward(self, tokens: list[int], num_logits: int) -> Tensor:
        kept: int | Tensor = num_logits
        if self.taps and self._shares_keys:
            # Given a count, Gemma 4 runs the layers that share keys on those rows alone. The taps need every row.
            kept = torch.arange(len(tokens) - num_logits, len(tokens), device=self.model.device)
        output = self.model(
            input_ids=torch.tensor([tokens], device=self.model.device),
            use_cache=True,
            logits_to_keep=kept,
            **{self._cache_name: self._cache},
        )
        self._cache = getattr(output, self._cache_name)
        return output.logits[0, -num_logits:]


def cache_argument(model: Any) -> str:
    """The name under which a model takes and returns its cache."""
    parameters = inspect.signature(model.forward).parameters
    for name in ("cache", "cache_params"):
        if name in parameters:
            return name
    return "past_key_values"


def _is_recurrent(model: Any) -> bool:
    """Whether a model's cache holds more than keys and values."""
    text = model.config.get_text_config(decoder=True)
    layer_types = set(getattr(text, "layer_types", None) or ())
    return getattr(model, "_is_stateful", False) or not layer_types <= _CROPPABLE_LAYER_TYPES
