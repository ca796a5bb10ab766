"""The answer backend that starts copies of vLLM on all GPUs, and stops them when the last answer is in."""

import math
import resource
import statistics
import time
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import torch

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.engine import vllm_arguments
from draftline.engine.model import ServedModel
from draftline.engine.vllm_process import INSTALL_ADVICE, EngineFailed, VllmServer, find_vllm, running_vllm
from draftline.errors import InputError
from draftline.generate import cost
from draftline.generate.dialogue import Assignment, Dialogue, Limits
from draftline.generate.dispatch import Dispatcher
from draftline.generate.local import LocalBackend
from draftline.generate.sharing import Sharing, share_gpus
from draftline.system.hardware import describe_device, pick_device
from draftline.system.progress import log
from draftline.target.serving import describe_local_model
from draftline.target.source import Source

_BATCHES_UNDER_WAY = 2  # so that a whole batch can finish at once, and the next is already queued
_MAX_UNDER_WAY = 8192  # each request has a thread
_SPARE_FILES = 256
_SAMPLE_SIZE = 256  # prompts, by which the work is judged
_SHORT_SEQUENCE = 256  # tokens; --max-num-seqs must not be what limits a batch of these


class VllmBackend:
    """An `AnswerBackend` on our own vLLM. With a `fallback`, that answers if vLLM is absent or does not start."""

    reads_weights = True

    def __init__(
        self, config: RegenerateConfig, source: Source, chat: Chat, fallback: LocalBackend | None = None
    ) -> None:
        self.config = config
        self.source = source
        self.chat = chat
        self.fallback = fallback
        self.device = describe_device(pick_device(config.device))
        self.runs_on_cpu = not self.device.is_gpu
        self.num_gpus = torch.cuda.device_count() if self.device.is_gpu else 0
        self._sharing: Sharing | None = None  # chosen once the work is known

    def answer(self, dialogues: Iterable[Dialogue], assignment: Assignment) -> Generator[Dialogue, None, None]:
        """Yield the dialogues as they finish. No engine is left when this ends."""
        waiting = iter(dialogues)
        first = list(islice(waiting, _SAMPLE_SIZE))
        if not first:
            return
        began = time.monotonic()
        work = _estimate_work(first, assignment)
        if self._tensor_parallel == 1:
            setting = (work, self._model, self.device, self.config.target_precision, self.num_gpus)
            self._sharing = share_gpus(*setting, self.config.engine_arguments())
        max_under_way = self._max_under_way()
        first += islice(waiting, max(0, max_under_way - len(first)))  # templated ahead, so the engines fill at once
        with ExitStack() as engines:
            try:
                servers = self._start(engines, assignment)
            except EngineFailed as failure:
                if self.fallback is None:
                    raise
                log.warning(f"{failure} {self._describe_cost(work)}")
                yield from self.fallback.answer(chain(first, waiting), assignment)
                return
            dispatcher = Dispatcher(servers, self.config, self.chat, assignment.limits, self._model.request_name)
            ready = time.monotonic()
            yield from dispatcher.answer(chain(first, waiting), max_under_way)
            seconds = time.monotonic() - ready
        log.info(
            f"vLLM wrote {dispatcher.num_tokens:,} tokens in {seconds:,.1f} s "
            f"({dispatcher.num_tokens / seconds:,.0f} tokens/s), after {ready - began:,.0f} s of start-up."
        )

    def arguments(self, limits: Limits) -> list[str]:
        """Everything after `vllm serve`. --engine-args come last, since the later of two values counts."""
        model = self._model
        arguments = vllm_arguments.model_arguments(model, self.config.target_precision, self._tensor_parallel)
        max_length = "auto"  # the model's positions, or as many as fit
        if model.max_positions and limits.max_length < model.max_positions:
            max_length = str(limits.max_length)
        arguments += ["--max-model-len", max_length]
        arguments += ["--max-num-seqs", str(self._batch_limits.max_sequences)]
        arguments += ["--max-num-batched-tokens", str(self._batch_limits.max_tokens)]
        if self._sharing:
            arguments += self._sharing.arguments()
        else:
            arguments += ["--gpu-memory-utilization", str(vllm_arguments.MEMORY_SHARE)]
        # The API server is one Python process, and keeps statistics and decodes text for every token.
        arguments += ["--disable-log-stats", "--disable-uvicorn-access-log"]
        if not model.has_vision_tower:  # some wrappers cannot be built without their tokenizer
            arguments.append("--skip-tokenizer-init")
        return arguments + self.config.engine_arguments()

    @cached_property
    def _model(self) -> ServedModel:
        """The target under its folder's name, so that vLLM reads the very files that the job digest covers."""
        return describe_local_model(self.source)

    @cached_property
    def _tensor_parallel(self) -> int:
        config = self.config
        return vllm_arguments.gpus_per_copy(
            self._model, self.device, config.target_precision, self.num_gpus, config.tensor_parallel
        )

    @property
    def _gpu_sets(self) -> list[list[str] | None]:
        """The GPUs of each copy."""
        gpu_sets = vllm_arguments.gpu_sets(self.num_gpus, self._tensor_parallel)
        if self._sharing:
            return gpu_sets * self._sharing.copies_per_gpu
        return gpu_sets

    @property
    def _batch_limits(self) -> vllm_arguments.BatchLimits:
        limits = vllm_arguments.offline_batch_limits(self.device)
        if self._sharing:
            return limits._replace(max_sequences=self._sharing.max_sequences)
        if not self._model.has_recurrent_layers:
            return limits
        num_that_fit = vllm_arguments.sequences_that_fit(
            self._model, self.device, self.config.target_precision, self._tensor_parallel, num_tokens=_SHORT_SEQUENCE
        )
        return limits._replace(
            max_sequences=min(limits.max_sequences, vllm_arguments.round_to_graph_size(num_that_fit))
        )

    def _max_under_way(self) -> int:
        """How many requests to keep under way over all copies. Raises the limit on open files to suit."""
        given = vllm_arguments.given_max_sequences(self.config.engine_arguments())
        max_sequences = given or self._batch_limits.max_sequences
        wanted = min(_MAX_UNDER_WAY, _BATCHES_UNDER_WAY * max_sequences * len(self._gpu_sets))
        return max(1, _allow_open_files(wanted + _SPARE_FILES) - _SPARE_FILES)

    def _start(self, engines: ExitStack, assignment: Assignment) -> list[VllmServer]:
        """Start the copies, which run until `engines` closes."""
        executable = find_vllm(self.config.vllm)
        self._check_adapter()
        if executable is None:
            if self.fallback is None:
                raise InputError(f"--engine vllm was given, but vLLM was not found. {INSTALL_ADVICE}")
            raise EngineFailed(f"vLLM was not found. {INSTALL_ADVICE}")
        if self.config.target_precision == "fp8" and self.device.is_gpu and "fp8" not in self.device.tflops:
            raise InputError(f"--target-precision fp8 needs a GPU with FP8, not {self.device.name}. Use bf16.")
        torch.cuda.empty_cache()
        if self._sharing:
            log.info(f"One vLLM would leave a GPU mostly idle, so {self._sharing.copies_per_gpu} copies share each.")
        log_paths = [Path(f"{assignment.log_stem}-{number}.log") for number in range(len(self._gpu_sets))]
        arguments = self.arguments(assignment.limits)
        return engines.enter_context(
            running_vllm(executable, arguments, self._gpu_sets, log_paths, self.config.timeout)
        )

    def _check_adapter(self) -> None:
        """Refuse an adapter that vLLM would not apply, or leave it to the fallback, which merges it."""
        adapter = self._model.adapter
        if adapter is None:
            return
        if self.fallback is None:
            adapter.check(self.config.target_precision)
        elif reason := adapter.why_not_in_vllm(self.config.target_precision):
            raise EngineFailed(f"{reason} vLLM can answer once it is merged into its base.")

    def _describe_cost(self, work: cost.AnswerWork) -> str:
        """What doing without an engine costs."""
        config = self.config
        setting = (work, self._model, self.device, config.target_precision, self.num_gpus)
        with_engine = cost.vllm_seconds(*setting, config.tensor_parallel)
        without_engine = cost.builtin_seconds(*setting)
        if math.isinf(without_engine):
            return "The built-in writer takes over, but the target may not fit one GPU."
        return (
            f"The built-in writer takes over. For {work.num_answers:,} answers of {work.answer_tokens:,} tokens it "
            f"needs about {_hours(without_engine)}, where vLLM needs about {_hours(with_engine)}. "
            "--engine builtin chooses it without this warning."
        )


def _estimate_work(sample: list[Dialogue], assignment: Assignment) -> cost.AnswerWork:
    """The whole assignment, judged by the prompts in `sample`."""
    max_new_tokens = assignment.limits.max_new_tokens
    return cost.AnswerWork(
        num_answers=assignment.num_missing,
        prompt_tokens=statistics.fmean(len(dialogue.prompt) for dialogue in sample),
        answer_tokens=cost.typical_answer_tokens(max_new_tokens),
        longest_answer=max_new_tokens,
    )


def _hours(seconds: float) -> str:
    return f"{max(0.01, seconds / 3600):,.2f} hours"


def _allow_open_files(wanted: int) -> int:
    """Raise this process's limit on open files towards `wanted`, and return how many of those it may have."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        wanted = min(wanted, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
    return wanted
