"""Start one node's copies of vLLM, and connect to them from any process of that node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from draftline.config import EngineOptions, TrainConfig
from draftline.engine import export, vllm_arguments
from draftline.engine.export import Export
from draftline.engine.export_folder import export_folder
from draftline.engine.vllm_process import INSTALL_ADVICE, VllmEndpoint, find_vllm, running_vllm
from draftline.errors import InputError
from draftline.system.gpus import DeviceSpec
from draftline.system.progress import log
from draftline.target.exported.features import EngineTarget, exported_layers
from draftline.target.exported.reader import ExportReader
from draftline.target.request import LoadRequest
from draftline.target.serving import describe_local_model, describe_served_model
from draftline.target.source import Source


class EngineGpus(NamedTuple):
    """The GPUs of a node that its engines run on."""

    names: Sequence[str]  # as CUDA_VISIBLE_DEVICES takes them; none on a CPU
    is_shared: bool  # with drafter ranks


class Engines(NamedTuple):
    """One node's running copies."""

    endpoints: Sequence[VllmEndpoint]
    folder: Path  # where they all write
    request_name: str | None  # the `model` to ask for, if it is not the base

    def for_other_processes(self) -> "Engines":
        """The same, without the handles on the processes."""
        return self._replace(endpoints=[endpoint.detached() for endpoint in self.endpoints])


def describe_export(
    source: Source, device: DeviceSpec, precision: str, taps: Sequence[int], longest_document: int
) -> Export:
    """What vLLM is to export for these taps. No weight is fetched or read."""
    return Export(describe_served_model(source), device, precision, exported_layers(taps), longest_document)


def require_vllm(options: EngineOptions) -> Path:
    """vLLM's executable, without which these features cannot be had."""
    executable = find_vllm(options.vllm)
    if executable is None:
        raise InputError(f"The features are to come from vLLM, but it was not found. {INSTALL_ADVICE}")
    return executable


def check_exportable(config: TrainConfig, source: Source) -> None:
    """Refuse what would stop the engines from starting, before anything is written. This fetches the weights."""
    require_vllm(config)
    if adapter := describe_local_model(source).adapter:
        adapter.check(config.target_precision)


def choose_engine_gpus(names: Sequence[str], num_ranks: int, num_wanted: int) -> EngineGpus:
    """Of a node's GPUs, `num_wanted` of those that its ranks leave. If there are none, the engines share the ranks'."""
    if spare := names[num_ranks : num_ranks + num_wanted]:
        return EngineGpus(spare, is_shared=False)
    return EngineGpus(names[:num_ranks], is_shared=True)


@contextmanager
def running_engines(
    config: TrainConfig, source: Source, plan: Export, gpus: EngineGpus, log_stem: Path
) -> Iterator[Engines]:
    """Run as many copies as `gpus` hold. They are ready within the block, and gone with their files after it."""
    executable = require_vllm(config)
    tensor_parallel = plan.gpus_per_copy(len(gpus.names), config.tensor_parallel, is_shared=gpus.is_shared)
    gpu_sets = vllm_arguments.divide_gpus(gpus.names, tensor_parallel)
    log_paths = [Path(f"{log_stem}-{number}.log") for number in range(len(gpu_sets))]
    if gpus.names:
        placement = "shared with the drafter" if gpus.is_shared else "of its own"
        log.info(f"Features: {len(gpu_sets)} x vLLM, each on {tensor_parallel} GPU(s) {placement}.")
    plan = replace(plan, model=describe_local_model(source))

    with export_folder() as folder:
        arguments = plan.arguments(folder, tensor_parallel, is_shared=gpus.is_shared)
        arguments += config.engine_arguments()  # last, since the later of two values counts
        with running_vllm(executable, arguments, gpu_sets, log_paths, config.timeout, export.VARIABLES) as servers:
            yield Engines(servers, folder, plan.model.request_name)


@contextmanager
def connected(
    engines: Engines, request: LoadRequest, timeout: float, on_waiting: Callable[[], None]
) -> Iterator[EngineTarget]:
    """The feature source on `engines`, once it has passed the preflight."""
    row_shape = (len(exported_layers(request.taps)), request.source.text.hidden_size)
    readers = [
        ExportReader(endpoint, engines.folder, row_shape, engines.request_name) for endpoint in engines.endpoints
    ]
    with closing(EngineTarget(readers, request, timeout, on_waiting)) as target:
        target.check()
        yield target
