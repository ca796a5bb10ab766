"""Features from vLLM for a run's ranks. Each node's first rank owns that node's engines, and all its ranks ask them.

There are no target ranks then, and features never cross the network. The engines end with their owner, so whatever
restarts the ranks restarts them too.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

import torch

from draftline.data.schedule import Batch
from draftline.distributed.network import Network
from draftline.engine.export import Export
from draftline.engine.export_folder import room_for_files
from draftline.engine.vllm_arguments import visible_gpus
from draftline.run.job import Job
from draftline.run.start import Start
from draftline.system.hardware import describe_device
from draftline.target.exported.features import count_batches_in_flight
from draftline.target.exported.start import Engines, choose_engine_gpus, connected, describe_export, running_engines
from draftline.target.features import FeatureSource
from draftline.target.request import LoadRequest
from draftline.train.stream import WorkStream


class _Node(NamedTuple):
    """The ranks on this rank's machine."""

    first_rank: int
    num_ranks: int


@contextmanager
def features_from_vllm(
    job: Job, network: Network, request: LoadRequest, stream: WorkStream, start: Start
) -> Iterator[FeatureSource]:
    """This rank's feature source for the rest of the run. Every rank calls this."""
    node = _find_node(network)
    longest_document = int(stream.documents.lengths.max())
    plan = describe_export(
        request.source, describe_device(request.device), request.precision, request.taps, longest_document
    )
    batch_bytes = job.recipe.token_budget * plan.bytes_per_token
    bytes_per_rank = room_for_files(node.num_ranks * batch_bytes) // node.num_ranks

    with ExitStack() as stack:
        if network.rank == node.first_rank:
            network.watchdog.pause()  # the engines' start has a limit of its own
            engines = stack.enter_context(_start_engines(job, request, plan, node))
            network.everyone.gather_objects(engines.for_other_processes())
        else:
            offers: list[Engines | None] = network.everyone.gather_objects(None)
            offer = offers[node.first_rank]
            assert offer, "a node's first rank has engines"
            engines = offer
        target = stack.enter_context(connected(engines, request, job.config.timeout, network.watchdog.progress))
        num_batches = count_batches_in_flight(batch_bytes, bytes_per_rank)
        target.ask_ahead(_own_batches(job, network.rank, stream, start), job.recipe.token_budget, num_batches)
        yield target


def _find_node(network: Network) -> _Node:
    if network.everyone.size == 1:
        return _Node(first_rank=0, num_ranks=1)
    return _Node(network.rank - int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))


def _start_engines(job: Job, request: LoadRequest, plan: Export, node: _Node) -> AbstractContextManager[Engines]:
    names = []
    if request.device.type == "cuda":
        names = visible_gpus(torch.cuda.device_count())
        names = names[request.device.index :] + names[: request.device.index]  # a caller may have chosen another GPU
    gpus = choose_engine_gpus(names, node.num_ranks, job.layout.engine_gpus)
    log_stem = job.folder.logs / f"vllm-features-{node.first_rank}"
    return running_engines(job.config, request.source, plan, gpus, log_stem)


def _own_batches(job: Job, rank: int, stream: WorkStream, start: Start) -> Iterator[Batch]:
    """The batches that this rank has yet to train or validate on, in order."""
    rounds = stream.rounds(start.steps_done, job.layout.num_drafters, bool(start.lacks_validation))
    for item in chain.from_iterable(rounds):
        if job.layout.drafter_of(item) == rank:
            yield stream.batch(item)
