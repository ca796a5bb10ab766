"""The whole step's loss and gradients against float64, written from the formulas with one block at a time."""

import math

import pytest
import torch

from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.blocks import make_blocks
from draftline.drafter.objective import LossOptions, Objective
from draftline.evaluate.decode import Proposer
from draftline.kernels.rows import Rows
from tests.drafter.variants import EverySlot
from tests.helpers import error, make_batch, make_drafter, make_spec, make_step, make_tables
from tests.kernels.test_head import reference_losses

BATCH = make_batch((30, 7, 24), 64, 11)


def obvious(spec, options, features):
    drafter, shared_weights = make_drafter(spec).double(), make_tables(spec, torch.float64)
    features, last = features.double().split([spec.feature_size, features.shape[1] - spec.feature_size], 1)
    lengths = (make_blocks(BATCH, 11, spec.num_drafts, shared_weights.embedding).weights > 0).sum(1)
    total = total_weight = 0
    for anchor, length in zip(BATCH.anchors, lengths.tolist(), strict=True):
        proposer, tokens = (
            Proposer(drafter, shared_weights.embedding),
            torch.tensor(BATCH.tokens[anchor : anchor + length + 1]),
        )
        proposer.extend(features[anchor - BATCH.positions[anchor] : anchor])
        hidden = proposer.block(tokens[0], 5)[5 - spec.num_drafts :][:length]
        logits = hidden @ shared_weights.head.T
        teacher = (
            shared_weights.final_norm(last[anchor : anchor + length]) @ shared_weights.head.T
            if options.needs_teacher
            else None
        )
        labels = teacher.argmax(1) if options.labels == "argmax" else tokens[1:]
        losses = reference_losses(options.loss, logits, teacher, labels)
        label_probs = logits.softmax(1)[range(length), labels].tolist()
        for slot in range(length):
            weight = math.exp(-slot / (4 * ((spec.num_drafts + 1) / 8) ** 0.8))
            if options.slot_weights == "dpace":
                weight = sum(math.prod(0.5 + 0.5 * q for q in label_probs[: end + 1]) for end in range(slot, length))
            total, total_weight = total + weight * losses[slot], total_weight + weight
            if selector := drafter.output_modules.get("candidate_selector"):
                best, candidates = logits[slot].detach().topk(spec.architecture.selector_top_k)
                query = selector.predecessor_codebook[tokens[slot]] * selector.hidden_projection(hidden[slot])
                scores = best + selector.successor_codebook[candidates] @ query
                total -= weight * scores.log_softmax(0)[candidates == labels[slot]].sum()
    total.backward()
    return total, total_weight, {name: parameter.grad for name, parameter in drafter.named_parameters()}


@pytest.mark.parametrize(
    ("options", "architecture"),
    [
        (LossOptions("ce", "decay", "recorded"), DFlash()),
        (LossOptions("ce", "dpace", "argmax"), DFlash()),
        (LossOptions("kl", "decay", "recorded"), DFlash()),
        (LossOptions("lk", "dpace", "recorded"), DFlash()),
        (LossOptions("kl", "dpace", "argmax"), DFlash2(3, 8, 12, 100)),
        (LossOptions("ce", "decay", "recorded"), EverySlot()),
        (LossOptions("kl", "dpace", "recorded"), EverySlot()),
    ],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loss_and_gradients(options, architecture, kind):
    spec = make_spec(architecture=architecture)
    step, gradients = make_step(spec, torch.device(kind), loss=options)
    step.run(BATCH)
    loss, weight, wanted = obvious(spec, options, step.features.cpu())
    assert step.totals[:2].tolist() == pytest.approx([loss.item(), weight], rel=1e-4)
    assert max(error(gradients[name].cpu(), wanted[name]) for name in wanted) < 1e-4


def test_of_two_candidates_that_tie_the_selector_accepts_only_one():
    drafter = make_drafter(make_spec(architecture=DFlash2(2, 8, 4, 6)), dtype=torch.bfloat16)
    drafter.candidate_selector.hidden_projection.weight.data.zero_()
    shared_weights = make_tables(drafter.spec, torch.bfloat16)
    shared_weights.head[[7, 200]] = 1
    objective = Objective(shared_weights, drafter, {}, LossOptions(), fp8=False)
    blocks = make_blocks(BATCH, 11, 4, shared_weights.embedding)
    hidden = Rows(torch.ones(44, 64, dtype=torch.bfloat16))
    num_correct = 0
    for label in (7, 200):
        outcome, _ = objective(hidden, blocks._replace(labels=torch.full((11, 4), label)), None, False)
        num_correct += outcome.figures[2]
    assert num_correct == (blocks.weights > 0).sum()
