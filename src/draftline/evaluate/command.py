"""`draftline eval`: decode prompts with a drafter and without."""

from dataclasses import dataclass

import torch

from draftline.config import EvalConfig
from draftline.data.chat import Chat
from draftline.data.conversations import Conversation
from draftline.data.faults import Unusable
from draftline.data.prompts import read_prompts
from draftline.drafter import layout
from draftline.errors import InputError
from draftline.evaluate.decode import Answer, Sampler, decode
from draftline.evaluate.figures import acceptance_by_slot, acceptance_length, tokens_per_second
from draftline.hardware import DTYPES, pick_device
from draftline.progress import advance
from draftline.target.model import load_model
from draftline.target.source import Source


@dataclass(frozen=True)
class Evaluation:
    acceptance_length: float
    by_slot: list[float]
    by_source: dict[str, float | None]
    speedup: float  # of this loop, in this process, at batch size 1; an engine's differs
    lossless: bool | None  # every answer equals the one without a drafter; None when sampling
    prompts: int
    tokens: int
    rounds: int
    precision: str


def evaluate(config: EvalConfig) -> Evaluation:
    conversations = read_prompts(config.prompts, config.prompt_column)
    spec, source, device = layout.read_spec(config.drafter), Source.open(config), pick_device(config.device)
    layout.check_fit(spec, source)
    chat = source.chat.with_options(config.template_variables())
    prompts = [_tokenise(source, chat, row, number, config) for number, row in enumerate(conversations, 1)]
    precision = config.precision or decoding_precision(source, device)
    drafter = layout.load(config.drafter, device, DTYPES[precision])
    model = load_model(source, device, DTYPES[precision])
    sampler = Sampler(config.temperature, torch.Generator(device).manual_seed(config.seed))

    drafted: list[Answer] = []
    plain: list[Answer] = []
    for helper in (drafter, None):  # the first calls load kernels, and would count against one side
        decode(model, helper, prompts[0], min(4, config.max_new_tokens), (), Sampler())
    for prompt in prompts:
        for answers, helper in ((drafted, drafter), (plain, None)):
            answers.append(decode(model, helper, prompt, config.max_new_tokens, source.stop_tokens, sampler))
        advance("Decoding", len(drafted), len(prompts), f"acceptance length {acceptance_length(drafted) or 0:.3f}")

    overall = acceptance_length(drafted)
    if overall is None or acceptance_length(plain) is None:
        raise InputError(f"{config.target} ended every answer at once. Give prompts that it answers at some length.")
    sources = [conversation.source for conversation in conversations]
    return Evaluation(
        acceptance_length=overall,
        by_slot=acceptance_by_slot(drafted, spec.block_size),
        by_source={
            name: acceptance_length([answer for answer, own in zip(drafted, sources, strict=True) if own == name])
            for name in dict.fromkeys(sources)
            if name is not None
        },
        speedup=tokens_per_second(drafted) / tokens_per_second(plain),
        lossless=None if config.temperature else [a.tokens for a in drafted] == [a.tokens for a in plain],
        prompts=len(prompts),
        tokens=sum(sum(answer.rounds) for answer in drafted),
        rounds=sum(len(answer.rounds) for answer in drafted),
        precision=precision,
    )


def decoding_precision(source: Source, device: torch.device) -> str:
    """fp32 where it is cheap: in bf16, a block and a single token round differently, which can flip a near tie."""
    is_large = sum(shard.stat().st_size for shard in source.shards) > 4 << 30
    return "bf16" if device.type == "cuda" and is_large else "fp32"


def _tokenise(source: Source, chat: Chat, conversation: Conversation, number: int, config: EvalConfig) -> list[int]:
    try:
        tokens = chat.prompt_tokens(conversation)
    except Unusable as reason:
        raise InputError(f"Prompt {number} of {config.prompts}: {reason}. Correct or remove it.") from reason
    limit = getattr(source.text, "max_position_embeddings", None)
    if limit and len(tokens) + config.max_new_tokens > limit:
        raise InputError(
            f"Prompt {number} of {config.prompts} has {len(tokens)} tokens, and the target holds {limit} with the "
            "answer. Shorten the prompt or lower --max-new-tokens."
        )
    return tokens
