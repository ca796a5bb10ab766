"""What a rank loads and runs, as a target, as a drafter or as both."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from draftline.data.store import Documents
from draftline.distributed.exchange import Exchange, Feed, LocalFeed
from draftline.distributed.network import Network
from draftline.distributed.stopping import StopRequest
from draftline.drafter.initial_weights import initial_weights
from draftline.drafter.model import Drafter
from draftline.errors import InputError, RunError
from draftline.formats.preflight import check_export
from draftline.formats.warm_start import read_initial_weights
from draftline.kernels.compiling import LOCK
from draftline.run import checkpoints
from draftline.run.job import Job
from draftline.system.hardware import DTYPES, pick_device
from draftline.system.progress import log
from draftline.target.features import FeatureSource, load_target
from draftline.target.preflight import probe_batch
from draftline.target.source import Source
from draftline.target.weights import SharedWeights, Weights
from draftline.train.loop import Listener, Loop
from draftline.train.optimizer import Optimizer
from draftline.train.step import Step, StepOptions
from draftline.train.stream import WorkStream


def play_role(job: Job, network: Network, listen: Listener) -> None:
    config, layout, stop = job.config, job.layout, StopRequest()
    device, dtype = pick_device(config.device), DTYPES[str(config.precision)]
    documents, source = Documents(Path(job.documents)), Source.open(config)
    assert config.validate_every
    stream = WorkStream(job.recipe, documents, config.validate_every)
    steps_done = _agree_on_start(job, network)

    def exchange() -> Exchange:
        like = torch.empty((), device=device, dtype=dtype).expand(
            job.recipe.token_budget, len(job.taps) * job.spec.hidden_size
        )
        return Exchange(network, layout, stream.rounds(steps_done, layout.round_size), like, stop)

    def target() -> FeatureSource:
        return load_target(source, job.taps, device, str(config.target_precision), probe_batch(documents))

    if network.rank < layout.num_targets:
        loaded = target()
        torch.cuda.empty_cache()  # what loading has left in the allocator has the wrong sizes for the work to come
        with stop.listening():
            exchange().serve(loaded, stream.batch)
        return

    with LOCK:  # transformers changes process-wide settings while it builds a model
        feed: Feed = exchange() if layout.num_targets else LocalFeed(target(), device)
        step, optimizer, position = _build_drafter(
            job, network, steps_done, Weights(source).read_shared(dtype), documents
        )
    with stop.listening():
        Loop(job, stream, feed, step, optimizer, position, stop, source, listen).run()


def _build_drafter(
    job: Job, network: Network, steps_done: int, shared_weights: SharedWeights, documents: Documents
) -> tuple[Step, Optimizer, checkpoints.Position]:
    config, is_main_rank = job.config, network.rank == job.layout.main_rank
    drafter = Drafter(job.spec, pick_device(config.device), shared_weights.head.dtype)
    optimizer = Optimizer(drafter, network.drafters, job.recipe.optimizer)
    if steps_done:
        position = checkpoints.load(job.folder, steps_done, optimizer)
    else:
        position = checkpoints.Position()
        seeded = read_initial_weights(job.recipe.init_from) if job.recipe.init_from else {}
        missing = {name: shape for name, shape in optimizer.own_shapes().items() if name not in seeded}
        optimizer.start(seeded | initial_weights(missing, shared_weights.head, job.recipe.seed))
    if is_main_rank:
        check_export(drafter, job.folder.checkpoints / "preflight.partial")
    options = StepOptions(
        token_budget=job.recipe.token_budget,
        num_anchors=job.recipe.anchors,
        longest_document=int(documents.lengths.max()),
        attention=str(config.attention),
        loss=job.recipe.loss_options,
        fp8=config.precision == "fp8",
        eager=config.eager,
        is_colocated=not job.layout.num_targets,
        gradient_checkpointing=config.gradient_checkpointing,
    )
    step = Step(drafter, shared_weights, optimizer.gradients, options)
    if is_main_rank:
        size = sum(parameter.numel() for parameter in drafter.parameters()) / 1e6
        how = [str(config.precision), f"{config.attention} attention"]
        how += [f"{step.memory_plan.num_recomputed} layers recomputed"] * bool(step.memory_plan.num_recomputed)
        how += ["one CUDA graph"] * bool(step.graphs)
        log.info(f"Drafter: {job.recipe.layers} layers, {size:,.1f}M weights; {', '.join(how)}.")
    return step, optimizer, position


def _agree_on_start(job: Job, network: Network) -> int:
    step = 0
    if network.rank == job.layout.main_rank:
        step = checkpoints.find_newest(job.folder)
        job.folder.rewind_metrics(step)
        if step:
            log.info(f"Resuming after step {step:,} of {job.recipe.steps:,}.")
    return int(network.everyone.gather([step]).sum())


@contextmanager
def shortages_explained(is_target: bool = False, is_colocated: bool = True) -> Iterator[None]:
    """Put a lack of memory or disk into words that name the remedy."""
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(
            words in str(error) for words in ("out of memory", "can't allocate memory", "ALLOC_FAILED")
        ):
            raise
        remedy = (
            "Lower --token-budget or --target-precision" if is_target else "Lower --token-budget, --anchors or --layers"
        )
        spread = ", or give the target GPUs of its own with --target-ranks" if is_colocated else ""
        raise InputError(f"Out of memory. {remedy}{spread}.") from error
    except (OSError, SafetensorError) as error:
        codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if getattr(error, "errno", None) not in codes and not any(f"os error {code})" in str(error) for code in codes):
            raise
        raise RunError(
            f"The disk is full ({error}). Checkpoints saved so far are whole: make room, and the same command resumes."
        ) from error
