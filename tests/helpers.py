"""Small drafters, batches and steps, and ways to compare results."""

import json
from pathlib import Path

import numpy as np
import torch

from draftline.data.schedule import Batch, assemble
from draftline.drafter.model import Drafter
from draftline.drafter.spec import AttentionPattern, DrafterSpec
from draftline.target.weights import SharedWeights
from draftline.train.step import Step, StepOptions

CPU = torch.device("cpu")
MODES = {
    "full": (AttentionPattern(None, False),) * 2,
    "full causal": (AttentionPattern(None, True),) * 2,
    "sliding": (AttentionPattern(9, False),) * 2,
    "sliding causal": (AttentionPattern(9, True),) * 2,
    "mixed": (AttentionPattern(9, True), AttentionPattern(None, True)),
    "window within the block": (AttentionPattern(3, False),) * 2,
}
SMALL_RUN = {"token_budget": 128, "anchors": 8, "block_size": 4, "layers": 2, "precision": "fp32", "device": "cpu"}


def error(found, wanted):
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()


def make_spec(mode="mixed", **changes):
    values = {
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_heads": 4,
        "num_key_heads": 2,
        "head_dim": 16,
        "vocab_size": 272,
        "patterns": MODES[mode],
        "block_size": 5,
        "taps": (0, 2),
        "num_target_layers": 4,
        "mask_token": 259,
        "rope_theta": 500.0,
        "max_positions": 1024,
    }
    return DrafterSpec(**(values | changes))


def make_drafter(spec, device=CPU, dtype=torch.float32):
    """Its norm weights are far from 1."""
    drafter, generator = Drafter(spec, device, dtype), torch.Generator().manual_seed(0)
    for parameter in drafter.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(noise * parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 1 + 0.3 * noise)
    return drafter


def make_batch(lengths, token_budget, num_anchors, seed=0):
    """The first third of each document is its prompt."""
    random = np.random.RandomState(seed)
    batch = assemble([(random.randint(256, size=n), np.arange(n) >= n // 3) for n in lengths], token_budget)
    anchors = np.sort(random.permutation(batch.anchors)[:num_anchors])
    return Batch(batch.tokens, batch.supervised, batch.positions, batch.bounds, anchors)


def make_tables(spec, dtype=torch.float32):
    tables = torch.randn(2, spec.vocab_size, spec.hidden_size, generator=torch.Generator().manual_seed(1))
    final_norm = torch.nn.RMSNorm(spec.hidden_size, 1e-6, dtype=dtype).requires_grad_(False)
    final_norm.weight.copy_(2 + tables[0, 0])
    return SharedWeights(tables[0].to(dtype), (tables[1] * spec.hidden_size**-0.5).to(dtype), final_norm)


def make_step(spec, device=CPU, dtype=torch.float32, token_budget=64, num_anchors=12, attention="sdpa", **options):
    """A step whose features are filled, and its gradients."""
    drafter, shared_weights, generator = (
        make_drafter(spec, device, dtype),
        make_tables(spec, dtype),
        torch.Generator().manual_seed(2),
    )
    gradients = {name: torch.zeros_like(value, dtype=torch.float32) for name, value in drafter.named_parameters()}
    step = Step(
        drafter, shared_weights, gradients, StepOptions(token_budget, num_anchors, token_budget, attention, **options)
    )
    step.features.copy_(torch.randn(step.features.shape, generator=generator))
    return step, gradients


def read_metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def read_losses(folder):
    return [row["loss"] for row in read_metrics(folder)]
