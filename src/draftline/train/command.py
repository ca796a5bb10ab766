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
from draftline.errors import Stopped
from draftline.files import write_json
from draftline.hardware import pick_device
from draftline.kernels.compiling import LOCK
from draftline.progress import log
from draftline.target.features import check_servable
from draftline.target.source import Source
from draftline.train.documents import check_data
from draftline.train.folder import RunFolder
from draftline.train.job import FORMAT_VERSION, Job, settle
from draftline.train.launcher import launch
from draftline.train.placement import Layout, choose_layout
from draftline.train.precision import with_hardware_defaults
from draftline.train.rank import Rank
from draftline.train.roles import shortages_explained
from draftline.train.score import score


@dataclass(frozen=True)
class TrainResult:
    drafter: Path
    steps: int
    acceptance_length: float | None  # None if the target ended every held-out answer at its first token
    serve_commands: dict[str, str]  # by engine


def train(config: TrainConfig) -> TrainResult | None:
    """Under torchrun, every process calls this; the first drafter rank gets the result and the others None."""
    check_data(config)
    device = pick_device(config.device)
    on_gpu = device.type == "cuda"
    num_gpus = torch.cuda.device_count() if on_gpu else 0
    is_torchrun = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"))
    layout = choose_layout(config, num_gpus, int(os.environ["WORLD_SIZE"]) if is_torchrun else None)
    with LOCK:
        source, folder = Source.open(config), RunFolder(config.out)
        source.chat  # noqa: B018 (a target without a template is refused before its weights are fetched)
        check_servable(source, on_gpu)
    config = with_hardware_defaults(config, source, device)
    if is_torchrun:
        return _train_under_torchrun(config, source, layout, on_gpu)
    if 0 < num_gpus < layout.size:
        log.warning(f"{layout.size} ranks share {num_gpus} GPU(s). That works, but is slower than one rank for each.")
    with folder.locked() as lock, shortages_explained():
        job = settle(config, source, layout, on_gpu)
        if layout.size > 1 or config.max_restarts:
            launch(job, lock)
        else:
            rank = Rank(folder, layout, 0, lambda text: log.error(f"The run {text} See {folder.log_of(0)}."))
            with rank.guarded(config.timeout):
                rank.play(job, rank.alone())
        return _finish(job, source)


def _train_under_torchrun(config: TrainConfig, source: Source, layout: Layout, on_gpu: bool) -> TrainResult | None:
    folder, number = RunFolder(config.out), int(os.environ["RANK"])

    def tell(text: str) -> None:
        print(f"draftline: {layout.name(number)}: {text} (log: {folder.log_of(number)})", file=sys.stderr, flush=True)

    rank = Rank(folder, layout, number, tell)
    with ExitStack() as held:
        try:
            if number == layout.lead:
                held.enter_context(folder.locked())
            with rank.guarded(config.timeout):
                network, store = rank.join(next(dist.rendezvous("env://"))[0], on_gpu)
                rank.watchdog.pause()
                if number == layout.lead:
                    store.set("job", settle(config, source, layout, on_gpu).to_json())
                job = Job.from_json(store.get("job"))
                rank.play(job, network)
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
    return TrainResult(folder.drafter, job.recipe.steps, measured, commands)
