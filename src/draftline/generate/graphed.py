"""Decode a batch by replaying the transformers model's forward pass as a CUDA graph.

Launching a step's kernels from Python takes about 20 ms, which for a small target or a few rows is most of the step.
A graph needs fixed shapes. So every `_STEPS_PER_GRAPH` steps, finished rows are dropped from the cache, the others get
empty columns for the steps to come, and a new graph is captured. R rows, W columns of the cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from draftline.generate.attention import has_grouped_attention
from draftline.kernels.compiling import capture
from draftline.target.fast.families import has_fast_path
from draftline.target.hf.reader import cache_argument

_STEPS_PER_GRAPH = 64
GRAPHED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # dense, with keys and values as their only state

# From logits [R, vocab size], the numbers of their rows in the batch, and the step, to the next tokens [R].
Choose = Callable[[Tensor, list[int], int], Tensor]


def can_be_graphed(model: Any) -> bool:
    """Whether a step of `model` is the same kernels on the same shapes, whatever its tokens and positions."""
    config = model.config
    return (
        config.model_type in GRAPHED_MODEL_TYPES
        and has_fast_path(config)
        and has_grouped_attention(model)
        and not getattr(config, "sliding_window", None)
        and not getattr(model, "is_quantized", False)
    )


class _FixedCache(DynamicCache):
    """Takes the prompts as usual. After that, a step writes one of the columns that `regroup` has added."""

    column: Tensor | None = None  # [1]

    def update(self, keys: Tensor, values: Tensor, layer_index: int, *more: Any, **options: Any) -> Any:
        if self.column is None:
            return super().update(keys, values, layer_index, *more, **options)
        layer: Any = self.layers[layer_index]
        return layer.keys.index_copy_(2, self.column, keys), layer.values.index_copy_(2, self.column, values)

    def regroup(self, rows: Tensor, first_column: int, num_steps: int) -> None:
        """Keep `rows` from `first_column` on, and make room for `num_steps`."""
        layer: Any
        for layer in self.layers:
            layer.keys = F.pad(layer.keys[rows, :, first_column:], (0, 0, 0, num_steps))
            layer.values = F.pad(layer.values[rows, :, first_column:], (0, 0, 0, num_steps))


class GraphedBatch:
    """The rows of a batch that are still being answered."""

    def __init__(self, model: Any, tokens: Tensor, mask: Tensor, choose: Choose) -> None:
        """Prefill `tokens` [R, W], which are padded on the left where `mask` [R, W] is 0."""
        self.model = model
        self.choose = choose
        self.rows = list(range(len(tokens)))
        self.step = 0
        self.cache = _FixedCache()
        self.mask = mask.bool()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = self._forward(tokens, mask, positions)
        self.positions = positions[:, -1:] + 1  # [R, 1], of the tokens that the next step reads
        self.tokens = choose(logits, self.rows, self.step)[:, None]  # [R, 1]

    def answer(self, limits: Sequence[int], stop_tokens: frozenset[int]) -> list[list[int]]:
        """Each row's tokens, up to a stop token or its limit, and possibly some after that."""
        answers = self.tokens.tolist()
        while True:
            is_running = [len(answers[row]) < limits[row] and stop_tokens.isdisjoint(answers[row]) for row in self.rows]
            self.rows = [row for row, runs in zip(self.rows, is_running, strict=True) if runs]
            if not self.rows:
                return answers
            most_left = max(limits[row] - len(answers[row]) for row in self.rows)
            num_steps = min(_STEPS_PER_GRAPH, most_left)
            self._regroup(torch.tensor(is_running, device=self.mask.device), num_steps)
            for row, tokens in zip(self.rows, self._run_steps(num_steps).tolist(), strict=True):
                answers[row] += tokens

    def _regroup(self, is_running: Tensor, num_steps: int) -> None:
        """Drop the finished rows, and the columns in which the others have only padding."""
        kept = is_running.nonzero()[:, 0]
        self.tokens = self.tokens[kept]
        self.positions = self.positions[kept]
        width = int(self.positions.max())
        first_column = self.mask.shape[1] - width
        self.mask = F.pad(self.mask[kept, first_column:], (0, num_steps))
        self.cache.regroup(kept, first_column, num_steps)
        self.cache.column = kept.new_tensor([width])

    def _run_steps(self, num_steps: int) -> Tensor:
        """Fill the cache's empty columns, and return the new tokens [R, steps]."""
        column = self.cache.column
        assert column is not None
        latest: dict[str, Tensor] = {}

        def compute_logits() -> None:
            self.mask.index_fill_(1, column, True)
            latest["logits"] = self._forward(self.tokens, self.mask[:, None, None], self.positions)

        run = compute_logits
        if column.is_cuda:  # the warm-up writes what the first step writes again
            run = capture([compute_logits], column.device)[0].replay
        new_tokens = []
        for _ in range(num_steps):
            run()
            self.step += 1
            new_tokens.append(self.choose(latest["logits"], self.rows, self.step))
            self.tokens[:, 0] = new_tokens[-1]
            self.positions += 1
            column += 1
        return torch.stack(new_tokens, 1)

    @torch.no_grad()
    def _forward(self, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        """The logits [R, vocab size] after each row's last token."""
        cache = {cache_argument(self.model): self.cache}
        return self.model(tokens, mask, positions, use_cache=True, logits_to_keep=1, **cache).logits[:, 0]
