"""The built-in answer backend: the target loaded in this process, or in one worker for each GPU."""

import gc
import math
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import torch

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.errors import InputError
from draftline.generate.decoding import Answerer
from draftline.generate.dialogue import Dialogue, Limits, ServerModel
from draftline.kernels.compiling import LOCK
from draftline.system.hardware import pick_device
from draftline.system.progress import quieten_libraries
from draftline.system.workers import map_in_workers
from draftline.target.hf.model import load_model
from draftline.target.source import Source

_SORTED_TOGETHER = 8192  # dialogues; those of like length share a batch, which saves padding
_MAX_ROWS = {"cpu": 64, "cuda": 2048}
_DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
_CPU_CACHE_BYTES = 2 << 30
_SHARE_FOR_CACHE = 0.5  # of the GPU memory that the weights leave; prefill needs the rest


class LocalBackend:
    """An `AnswerBackend` that decodes with transformers on this machine."""

    reads_weights = True

    def __init__(self, config: RegenerateConfig, source: Source, chat: Chat) -> None:
        self.config = config
        self.source = source
        self.chat = chat
        self.device = pick_device(config.device)
        self.runs_on_cpu = self.device.type == "cpu"

    def answer(
        self, dialogues: Iterable[Dialogue], limits: Limits, earlier_model: ServerModel | None
    ) -> Generator[Dialogue, None, None]:
        """Yield the dialogues a batch at a time. The job digest has vouched for the model already."""
        environments = worker_environments(self.device)
        batches = self._batches(iter(dialogues), limits, num_workers=len(environments))
        writer = _BatchWriter(self.config, self.chat, limits, is_worker=len(environments) > 1)
        if writer.is_worker:
            with closing(map_in_workers(writer, batches, environments)) as finished:
                for batch in finished:
                    yield from batch
            return
        try:
            for batch in batches:
                yield from writer(batch)
        finally:
            writer.unload()  # training may be about to need the memory

    def _batches(self, dialogues: Iterator[Dialogue], limits: Limits, num_workers: int) -> Iterator[list[Dialogue]]:
        """Batches of like dialogues, each of which fits the KV cache, and enough of them for all workers."""
        max_tokens = _kv_cache_tokens(self.source, self.device)
        while pool := list(islice(dialogues, _SORTED_TOGETHER)):
            pool.sort(key=_batching_order)
            max_rows = min(_MAX_ROWS[self.device.type], math.ceil(len(pool) / num_workers))
            yield from _split_into_batches(pool, limits, max_rows, max_tokens)


@dataclass
class _BatchWriter:
    """Takes a batch of dialogues to their ends. It loads the target on first use, in whichever process that is."""

    config: RegenerateConfig
    chat: Chat
    limits: Limits
    is_worker: bool
    _answerer: Answerer | None = None

    def __call__(self, batch: list[Dialogue]) -> list[Dialogue]:
        if self._answerer is None:
            self._answerer = self._load()
        while waiting := [dialogue for dialogue in batch if dialogue.prompt]:
            prompts = [dialogue.prompt for dialogue in waiting]
            max_tokens = [self.limits.max_tokens_after(prompt) for prompt in prompts]
            seeds = [dialogue.sampling_seed(self.config.seed) for dialogue in waiting]
            answers = self._answerer.answer(prompts, max_tokens, seeds)
            for dialogue, tokens in zip(waiting, answers, strict=True):
                dialogue.add_tokens(tokens, self.chat, self.limits)
        return batch

    def unload(self) -> None:
        """Give back the target's memory."""
        self._answerer = None
        with LOCK:
            gc.collect()
            torch.cuda.empty_cache()

    def _load(self) -> Answerer:
        if self.is_worker:
            quieten_libraries()
        device = pick_device(self.config.device)
        try:
            with LOCK:
                model = load_model(Source.open(self.config), device, _DTYPES[device.type])
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.config.target} does not fit the free memory of one GPU. "
                "Serve it with an engine, and use `draftline regenerate --server`."
            ) from error
        return Answerer(model, self.chat.stop_tokens, self.config.temperature)


def worker_environments(device: torch.device) -> list[dict[str, str]]:
    """Environment variables for one worker on each device, which leave only that device visible."""
    if device.type == "cpu":
        return [{}]
    num_gpus = torch.cuda.device_count()
    names = [str(index) for index in range(num_gpus)]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        names = visible.split(",")[:num_gpus]
    return [{"CUDA_VISIBLE_DEVICES": name.strip(), "OMP_NUM_THREADS": "1"} for name in names]


def _kv_cache_tokens(source: Source, device: torch.device) -> int:
    """About how many tokens' keys and values fit. If that is too many, `Answerer` halves its batches."""
    text = source.text
    layer_types = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    num_cached_layers = max(1, sum(kind != "linear_attention" for kind in layer_types))
    num_heads = getattr(text, "num_attention_heads", 1)
    num_kv_heads = getattr(text, "num_key_value_heads", None) or num_heads
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    bytes_per_token = 2 * num_cached_layers * num_kv_heads * head_dim * _DTYPES[device.type].itemsize
    if device.type == "cpu":
        return _CPU_CACHE_BYTES // bytes_per_token
    weight_bytes = sum(shard.stat().st_size for shard in source.shards)
    spare_bytes = torch.cuda.get_device_properties(device).total_memory - weight_bytes
    return int(_SHARE_FOR_CACHE * spare_bytes / bytes_per_token)


def _batching_order(dialogue: Dialogue) -> tuple[bool, int]:
    """A sort key: dialogues of one turn apart from those of several, then by the prompt's length."""
    has_several_turns = len(dialogue.original.messages) > 3  # system, user and assistant
    return has_several_turns, len(dialogue.prompt)


def _split_into_batches(
    dialogues: list[Dialogue], limits: Limits, max_rows: int, max_tokens: int
) -> Iterator[list[Dialogue]]:
    """Consecutive batches, in which every row counts as many tokens as the longest may come to."""
    batch: list[Dialogue] = []
    width = 0
    for dialogue in dialogues:
        length = len(dialogue.prompt) + limits.max_tokens_after(dialogue.prompt)
        num_tokens_with_it = (len(batch) + 1) * max(width, length)
        if batch and (len(batch) == max_rows or num_tokens_with_it > max_tokens):
            yield batch
            batch = []
            width = 0
        batch.append(dialogue)
        width = max(width, length)
    yield batch
