"""`draftline train`: settle the job, run it in this process or in several, and score the export."""

import gc
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from draftline.config import TrainConfig
from draftline.drafter.serving import serve_commands
from draftline.errors import InputError, Stopped
from draftline.files import write_json
from draftline.hardware import pick_device, present_card
from draftline.kernels.compiling import LOCK
from draftline.progress import log
from draftline.target.features import check_servable
from draftline.target.source import Source
from draftline.train.documents import check_data
from draftline.train.estimate import Cluster, Estimator
from draftline.train.folder import RunFolder
from draftline.train.job import FORMAT_VERSION, Job, find_recipe, settle
from draftline.train.launcher import launch
from draftline.train.loop import Listener
from draftline.train.placement import Layout
from draftline.train.precision import with_hardware_defaults
from draftline.train.rank import Rank
from draftline.train.roles import shortages_explained
from draftline.train.score import score


@dataclass(frozen=True)
class TrainResult:
    drafter: Path
    report: Path
    steps: int
    acceptance_length: float | None  # None if the target ended every held-out answer at its first token
    serve_commands: dict[str, str]  # by engine


def run_training(config: TrainConfig, listen: Listener) -> TrainResult | None:
    """Under torchrun, every process calls this; the first drafter rank gets the result and the others None."""
    check_data(config)
    card, folder = present_card(pick_device(config.device)), RunFolder(config.out)
    num_gpus = torch.cuda.device_count() if card.is_gpu else 0
    is_torchrun = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"))
    if is_torchrun:
        cluster = Cluster(card, int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    else:
        cluster = Cluster(card, max(1, num_gpus), sys.maxsize)
    with LOCK:
        source = Source.open(config)
        source.chat  # noqa: B018 (a target without a template is refused before its weights are fetched)
        check_servable(source, card.is_gpu)
        config = with_hardware_defaults(config, source, card)
        estimator = Estimator(config, source, *find_recipe(config, source, card.is_gpu), cluster)
    layout = estimator.choose()
    if not folder.has_results():
        estimator.check_disk(folder.path)
    if is_torchrun:
        return _train_under_torchrun(config, source, layout, card.is_gpu, listen)
    if 0 < num_gpus < layout.size:
        log.warning(f"{layout.size} ranks share {num_gpus} GPU(s). That works, but is slower than one rank for each.")
    with folder.locked() as lock, shortages_explained():
        job = settle(config, source, layout, card.is_gpu)
        if layout.size > 1:
            log.info(f"Layout: --target-ranks {layout.num_targets} --drafter-ranks {layout.num_drafters}.")
        if layout.size > 1 or config.max_restarts:
            launch(job, lock, listen)
        else:
            rank = Rank(folder, layout, 0, lambda text: log.error(f"The run {text} See {folder.log_of(0)}."))
            with rank.guarded(config.timeout):
                rank.play(job, rank.alone(), listen)
        return _finish(job, source)


def _train_under_torchrun(
    config: TrainConfig, source: Source, layout: Layout, on_gpu: bool, listen: Listener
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
            if number == layout.lead:
                held.enter_context(folder.locked())
            with rank.guarded(config.timeout):
                network, store = rank.join(store, on_gpu)
                rank.watchdog.pause()
                if number == layout.lead:
                    store.set("job", settle(config, source, layout, on_gpu).to_json())
                job = Job.from_json(store.get("job"))
                rank.play(job, network, listen)
        except Stopped:
            raise
        except BaseException as error:
            rank.give_up(error)
        return _finish(job, source) if number == layout.lead else None


def _finish(job: Job, source: Source) -> TrainResult:
    with LOCK:  # the whole target is about to be loaded, where the training state was
        gc.collect()
        torch.cuda.empty_cache()
    folder = job.folder
    log.info(f"Exported the drafter to {folder.drafter}.")
    try:
        measured = score(job, source)
    except torch.OutOfMemoryError:
        log.warning(
            "The whole target does not fit this GPU, so the drafter is unmeasured. Run `draftline eval` elsewhere."
        )
        measured = None
    write_json(
        folder.result, {"format_version": FORMAT_VERSION, "steps": job.recipe.steps, "acceptance_length": measured}
    )
    commands = serve_commands(job.config.target, folder.drafter, job.spec.block_size)
    return TrainResult(folder.drafter, folder.report, job.recipe.steps, measured, commands)
