"""Decode prompts in this process: once without a drafter, and once for each drafter and block size."""

from dataclasses import dataclass

import torch

from draftline.config import EvalConfig
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.drafter.model import Drafter
from draftline.errors import InputError
from draftline.evaluate.decode import Answer, Sampler, decode
from draftline.evaluate.figures import acceptance_length, share_by_slot, tokens_per_second
from draftline.formats import zlab
from draftline.system.hardware import DTYPES, pick_device
from draftline.system.progress import advance, log
from draftline.target.hf.model import load_model
from draftline.target.source import Source


@dataclass(frozen=True)
class Score:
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


@dataclass
class _Entrant:
    name: str
    drafter: Drafter | None
    block_size: int
    sampler: Sampler  # its own, so that its samples do not depend on who else is compared
    answers: list[Answer]


def compare_drafters(config: EvalConfig, conversations: list[Conversation]) -> list[Score]:
    source, device = Source.open(config), pick_device(config.device)
    source.chat.with_options(config.template_variables())  # refuses a misspelt one
    names = list(dict.fromkeys(config.drafter or ()))
    for name in names:
        _check(name, source, config)
    prompts = [_tokenise(source, row, number, config) for number, row in enumerate(conversations, 1)]
    precision = config.precision or decoding_precision(source, device)
    drafters = {name: zlab.load(name, device, DTYPES[precision]) for name in names}
    model = load_model(source, device, DTYPES[precision])

    def enter(name: str, drafter: Drafter | None, size: int) -> _Entrant:
        decode(model, drafter, prompts[0], min(4, config.max_new_tokens), (), Sampler())  # first calls load kernels
        sampler = Sampler(config.temperature, torch.Generator(device).manual_seed(config.seed))
        return _Entrant(name, drafter, size, sampler, [])

    plain = enter("", None, 1)
    entrants = [
        enter(name, drafter, size)
        for name, drafter in drafters.items()
        for size in dict.fromkeys(config.block_size or [drafter.spec.block_size])
    ]
    for number, prompt in enumerate(prompts, 1):  # in turns, so that a change in the machine's load hits all alike
        for one in (*entrants, plain):
            limits = config.max_new_tokens, source.stop_tokens
            one.answers.append(decode(model, one.drafter, prompt, *limits, one.sampler, one.block_size))
        lengths = " ".join(f"{acceptance_length(one.answers) or 0:.3f}" for one in entrants)
        advance("Decoding", number, len(prompts), f"acceptance length {lengths}")
    if any(acceptance_length(one.answers) is None for one in (*entrants, plain)):
        raise InputError(f"{config.target} ended every answer at once. Give prompts that it answers at some length.")
    return [_score(one, plain.answers, [row.source for row in conversations], precision) for one in entrants]


def decoding_precision(source: Source, device: torch.device) -> str:
    """fp32 where it is cheap: in bf16, a block and a single token round differently, which can flip a near tie."""
    is_large = sum(shard.stat().st_size for shard in source.shards) > 4 << 30
    return "bf16" if device.type == "cuda" and is_large else "fp32"


def _check(name: str, source: Source, config: EvalConfig) -> None:
    spec = zlab.read_spec(name)
    zlab.check_fit(spec, source)
    is_causal = all(pattern.causal for pattern in spec.patterns)
    if any(size > spec.block_size or (size < spec.block_size and not is_causal) for size in config.block_size or ()):
        log.warning(
            f"{name} was trained on {'causal' if is_causal else 'bidirectional'} blocks of {spec.block_size}, "
            f"and may do worse on {'longer' if is_causal else 'other'} ones."
        )


def _tokenise(source: Source, conversation: Conversation, number: int, config: EvalConfig) -> list[int]:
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


def _score(entrant: _Entrant, plain: list[Answer], sources: list[str | None], precision: str) -> Score:
    answers = entrant.answers
    rounds = [count for answer in answers for count in answer.rounds]
    return Score(
        drafter=entrant.name,
        block_size=entrant.block_size,
        acceptance_length=sum(rounds) / len(rounds),
        by_slot=share_by_slot(rounds, entrant.block_size),
        by_source={
            name: acceptance_length([answer for answer, own in zip(answers, sources, strict=True) if own == name])
            for name in dict.fromkeys(sources)
            if name is not None
        },
        speedup=tokens_per_second(answers) / tokens_per_second(plain),
        lossless=None if entrant.sampler.temperature else [a.tokens for a in answers] == [a.tokens for a in plain],
        tokens=sum(rounds),
        rounds=len(rounds),
        precision=precision,
    )
