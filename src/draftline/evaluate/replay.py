"""Our own acceptance over the answers that a server gave, teacher-forced, to check what the engine computes.

An engine that computes a drafter differently never changes the text, only the acceptance length. vLLM drafts greedily,
also when it samples, so it accepted a draft exactly if the answer has that token there.

A anchors, H hidden size.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from draftline.config import EvalConfig
from draftline.drafter.arch.protocol import DraftInputs
from draftline.drafter.blocks import slot_positions, visible_spans
from draftline.drafter.model import Drafter, KeysValues
from draftline.engine.model import ServedModel
from draftline.errors import InputError
from draftline.evaluate.decode import Answer, Sampler
from draftline.evaluate.load import Reply
from draftline.evaluate.teacher_forcing import count_matching
from draftline.formats.reader import load
from draftline.kernels.block_attention import DenseAttention
from draftline.system.hardware import DTYPES, describe_device, pick_device
from draftline.system.progress import advance
from draftline.target.hf.model import load_model
from draftline.target.hf.reader import Reader
from draftline.target.source import Source

_ANCHORS_PER_PASS = 64
_MAX_MEMORY_SHARE = 0.85  # of the device, for the target's weights


class Replayer:
    """The target in this process, in the engine's precision. It is loaded on first use, when the servers have gone."""

    def __init__(self, source: Source, served: ServedModel, config: EvalConfig, prompts: list[list[int]]) -> None:
        self.source = source
        self.num_weights = served.num_weights
        self.prompts = prompts
        self.device = pick_device(config.device)
        self.precision = config.precision or "bf16"
        self.dtype = DTYPES[self.precision]

    @cached_property
    def _model(self) -> Any:
        device = describe_device(self.device)
        if self.num_weights * self.dtype.itemsize > _MAX_MEMORY_SHARE * device.memory:
            raise InputError(f"the target does not fit {device.name} in {self.precision}.")
        return load_model(self.source, self.device, self.dtype)

    def run(self, drafter_name: str, num_drafts: int, replies: list[Reply]) -> list[Answer]:
        """Replay each of a server's `replies`."""
        model = self._model
        drafter = load(drafter_name, self.device, self.dtype)
        answers = []
        for reply in replies:
            answers.append(replay(model, drafter, self.prompts[reply.prompt_index], reply.tokens, num_drafts))
            advance("Teacher forcing", len(answers), len(replies))
        return answers


@torch.inference_mode()
def replay(model: Any, drafter: Drafter, prompt: list[int], answer: list[int], num_drafts: int) -> Answer:
    """The rounds in which decoding with the target `model` would have reached `answer`. They are not timed."""
    tokens = prompt + answer
    _, features = Reader(model, drafter.spec.taps).read(tokens[:-1], 1)
    context = drafter.context(features, torch.arange(len(features), device=features.device))
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    context_rows = drafter.context_rows(features)
    num_computed = num_drafts
    if drafter.spec.architecture.needs.whole_blocks:
        num_computed = drafter.spec.num_drafts

    rounds = []
    blocks: dict[int, Tensor] = {}
    anchor = len(prompt)
    last = len(tokens) - 1
    while anchor < last:
        if anchor not in blocks:  # the next anchors are unknown, but a pass for all costs less than one for each round
            anchors = range(anchor, min(anchor + _ANCHORS_PER_PASS, last))
            outputs = _run_blocks(drafter, embedding, context, tokens, anchors, num_computed)
            blocks = dict(zip(anchors, outputs, strict=True))
        hidden = blocks[anchor]
        inputs = DraftInputs(
            anchor_token=tokens[anchor],
            hidden=hidden,
            logits=drafter.logits(hidden, head),
            modules=drafter.output_modules,
            choose=Sampler().choose,
            embedding=embedding,
            context_row=context_rows[anchor - 1 : anchor],
        )
        drafts = drafter.spec.architecture.choose_drafts(inputs).tokens[:num_drafts]
        num_produced = 1 + count_matching(drafts, tokens[anchor + 1 : last])
        rounds.append(num_produced)
        anchor += num_produced
    return Answer(answer, rounds, seconds=0.0)


def _run_blocks(
    drafter: Drafter,
    embedding: Tensor,
    context: Sequence[KeysValues],
    tokens: list[int],
    anchors: range,
    num_drafts: int,
) -> Tensor:
    """The drafter's output [A, drafts, H] for blocks at `anchors`, each of which sees only the context before it."""
    spec = drafter.spec
    first_slot = spec.architecture.first_draft_slot
    block_size = first_slot + num_drafts
    num_context = len(context[0].keys)
    positions = torch.tensor(anchors, device=embedding.device)
    attends = {}
    for pattern in set(spec.patterns):
        spans = visible_spans(positions, positions, block_size, num_context, pattern)
        attends[pattern] = DenseAttention(spans, num_context + len(anchors) * block_size)
    anchor_tokens = tokens[anchors.start : anchors.stop]
    hidden = drafter.embed(embedding[anchor_tokens], embedding[spec.mask_token], block_size)
    hidden = drafter(hidden, slot_positions(positions, block_size), context, attends)
    return hidden.unflatten(0, (-1, block_size))[:, first_slot:]
