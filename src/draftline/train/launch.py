"""Run a job's ranks: in this process, in child processes, or under torchrun."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist

from draftline.config import TrainConfig
from draftline.distributed.launcher import launch
from draftline.distributed.layout import Layout
from draftline.distributed.rank import Rank
from draftline.errors import InputError, Stopped
from draftline.run.folder import RunFolder
from draftline.run.job import Job, resolve_job
from draftline.run.result import TrainResult
from draftline.system.progress import log
from draftline.target.source import Source
from draftline.train.loop import Listener
from draftline.train.roles import shortages_explained

Finish = Callable[[Job, Source], TrainResult]  # the main rank's closing work


def train_on_this_node(
    config: TrainConfig, source: Source, layout: Layout, on_gpu: bool, listen: Listener, finish: Finish
) -> TrainResult:
    folder = RunFolder(config.out)
    num_gpus = torch.cuda.device_count() if on_gpu else 0
    if 0 < num_gpus < layout.size:
        log.warning(f"{layout.size} ranks share {num_gpus} GPU(s). That works, but is slower than one rank for each.")
    with folder.locked() as lock, shortages_explained():
        job = resolve_job(config, source, layout, on_gpu)
        if layout.size > 1:
            log.info(f"Layout: --target-ranks {layout.num_targets} --drafter-ranks {layout.num_drafters}.")
        if layout.size > 1 or config.max_restarts:
            launch(job, lock, listen)
        else:
            rank = Rank(folder, layout, 0, lambda text: log.error(f"The run {text} See {folder.log_of(0)}."))
            with rank.guarded(config.timeout):
                rank.play(job, rank.alone(), listen)
        return finish(job, source)


def train_under_torchrun(
    config: TrainConfig, source: Source, layout: Layout, on_gpu: bool, listen: Listener, finish: Finish
) -> TrainResult | None:
    folder, number, size = RunFolder(config.out), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if layout.size != size:
        raise InputError(
            f"torchrun started {size} processes, but --target-ranks {layout.num_targets} and "
            f"--drafter-ranks {layout.num_drafters} make {layout.size}. Change one side to match."
        )
    store = next(dist.rendezvous("env://"))[0]
    if config.target_ranks is None:  # ranks on unlike cards may have chosen differently, so the first to speak decides
        num_targets = int(store.compare_set(f"targets/{size}", "", str(layout.num_targets)))
        layout = Layout(num_targets, size - num_targets)

    def tell(text: str) -> None:
        print(f"draftline: {layout.name(number)}: {text} (log: {folder.log_of(number)})", file=sys.stderr, flush=True)

    rank = Rank(folder, layout, number, tell)
    with ExitStack() as held:
        try:
            if number == layout.main_rank:
                held.enter_context(folder.locked())
            with rank.guarded(config.timeout):
                network, store = rank.join(store, on_gpu)
                rank.watchdog.pause()
                if number == layout.main_rank:
                    store.set("job", resolve_job(config, source, layout, on_gpu).to_json())
                job = Job.from_json(store.get("job"))
                rank.play(job, network, listen)
        except Stopped:
            raise
        except BaseException as error:
            rank.give_up(error)
        return finish(job, source) if number == layout.main_rank else None
