"""What a rank loads and runs, as a target, as a drafter or as both."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from draftline.data.augmentation import WordSwaps
from draftline.data.schedule import Batch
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
from draftline.run.checkpoints import Position
from draftline.run.job import Job
from draftline.run.start import Start, prepare_start
from draftline.system.files import scratch
from draftline.system.hardware import DTYPES, pick_device
from draftline.system.progress import log
from draftline.target.features import FeatureSource, load_target
from draftline.target.preflight import collecting_losses, probe_batch
from draftline.target.request import LoadRequest
from draftline.target.source import Source
from draftline.target.weights import SharedWeights, Weights
from draftline.train.authorship import authorship_probe, warn_if_foreign
from draftline.train.best import BestDrafter
from draftline.train.engines import features_from_vllm
from draftline.train.feature_scales import FeatureScales
from draftline.train.loop import Listener, Loop
from draftline.train.nodes import check_same_target
from draftline.train.optimizer import Optimizer
from draftline.train.step import Step, StepOptions
from draftline.train.stream import WorkStream
from draftline.train.trainer import Trainer

_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def play_role(job: Job, network: Network, listen: Listener) -> None:
    """One rank's part in a job, from loading its weights to the last step."""
    source = Source.open(job.config)
    check_same_target(job, source, network.everyone)
    start = _agree_on_start(job, network)
    if start.is_over:
        return
    role = _Role(job, network, source, start)
    if network.rank < job.layout.num_targets:
        role.serve_features()
    else:
        with role.engines:
            role.train_drafter(listen)


def _agree_on_start(job: Job, network: Network) -> Start:
    """The main rank looks at the folder, and tells the others."""
    start = Start()
    if network.rank == job.layout.main_rank:
        start = prepare_start(job)
    values = network.everyone.gather(start)[job.layout.main_rank].tolist()
    return Start(*map(int, values))


class _Role:
    """The two roles, and what they have in common."""

    def __init__(self, job: Job, network: Network, source: Source, start: Start) -> None:
        assert job.config.validate_every
        self.job = job
        self.network = network
        self.source = source
        self.start = start
        self.stop = StopRequest()
        self.engines = ExitStack()  # holds whatever the feature source has started
        self.device = pick_device(job.config.device)
        self.dtype = DTYPES[str(job.config.precision)]
        self.is_main_rank = network.rank == job.layout.main_rank
        self.documents = Documents(Path(job.documents))
        split = job.split_documents(self.documents)
        swaps = None
        if job.recipe.augment:
            swaps = WordSwaps(source.tokenizer.get_vocab(), job.spec.vocab_size, self.documents.all_tokens)
        self.stream = WorkStream(job.recipe, self.documents, split, job.config.validate_every, swaps)

    def serve_features(self) -> None:
        target = self._load_target()
        torch.cuda.empty_cache()  # what loading has left in the allocator has the wrong sizes for the work to come
        with self.stop.listening():
            self._make_exchange().serve(target, self.stream.batch)

    def train_drafter(self, listen: Listener) -> None:
        job = self.job
        with LOCK:  # transformers changes process-wide settings while it builds a model
            feed = self._make_feed()
            shared_weights = Weights(self.source).read_shared(self.dtype)
            drafter = Drafter(job.spec, self.device, shared_weights.head.dtype)
            optimizer = Optimizer(drafter, self.network.drafters, job.recipe.optimizer, job.recipe.momentum)
            scales = FeatureScales(drafter)
            best = BestDrafter(job, self.source, drafter, scales) if self.is_main_rank else None
            if self.start.restore_step:
                scales.set(checkpoints.load(job.folder, self.start.restore_step, optimizer).feature_exponents)
                if best:
                    best.restore()
            position = self._load_weights(optimizer, shared_weights)
            scales.set(position.feature_exponents)
            if self.is_main_rank:
                check_export(drafter, scratch(job.folder.checkpoints / "preflight"))
            step = Step(drafter, shared_weights, optimizer.gradients, self._step_options())
        if self.is_main_rank:
            log.info(_describe_drafter(job, drafter, step))
        trainer = Trainer(job, self.stream, feed, step, optimizer, position, scales)
        with self.stop.listening():
            Loop(trainer, best, self.stop, listen).run(bool(self.start.lacks_validation))

    def _load_target(self) -> FeatureSource:
        """Rank 0 has a target in every layout, so it is the one that reports the target's loss."""
        probe = None
        if self.network.rank == 0 and not self.start.steps_done:
            probe = authorship_probe(self.job, self.documents)
        if probe is None:
            return self._load_with_preflight(probe_batch(self.documents))
        with collecting_losses() as losses:
            target = self._load_with_preflight(probe)
        for loss in losses:
            warn_if_foreign(loss, self.source, self.documents, self.device)
        return target

    def _load_with_preflight(self, probe: Batch) -> FeatureSource:
        precision = str(self.job.config.target_precision)
        report_loss = self.network.rank == 0
        if self.job.config.features == "vllm":
            request = LoadRequest(self.source, self.job.taps, self.device, precision, probe, report_loss)
            features = features_from_vllm(self.job, self.network, request, self.stream, self.start)
            return self.engines.enter_context(features)
        return load_target(self.source, self.job.taps, self.device, precision, probe, report_loss=report_loss)

    def _make_feed(self) -> Feed:
        if self.job.layout.num_targets:
            return self._make_exchange()
        return LocalFeed(self._load_target(), self.device)

    def _make_exchange(self) -> Exchange:
        job = self.job
        rounds = self.stream.rounds(self.start.steps_done, job.layout.round_size, bool(self.start.lacks_validation))
        feature_size = len(job.taps) * job.spec.hidden_size
        # One batch's features, [token budget, feature size], without their memory.
        like = torch.empty((), device=self.device, dtype=self.dtype).expand(job.recipe.token_budget, feature_size)
        return Exchange(self.network, job.layout, rounds, like, self.stop)

    def _load_weights(self, optimizer: Optimizer, shared_weights: SharedWeights) -> Position:
        """From the checkpoint to resume, or else from the initial checkpoint and at random."""
        recipe = self.job.recipe
        if self.start.steps_done:
            return checkpoints.load(self.job.folder, self.start.steps_done, optimizer)
        given = read_initial_weights(recipe.init_from) if recipe.init_from else {}
        missing = {name: shape for name, shape in optimizer.own_shapes().items() if name not in given}
        optimizer.start(given | initial_weights(missing, shared_weights.head, recipe.seed))
        return Position()

    def _step_options(self) -> StepOptions:
        job = self.job
        return StepOptions(
            token_budget=job.recipe.token_budget,
            num_anchors=job.recipe.anchors,
            longest_document=int(self.documents.lengths.max()),
            attention=str(job.config.attention),
            loss=job.recipe.loss_options,
            fp8=job.config.precision == "fp8",
            eager=job.config.eager,
            is_colocated=not job.layout.num_targets,
            gradient_checkpointing=job.config.gradient_checkpointing,
        )


def _describe_drafter(job: Job, drafter: Drafter, step: Step) -> str:
    num_weights = sum(parameter.numel() for parameter in drafter.parameters())
    traits = [str(job.config.precision), f"{job.config.attention} attention"]
    if step.memory_plan.num_recomputed:
        traits.append(f"{step.memory_plan.num_recomputed} layers recomputed")
    if step.graphs:
        traits.append("one CUDA graph")
    return f"Drafter: {job.recipe.layers} layers, {num_weights / 1e6:,.1f}M weights; {', '.join(traits)}."


@contextmanager
def shortages_explained(is_target: bool = False, is_colocated: bool = True) -> Iterator[None]:
    """Put a lack of memory or disk into words that name the remedy."""
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        remedy = "Lower --token-budget, --anchors or --layers"
        if is_target:
            remedy = "Lower --token-budget or --target-precision"
        if is_colocated:
            remedy += ", or give the target GPUs of its own with --target-ranks"
        raise InputError(f"Out of memory. {remedy}.") from error
    except (OSError, SafetensorError) as error:
        if not _is_disk_full(error):
            raise
        raise RunError(
            f"The disk is full ({error}). Checkpoints saved so far are whole: make room, and the same command resumes."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def _is_disk_full(error: Exception) -> bool:
    """safetensors has the error's number only in its text."""
    if getattr(error, "errno", None) in _DISK_FULL_CODES:
        return True
    return any(f"os error {code})" in str(error) for code in _DISK_FULL_CODES)
