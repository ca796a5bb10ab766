"""Run a job's ranks: in this process, in child processes, or under torchrun."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from draftline.config import TrainConfig
from draftline.distributed.launcher import LaunchSpec, launch
from draftline.distributed.layout import Layout
from draftline.distributed.rank import Rank, describe_failure
from draftline.distributed.stopping import dying_on_signals
from draftline.errors import InputError, Stopped
from draftline.run.documents import Announce
from draftline.run.folder import RunFolder
from draftline.run.job import Job, resolve_job
from draftline.run.result import TrainResult
from draftline.system.progress import log
from draftline.target.source import Source
from draftline.train import worker
from draftline.train.loop import Listener
from draftline.train.roles import shortages_explained


class Hooks(NamedTuple):
    """What the command does before, during and after training. Only one process of a run calls them."""

    announce: Announce
    listen: Listener
    finish: Callable[[Job, Source], TrainResult]  # the closing work


def train_on_this_node(config: TrainConfig, source: Source, layout: Layout, on_gpu: bool, hooks: Hooks) -> TrainResult:
    """Lock the run folder, train in this process or in children of it, and do the closing work here."""
    num_gpus = torch.cuda.device_count() if on_gpu else 0
    if 0 < num_gpus < layout.size:
        log.warning(f"{layout.size} ranks share {num_gpus} GPU(s). That works, but is slower than one rank for each.")
    with RunFolder(config.out).locked() as lock, shortages_explained():
        job = resolve_job(config, source, layout, on_gpu, hooks.announce)
        if layout.size > 1:
            log.info(f"Layout: --target-ranks {layout.num_targets} --drafter-ranks {layout.num_drafters}.")
        if layout.size > 1 or config.max_restarts:
            _train_in_children(job, lock, hooks.listen)
        else:
            _train_in_this_process(job, hooks.listen)
        return hooks.finish(job, source)


def _train_in_children(job: Job, lock: int, listen: Listener) -> None:
    """Launch a process for each rank. They inherit `lock`, so the folder stays locked until the last has gone."""
    spec = LaunchSpec(
        layout=job.layout,
        entry_module=worker.__name__,
        payload=job.to_json(),
        log_paths=[job.folder.log_of(rank) for rank in range(job.layout.size)],
        on_event=lambda event: listen(event["row"], event["is_saved"]),
        inherited_fds=[lock],
        max_restarts=job.config.max_restarts,
    )
    launch(spec)


def _train_in_this_process(job: Job, listen: Listener) -> None:
    """Be the only rank. Errors reach the caller, except for a stall, which ends the process."""
    log_path = job.folder.log_of(0)

    def report_stall(error: BaseException) -> None:
        log.error(f"The run {describe_failure(error)} See {log_path}.")

    rank = Rank(job.layout, 0, report_stall)
    with rank.logging_to(log_path), rank.watched(job.config.timeout):
        worker.run_job(job, rank.alone(), listen)


def train_under_torchrun(
    config: TrainConfig, source: Source, layout: Layout, on_gpu: bool, hooks: Hooks
) -> TrainResult | None:
    """Be one of torchrun's ranks. The main rank returns the result and the others None. A failure ends the process."""
    world_size = int(os.environ["WORLD_SIZE"])
    if layout.size != world_size:
        raise InputError(
            f"torchrun started {world_size} processes, but --target-ranks {layout.num_targets} and "
            f"--drafter-ranks {layout.num_drafters} make {layout.size}. Change one side to match."
        )

    def report_failure(error: BaseException) -> None:
        text = f"draftline: {rank.name}: {describe_failure(error)}"
        if rank.log_path:
            text += f" (log: {rank.log_path})"
        print(text, file=sys.stderr, flush=True)

    with dying_on_signals():
        store, _, _ = next(dist.rendezvous("env://"))
        if config.target_ranks is None:
            layout = _agree_on_layout(store, layout)
        rank = Rank(layout, int(os.environ["RANK"]), report_failure)
        try:
            with rank.watched(config.timeout):
                return _run_torchrun_rank(rank, store, config, source, on_gpu, hooks)
        except Stopped:
            raise
        except BaseException as error:
            rank.give_up(error)


def _agree_on_layout(store: dist.Store, own_choice: Layout) -> Layout:
    """Return the layout of the first rank to propose one. Ranks on different GPUs may have chosen differently."""
    world_size = own_choice.size
    num_targets = int(store.compare_set(f"targets/{world_size}", "", str(own_choice.num_targets)))
    return replace(own_choice, num_targets=num_targets, num_drafters=world_size - num_targets)


def _run_torchrun_rank(
    rank: Rank, store: dist.Store, config: TrainConfig, source: Source, on_gpu: bool, hooks: Hooks
) -> TrainResult | None:
    """Join the other ranks, train, and stay until the closing work is done."""
    folder = RunFolder(config.out)
    # Joining comes first, so that a refusal by the main rank ends the ranks on every node.
    network, store = rank.join(store, on_gpu)
    with ExitStack() as held:
        rank.watchdog.pause()  # for the main rank to prepare the data
        if rank.is_main_rank:
            held.enter_context(folder.locked())
            with shortages_explained():
                store.set("job", resolve_job(config, source, rank.layout, on_gpu, hooks.announce).to_json())
        job = Job.from_json(store.get("job"))

        # Only now is the folder known to be this run's, so only now may a rank write there.
        held.enter_context(rank.logging_to(folder.log_of(rank.number)))
        rank.run_role(network, lambda: worker.run_job(job, network, hooks.listen))

        result = None
        if rank.is_main_rank:
            rank.watchdog.pause()
            result = hooks.finish(job, source)
        else:
            # A node whose ranks have all exited waits 300 s for the other nodes, and may then take the job down.
            network.wait_for_main_rank()
        network.leave()
        return result
