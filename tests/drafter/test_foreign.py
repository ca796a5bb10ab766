"""Answers that the target did not write: how much each draft counts, and which drafts can count as right."""

import math

import numpy as np
import pytest
import torch

from draftline.drafter import objective
from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.blocks import make_blocks, teacher_indices
from draftline.drafter.objective import LossOptions, Objective
from draftline.kernels.rows import Rows
from tests.drafter.variants import DSPARK, lilicorr
from tests.helpers import error, make_batch, make_drafter, make_spec, make_step, make_tables

BATCH = make_batch((30, 7, 24), 64, 12)
TABLES = make_tables(make_spec())


def make_last_layer():
    """A target's output from which it mostly, but not always, predicts the batch's next token."""
    next_tokens = np.roll(BATCH.tokens, -1)
    rival_share = torch.full((64, 1), 0.5)
    rival_share[::5] = 1.2
    rows = TABLES.head[next_tokens] + rival_share * TABLES.head[next_tokens + 1]
    return rows * TABLES.final_norm.weight


LAST_LAYER = make_last_layer()
TARGET_PROBS = (TABLES.final_norm(LAST_LAYER) @ TABLES.head.T).double().softmax(1)


def earlier_positions(anchor, draft):
    """Where the recorded tokens between the anchor and a draft are. Drafts count from 0."""
    return range(anchor + 1, min(anchor + 1 + draft, 64))


def obvious_gate(num_drafts):
    gate = torch.ones(len(BATCH.anchors), num_drafts)
    for block, anchor in enumerate(BATCH.anchors):
        for draft in range(num_drafts):
            probs = [TARGET_PROBS[at - 1, BATCH.tokens[at]].item() for at in earlier_positions(anchor, draft)]
            gate[block, draft] = math.prod(probs)
    return gate


def run_step(spec, device, options, eager=False):
    step, gradients = make_step(spec, device, loss=options, eager=eager)
    step.features[:, spec.feature_size :] = LAST_LAYER
    step.run(BATCH)
    return step.totals[:2].tolist(), gradients


@pytest.mark.parametrize(
    ("architecture", "loss", "eager"),
    [
        (DFlash(), "kl", False),
        (DFlash(), "ce", True),
        (DFlash2(3, 8, 12, 100), "lk", False),
        (DSPARK, "kl", False),
        (lilicorr(16), "kl", False),
    ],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_draft_counts_by_the_probability_of_the_tokens_before_it(monkeypatch, architecture, loss, eager, kind):
    """The reference is a step on own answers, which other tests hold to the formulas, with its weights multiplied."""
    spec = make_spec(architecture=architecture)
    device = torch.device(kind)
    totals, gradients = run_step(spec, device, LossOptions(loss, "dpace", "argmax", "foreign"), eager)

    gate = obvious_gate(spec.num_drafts).to(device)
    assert 0.1 < gate[:, 1:].mean() < 0.9
    dpace_weights = objective.dpace_weights
    monkeypatch.setattr(objective, "dpace_weights", lambda *arguments: dpace_weights(*arguments) * gate)
    wanted_totals, wanted = run_step(spec, device, LossOptions(loss, "dpace", "argmax"))
    assert totals == pytest.approx(wanted_totals, rel=1e-4)
    assert max(error(gradients[name], wanted[name]) for name in wanted if wanted[name].any()) < 1e-3


def test_drafts_are_accepted_only_while_the_text_is_the_targets_greedy_one():
    """The drafter here is the target itself, so its drafts are right wherever that can be known."""
    blocks = make_blocks(BATCH, 12, 4, TABLES.embedding)
    hidden = TABLES.final_norm(LAST_LAYER)[teacher_indices(blocks).flatten().clamp(max=63)]
    options = LossOptions("kl", "dpace", "argmax", "foreign")
    outcome, _ = Objective(TABLES, make_drafter(make_spec()), {}, options, fp8=False)(
        Rows(hidden), blocks, LAST_LAYER, with_gradient=False
    )

    answer_lengths = (blocks.weights > 0).sum(1).tolist()
    wanted = []
    for anchor, answer_length in zip(BATCH.anchors, answer_lengths, strict=True):
        num_known = 0
        for draft in range(answer_length):
            if all(TARGET_PROBS[at - 1].argmax() == BATCH.tokens[at] for at in earlier_positions(anchor, draft)):
                num_known += 1
        wanted.append(num_known)
    assert wanted != answer_lengths and max(wanted) == 4
    assert outcome.accepted.tolist() == wanted
    assert outcome.figures[2:].tolist() == [sum(wanted), sum(wanted)]
