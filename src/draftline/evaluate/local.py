"""Decode prompts in this process: once without a drafter, and once for each drafter and block size."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from draftline.config import EvalConfig
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.drafter.model import Drafter
from draftline.errors import InputError
from draftline.evaluate.decode import Answer, Sampler, decode
from draftline.evaluate.figures import (
    ByContext,
    Interval,
    acceptance_by_context,
    acceptance_by_source,
    acceptance_interval,
    acceptance_length,
    all_rounds,
    share_by_slot,
    tokens_per_second,
)
from draftline.evaluate.ngram import replay_ngram
from draftline.formats.reader import check_fit, load, read_spec
from draftline.system.hardware import DTYPES, pick_device
from draftline.system.progress import advance, log
from draftline.target.hf.model import load_model
from draftline.target.source import Source

_WARM_UP_TOKENS = 4
_MAX_BYTES_FOR_FP32 = 4 << 30  # of the target's checkpoint


@dataclass(frozen=True)
class Score:
    """How one drafter did at one block size."""

    drafter: str
    block_size: int
    acceptance_length: float
    by_slot: list[float]
    by_source: dict[str, float | None]
    speedup: float  # of this loop, in this process, at batch size 1; an engine's differs
    lossless: bool | None  # every answer equals the one without a drafter; None when sampling
    tokens: int
    rounds: int
    precision: str
    acceptance_interval: Interval | None = None  # None for a single prompt, and for an engine's figure
    by_context: ByContext = field(default_factory=dict)


@dataclass(frozen=True)
class NgramScore:
    """How prompt lookup would have done, on the answers that were decoded without a drafter."""

    acceptance_length: float
    acceptance_interval: Interval | None
    by_source: dict[str, float | None]
    by_context: ByContext = field(default_factory=dict)


class Scores(NamedTuple):
    """The result of decoding in this process."""

    drafters: list[Score]
    ngram: NgramScore


@dataclass
class _Trial:
    """One way to decode, and its answers so far. The baseline has no drafter."""

    name: str
    drafter: Drafter | None
    block_size: int
    sampler: Sampler  # its own, so that its samples do not depend on what else is compared
    answers: list[Answer] = field(default_factory=list)


def compare_drafters(config: EvalConfig, conversations: list[Conversation]) -> Scores:
    """Score each drafter of `config`, at each of its block sizes, against no drafter and against n-gram drafting."""
    source = Source.open(config)
    device = pick_device(config.device)
    source.chat.with_options(config.template_variables())  # refuses a misspelt one
    names = list(dict.fromkeys(config.drafter or ()))
    for name in names:
        check_drafter(name, source, config)
    prompts = [tokenise_prompt(source, row, number, config) for number, row in enumerate(conversations, 1)]
    precision = config.precision or decoding_precision(source, device)
    drafters = {name: load(name, device, DTYPES[precision]) for name in names}
    model = load_model(source, device, DTYPES[precision])

    def make_sampler() -> Sampler:
        return Sampler(config.temperature, torch.Generator(device).manual_seed(config.seed))

    baseline = _Trial("", None, 1, make_sampler())
    trials = []
    for name, drafter in drafters.items():
        for block_size in dict.fromkeys(config.block_size or [drafter.spec.block_size]):
            trials.append(_Trial(name, drafter, block_size, make_sampler()))
    _decode_all(model, source, config, prompts, trials, baseline)
    sources = [row.source for row in conversations]
    scores = [_score(trial, prompts, baseline.answers, sources, precision) for trial in trials]
    return Scores(scores, _score_ngram(prompts, baseline.answers, sources))


def decoding_precision(source: Source, device: torch.device) -> str:
    """Choose fp32 where it is cheap: in bf16, a block and a single token round differently, and may flip a near tie."""
    is_large = sum(shard.stat().st_size for shard in source.shards) > _MAX_BYTES_FOR_FP32
    if device.type == "cuda" and is_large:
        return "bf16"
    return "fp32"


def _decode_all(
    model: Any, source: Source, config: EvalConfig, prompts: list[list[int]], trials: list[_Trial], baseline: _Trial
) -> None:
    """Fill in every trial's answers. They take turns, so that a change in the machine's load hits all alike."""
    max_new_tokens = config.max_new_tokens
    everyone = [*trials, baseline]
    for trial in everyone:  # the first calls load kernels
        decode(model, trial.drafter, prompts[0], min(_WARM_UP_TOKENS, max_new_tokens), (), Sampler())
    for number, prompt in enumerate(prompts, 1):
        for trial in everyone:
            trial.answers.append(
                decode(
                    model, trial.drafter, prompt, max_new_tokens, source.stop_tokens, trial.sampler, trial.block_size
                )
            )
        lengths = " ".join(f"{acceptance_length(trial.answers) or 0:.3f}" for trial in trials)
        advance("Decoding", number, len(prompts), f"acceptance length {lengths}")
    if any(acceptance_length(trial.answers) is None for trial in everyone):
        raise InputError(f"{config.target} ended every answer at once. Give prompts that it answers at some length.")


def check_drafter(name: str, source: Source, config: EvalConfig) -> None:
    """Refuse a drafter for another target, and warn of block sizes that it was not trained for."""
    spec = read_spec(name)
    check_fit(spec, source)
    block_sizes = config.block_size or ()
    if all(pattern.causal for pattern in spec.patterns):  # a shorter block is then the beginning of a trained one
        if any(size > spec.block_size for size in block_sizes):
            log.warning(f"{name} was trained on causal blocks of {spec.block_size}, and may do worse on longer ones.")
    elif any(size != spec.block_size for size in block_sizes):
        log.warning(f"{name} was trained on bidirectional blocks of {spec.block_size}, and may do worse on other ones.")


def tokenise_prompt(source: Source, conversation: Conversation, number: int, config: EvalConfig) -> list[int]:
    """The tokens of prompt `number`, which must leave the target room to answer."""
    try:
        tokens = source.chat.prompt_tokens(conversation)
    except Unusable as reason:
        raise InputError(f"Prompt {number} of {config.prompts}: {reason}. Correct or remove it.") from reason
    limit = getattr(source.text, "max_position_embeddings", None)
    if limit and len(tokens) + config.max_new_tokens > limit:
        raise InputError(
            f"Prompt {number} of {config.prompts} has {len(tokens)} tokens, and the target holds {limit} with the "
            "answer. Shorten the prompt or lower --max-new-tokens."
        )
    return tokens


def _score(
    trial: _Trial, prompts: list[list[int]], baseline: list[Answer], sources: list[str | None], precision: str
) -> Score:
    """Pool a trial's answers. `prompts`, `baseline` and `sources` have an entry for each of them."""
    assert trial.drafter is not None
    rounds = all_rounds(trial.answers)
    num_drafts = trial.block_size - trial.drafter.spec.architecture.first_draft_slot
    lossless = None
    if not trial.sampler.temperature:
        lossless = all(ours.tokens == plain.tokens for ours, plain in zip(trial.answers, baseline, strict=True))
    return Score(
        drafter=trial.name,
        block_size=trial.block_size,
        acceptance_length=sum(rounds) / len(rounds),
        by_slot=share_by_slot(rounds, num_drafts + 1),
        by_source=acceptance_by_source(trial.answers, sources),
        speedup=tokens_per_second(trial.answers) / tokens_per_second(baseline),
        lossless=lossless,
        tokens=sum(rounds),
        rounds=len(rounds),
        precision=precision,
        acceptance_interval=acceptance_interval(trial.answers),
        by_context=acceptance_by_context(trial.answers, [len(prompt) for prompt in prompts]),
    )


def _score_ngram(prompts: list[list[int]], baseline: list[Answer], sources: list[str | None]) -> NgramScore:
    """This also holds for sampled answers: a fixed draft is accepted as often as the target samples that token."""
    answers = [replay_ngram(prompt, answer.tokens) for prompt, answer in zip(prompts, baseline, strict=True)]
    rounds = all_rounds(answers)
    return NgramScore(
        acceptance_length=sum(rounds) / len(rounds),
        acceptance_interval=acceptance_interval(answers),
        by_source=acceptance_by_source(answers, sources),
        by_context=acceptance_by_context(answers, [len(prompt) for prompt in prompts]),
    )
