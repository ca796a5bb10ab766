"""Start our own vLLM servers for `eval`, one at a time on the same GPUs, and write the commands that deploy them."""

import itertools
import shlex
import shutil
from pathlib import Path

import torch

from draftline.config import EvalConfig
from draftline.engine.model import ServedModel
from draftline.engine.serving import MAX_GRAPH_TOKENS, MAX_SEQUENCES, limit_arguments, loading_arguments, request_note
from draftline.engine.speculation import Speculation
from draftline.engine.vllm_arguments import MEMORY_SHARE, gpu_sets, gpus_per_copy
from draftline.engine.vllm_process import running_vllm
from draftline.evaluate.load import Load, Measurement
from draftline.formats.reader import name_for_vllm
from draftline.system.hardware import describe_device, pick_device
from draftline.system.progress import log

_MIN_GRAPH_TOKENS = 256  # so that steps with a short prompt in them replay a CUDA graph too


class Servers:
    """Servers that differ only in how they draft.

    A measured one differs from its deployed command in nothing that makes it faster: it has no prefix cache, a little
    less memory, and only the smaller CUDA graphs, which shortens its start.
    """

    def __init__(self, executable: Path, config: EvalConfig, model: ServedModel, max_drafts: int) -> None:
        self.executable = executable
        self.config = config
        self.model = model
        self.max_drafts = max_drafts
        self.device = describe_device(pick_device(config.device))
        num_gpus = torch.cuda.device_count() if self.device.is_gpu else 0
        self.tensor_parallel = gpus_per_copy(model, self.device, config.precision, num_gpus, config.tensor_parallel)
        self._gpus = gpu_sets(num_gpus, self.tensor_parallel)[0]
        self._loading = loading_arguments(model, config.precision, self.tensor_parallel)

    def command(self, speculation: Speculation) -> str:
        """The shell command that deploys such a server."""
        program = str(self.executable)
        if shutil.which("vllm") == program:
            program = "vllm"
        arguments = self._arguments(speculation, MAX_GRAPH_TOKENS)
        return shlex.join([program, "serve", *arguments, *self.config.engine_arguments()]) + request_note(self.model)

    def measure(self, speculation: Speculation, load: Load, logs: Path) -> Measurement:
        """Start a server with its log in the folder `logs`, put the load on it, and stop it."""
        arguments = [
            *self._arguments(speculation, self._graph_tokens()),
            *("--gpu-memory-utilization", str(MEMORY_SHARE)),
            *self.config.engine_arguments(),
            "--no-enable-prefix-caching",  # last, as it must hold: every pass sends the same prompts again
        ]
        log.info(f"Measuring vLLM with {speculation.label}.")
        log_path = _unused_log(logs, speculation)
        with running_vllm(self.executable, arguments, [self._gpus], [log_path], self.config.timeout) as (server,):
            return load.measure(server, speculation.label)

    def _arguments(self, speculation: Speculation, graph_tokens: int) -> list[str]:
        if speculation.drafter:
            speculation = speculation._replace(drafter=name_for_vllm(speculation.drafter))
        max_sequences = max(MAX_SEQUENCES, *self.config.concurrency)
        limits = limit_arguments(max_sequences, self.max_drafts, graph_tokens)
        return [*self._loading, *speculation.arguments(), *limits]

    def _graph_tokens(self) -> int:
        """The power of two that covers every decoding step of every server."""
        step_tokens = max(self.config.concurrency) * (self.max_drafts + 1)
        rounded = 1 << (step_tokens - 1).bit_length()
        return min(max(rounded, _MIN_GRAPH_TOKENS), MAX_GRAPH_TOKENS)


def _unused_log(folder: Path, speculation: Speculation) -> Path:
    taken = {path.name for path in folder.iterdir()}
    for number in itertools.count(1):
        name = f"eval-{speculation.method}-{number}.log"
        if name not in taken:
            break
    return folder / name
