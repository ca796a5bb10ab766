"""The built-in answer backend: the target loaded in this process, or in one worker for each GPU."""

import gc
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

import torch

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.engine.vllm_arguments import visible_gpus
from draftline.errors import InputError
from draftline.generate.attention import use_grouped_attention
from draftline.generate.cost import BUILTIN_MAX_ROWS, builtin_cache_room, builtin_precision
from draftline.generate.decoding import MIN_STEPS, Answerer, CacheSize
from draftline.generate.dialogue import Assignment, Dialogue, Limits
from draftline.kernels.compiling import LOCK
from draftline.system.hardware import DTYPES, describe_device, pick_device
from draftline.system.progress import log, quieten_libraries
from draftline.system.workers import map_in_workers
from draftline.target.hf.model import load_model
from draftline.target.serving import describe_served_model
from draftline.target.source import Source

_SORTED_TOGETHER = 8192  # dialogues; those of like length share a batch, which saves padding


class LocalBackend:
    """An `AnswerBackend` that decodes with transformers on this machine."""

    reads_weights = True

    def __init__(self, config: RegenerateConfig, source: Source, chat: Chat) -> None:
        self.config = config
        self.source = source
        self.chat = chat
        self.device = pick_device(config.device)
        self.runs_on_cpu = self.device.type == "cpu"
        self.precision = builtin_precision(config.target_precision, on_gpu=not self.runs_on_cpu)

    def answer(self, dialogues: Iterable[Dialogue], assignment: Assignment) -> Generator[Dialogue, None, None]:
        """Yield the dialogues a batch at a time. The job digest has vouched for the model already."""
        waiting = iter(dialogues)
        first = next(waiting, None)
        if first is None:
            return
        if self.config.target_precision == "fp8":
            log.warning("The built-in writer has no FP8, so it answers in bf16.")
        limits = assignment.limits
        environments = worker_environments(self.device)
        cache = self._cache_size()
        batches = self._batches(chain([first], waiting), limits, cache, num_workers=len(environments))
        writer = _BatchWriter(self.config, self.chat, limits, self.precision, cache, is_worker=len(environments) > 1)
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

    def _cache_size(self) -> CacheSize:
        """About how much cache fits. If that is too much, `Answerer` halves it."""
        model = describe_served_model(self.source)
        room = builtin_cache_room(model, describe_device(self.device), self.precision)
        state_bytes = model.state_bytes_per_sequence
        bytes_per_token = max(1, int(model.cache_bytes(1, self.precision)) - state_bytes)
        return CacheSize(room // bytes_per_token, tokens_per_row=state_bytes // bytes_per_token)

    def _batches(
        self, dialogues: Iterator[Dialogue], limits: Limits, cache: CacheSize, num_workers: int
    ) -> Iterator[list[Dialogue]]:
        """Batches of like dialogues, each of which can begin within the cache, and enough of them for all workers."""
        while pool := list(islice(dialogues, _SORTED_TOGETHER)):
            pool.sort(key=_batching_order)
            max_rows = min(BUILTIN_MAX_ROWS[self.device.type], math.ceil(len(pool) / num_workers))
            yield from _split_into_batches(pool, limits, max_rows, cache)


@dataclass
class _BatchWriter:
    """Takes a batch of dialogues to their ends. It loads the target on first use, in whichever process that is."""

    config: RegenerateConfig
    chat: Chat
    limits: Limits
    precision: str
    cache: CacheSize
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
                model = load_model(Source.open(self.config), device, DTYPES[self.precision])
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.config.target} does not fit the free memory of one GPU. "
                "Use --engine vllm, which can split it over several, or --server."
            ) from error
        use_grouped_attention(model)
        return Answerer(model, self.chat.stop_tokens, self.config.temperature, self.cache)


def worker_environments(device: torch.device) -> list[dict[str, str]]:
    """Environment variables for one worker on each device, which leave only that device visible."""
    if device.type == "cpu":
        return [{}]
    names = visible_gpus(torch.cuda.device_count())
    return [{"CUDA_VISIBLE_DEVICES": name, "OMP_NUM_THREADS": "1"} for name in names]


def _batching_order(dialogue: Dialogue) -> tuple[bool, int]:
    """A sort key: dialogues of one turn apart from those of several, then by the prompt's length."""
    has_several_turns = len(dialogue.original.messages) > 3  # system, user and assistant
    return has_several_turns, len(dialogue.prompt)


def _split_into_batches(
    dialogues: list[Dialogue], limits: Limits, max_rows: int, cache: CacheSize
) -> Iterator[list[Dialogue]]:
    """Consecutive batches, in which every row counts as many tokens as the longest has after its first steps."""
    batch: list[Dialogue] = []
    width = 0
    for dialogue in dialogues:
        length = len(dialogue.prompt) + min(limits.max_tokens_after(dialogue.prompt), MIN_STEPS)
        if batch and (len(batch) == max_rows or max(width, length) > cache.max_width(len(batch) + 1)):
            yield batch
            batch = []
            width = 0
        batch.append(dialogue)
        width = max(width, length)
    yield batch
