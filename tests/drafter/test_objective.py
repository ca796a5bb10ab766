"""The whole step's loss and gradients against float64, written from the formulas with one block at a time."""

import math

import pytest
import torch

from draftline.drafter.blocks import make_blocks
from draftline.drafter.objective import LossOptions
from draftline.drafter.spec import Dflash2
from draftline.evaluate.decode import Proposer
from tests.helpers import error, make_batch, make_drafter, make_spec, make_step, make_tables
from tests.kernels.test_head import reference_losses

BATCH = make_batch((30, 7, 24), 64, 11)


def obvious(spec, options, features):
    drafter, shared_weights = make_drafter(spec).double(), make_tables(spec, torch.float64)
    features, last = features.double().split([spec.feature_size, features.shape[1] - spec.feature_size], 1)
    lengths, total, total_weight = (make_blocks(BATCH, 11, 5, shared_weights.embedding).weights > 0).sum(1), 0, 0
    for anchor, length in zip(BATCH.anchors, lengths.tolist(), strict=True):
        proposer, tokens = (
            Proposer(drafter, shared_weights.embedding),
            torch.tensor(BATCH.tokens[anchor : anchor + length + 1]),
        )
        proposer.extend(features[anchor - BATCH.positions[anchor] : anchor])
        hidden = proposer.block(tokens[0], 5)[1 : length + 1]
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
            weight = math.exp(-slot / (4 * (5 / 8) ** 0.8))
            if options.slot_weights == "dpace":
                weight = sum(math.prod(0.5 + 0.5 * q for q in label_probs[: end + 1]) for end in range(slot, length))
            total, total_weight = total + weight * losses[slot], total_weight + weight
            if selector := drafter.candidate_selector:
                best, words = logits[slot].detach().topk(selector.top_k)
                query = selector.predecessor_codebook[tokens[slot]] * selector.hidden_projection(hidden[slot])
                total -= (
                    weight
                    * (best + selector.successor_codebook[words] @ query).log_softmax(0)[words == labels[slot]].sum()
                )
    total.backward()
    return total, total_weight, {name: parameter.grad for name, parameter in drafter.named_parameters()}


@pytest.mark.parametrize(
    ("options", "dflash2"),
    [
        (LossOptions("ce", "decay", "recorded"), None),
        (LossOptions("ce", "dpace", "argmax"), None),
        (LossOptions("kl", "decay", "recorded"), None),
        (LossOptions("lk", "dpace", "recorded"), None),
        (LossOptions("kl", "dpace", "argmax"), Dflash2(3, 8, 12, 100)),
    ],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loss_and_gradients(options, dflash2, kind):
    spec = make_spec(dflash2=dflash2)
    step, gradients = make_step(spec, torch.device(kind), loss=options)
    step.run(BATCH)
    loss, weight, wanted = obvious(spec, options, step.features.cpu())
    assert step.totals[:2].tolist() == pytest.approx([loss.item(), weight], rel=1e-4)
    assert max(error(gradients[name].cpu(), wanted[name]) for name in wanted) < 1e-4
