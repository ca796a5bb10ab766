"""Answer with the target loaded on this machine: in this process, or in one worker for each GPU."""

import gc
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

import torch

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.errors import InputError
from draftline.generate.decoding import Answerer
from draftline.generate.dialogue import Dialogue, Limits
from draftline.kernels.compiling import LOCK
from draftline.system.hardware import pick_device
from draftline.system.progress import quieten_libraries
from draftline.system.workers import map_in_workers
from draftline.target.hf.model import load_model
from draftline.target.source import Source

_SORTED_TOGETHER = 8192  # dialogues; those of like length share a batch, which saves padding
_MOST_ROWS = {"cpu": 64, "cuda": 2048}
_CPU_CACHE_BYTES = 2 << 30
_SHARE_FOR_CACHE = 0.5  # of the GPU memory that the weights leave; reading the prompts needs the rest


@dataclass
class Speaker:
    """Takes a batch of dialogues to their ends. It loads the target on first use, in whichever process that is."""

    config: RegenerateConfig
    chat: Chat
    limits: Limits
    is_worker: bool = False
    _answerer: Answerer | None = None

    def __call__(self, batch: list[Dialogue]) -> list[Dialogue]:
        device = pick_device(self.config.device)
        answerer = self._answerer = self._answerer or self._load(device)
        # `generate` draws from the global generator, whose state is the caller's.
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=self.config.temperature > 0):
            if self.config.temperature:
                seed = hash((self.config.seed, batch[0].number)) % 2**63
                torch.cuda.manual_seed(seed) if device.type == "cuda" else torch.default_generator.manual_seed(seed)
            while waiting := [dialogue for dialogue in batch if dialogue.prompt]:
                answers = answerer.answer([one.prompt for one in waiting], [one.room for one in waiting])
                for dialogue, tokens in zip(waiting, answers, strict=True):
                    answer = self.chat.read_answer(dialogue.so_far(), tokens)
                    dialogue.add(answer, tokens[-1] not in self.chat.stop_tokens, self.chat, self.limits)
        return batch

    def _load(self, device: torch.device) -> Answerer:
        if self.is_worker:
            quieten_libraries()
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        try:
            with LOCK:
                model = load_model(Source.open(self.config), device, dtype)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.config.target} does not fit the free memory of one GPU. "
                "Serve it with an engine, and use `draftline regenerate --server`."
            ) from error
        return Answerer(model, self.chat.stop_tokens, self.config.temperature)


def answer_locally(
    dialogues: Iterable[Dialogue], config: RegenerateConfig, source: Source, chat: Chat, limits: Limits
) -> Generator[Dialogue, None, None]:
    device = pick_device(config.device)
    environments = worker_environments(device)
    batches = _batches(iter(dialogues), _cache_tokens(source, device), _MOST_ROWS[device.type], len(environments))
    speaker = Speaker(config, chat, limits, is_worker=len(environments) > 1)
    if speaker.is_worker:
        with closing(map_in_workers(speaker, batches, environments)) as finished:
            yield from chain.from_iterable(finished)
        return
    try:
        yield from chain.from_iterable(map(speaker, batches))
    finally:  # training may be about to need the memory
        del speaker
        with LOCK:
            gc.collect()
            torch.cuda.empty_cache()


def worker_environments(device: torch.device) -> list[dict[str, str]]:
    """One for each device, in which only that device is visible."""
    if device.type == "cpu":
        return [{}]
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else map(str, range(count))
    return [{"CUDA_VISIBLE_DEVICES": name.strip(), "OMP_NUM_THREADS": "1"} for name in names]


def _cache_tokens(source: Source, device: torch.device) -> int:
    """About how many tokens' keys and values fit. If that is too many, `Answerer` halves its batches."""
    text = source.text
    layers = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    num_heads = getattr(text, "num_attention_heads", 1)
    head_size = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    width = head_size * (getattr(text, "num_key_value_heads", None) or num_heads)
    numbers = 2 * width * max(1, sum(kind != "linear_attention" for kind in layers))
    if device.type == "cpu":
        return _CPU_CACHE_BYTES // (4 * numbers)
    spare = torch.cuda.get_device_properties(device).total_memory - sum(shard.stat().st_size for shard in source.shards)
    return int(_SHARE_FOR_CACHE * spare / (2 * numbers))


def _batches(
    dialogues: Iterator[Dialogue], num_tokens: int, most_rows: int, num_workers: int
) -> Iterator[list[Dialogue]]:
    while pool := list(islice(dialogues, _SORTED_TOGETHER)):
        pool.sort(key=lambda dialogue: (len(dialogue.original.messages) > 3, len(dialogue.prompt)))
        rows = min(most_rows, -(-len(pool) // num_workers))
        batch: list[Dialogue] = []
        width = 0
        for dialogue in pool:
            length = len(dialogue.prompt) + dialogue.room
            if batch and (len(batch) == rows or (len(batch) + 1) * max(width, length) > num_tokens):
                yield batch
                batch, width = [], 0
            batch.append(dialogue)
            width = max(width, length)
        yield batch
