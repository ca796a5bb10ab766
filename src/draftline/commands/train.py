"""`draftline train`: settle the job, run it in this process or in several, and score the export."""

import gc
import os
import sys
from typing import Any

import torch

from draftline.config import TrainConfig
from draftline.engine.serving import serve_commands
from draftline.forecast.estimate import Cluster, Estimator
from draftline.forecast.precision import with_hardware_defaults
from draftline.kernels.compiling import LOCK
from draftline.report.publish import publish
from draftline.report.trackers import Trackers
from draftline.run.documents import check_data
from draftline.run.folder import RunFolder
from draftline.run.job import FORMAT_VERSION, Job, find_recipe
from draftline.run.result import TrainResult
from draftline.system.files import write_json
from draftline.system.hardware import describe_device, pick_device
from draftline.system.progress import log
from draftline.target.features import check_servable
from draftline.target.source import Source
from draftline.train.launch import train_on_this_node, train_under_torchrun
from draftline.train.loop import Listener
from draftline.train.score import score


def train(config: TrainConfig) -> TrainResult | None:
    """Under torchrun, every process calls this; the first drafter rank gets the result and the others None."""
    folder, trackers = RunFolder(config.out), Trackers(config)

    def listen(row: dict[str, Any], is_saved: bool) -> None:
        trackers.add(row)
        if is_saved:
            publish(folder)

    try:
        result = _run_training(config, listen)
    finally:
        trackers.close()
    if result:
        publish(folder)
    return result


def _run_training(config: TrainConfig, listen: Listener) -> TrainResult | None:
    """Under torchrun, every process calls this; the first drafter rank gets the result and the others None."""
    check_data(config)
    card, folder = describe_device(pick_device(config.device)), RunFolder(config.out)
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
        return train_under_torchrun(config, source, layout, card.is_gpu, listen, _finish)
    return train_on_this_node(config, source, layout, card.is_gpu, listen, _finish)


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
