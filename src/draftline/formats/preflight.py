"""The check, before any training, that the export will be the drafter that was trained."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from draftline.drafter.blocks import slot_positions, visible_spans
from draftline.drafter.model import Drafter
from draftline.errors import PreflightError
from draftline.formats import reader, zlab
from draftline.kernels.block_attention import DenseAttention
from draftline.target.preflight import relative_error

_CHECK = "the export reloads to the same function"
_CONTEXT_LENGTH = 24
_TOLERANCE = 1e-3


@torch.no_grad()
def check_export(drafter: Drafter, scratch: Path) -> None:
    """Export `drafter` to the folder `scratch`, which is then removed, and compare it with what loads from there."""
    weight = drafter.fc.weight
    try:
        zlab.export(drafter, scratch)
        reloaded = reader.load(str(scratch), weight.device, weight.dtype)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if reloaded.spec != drafter.spec:
        changed = [name for name, value in vars(drafter.spec).items() if value != getattr(reloaded.spec, name)]
        raise PreflightError(_CHECK, f"its config.json loses {', '.join(changed)}")
    error = relative_error(_run_one_block(reloaded), _run_one_block(drafter)).max().item()
    if not error <= _TOLERANCE:  # NaN fails too
        raise PreflightError(_CHECK, f"its output differs by {error:.1%}")


def _run_one_block(drafter: Drafter) -> Tensor:
    """The drafter's output [block size, hidden size] for fixed random inputs."""
    spec = drafter.spec
    weight = drafter.fc.weight
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(_CONTEXT_LENGTH, spec.feature_size, generator=generator).to(weight)
    hidden = torch.randn(spec.block_size, spec.hidden_size, generator=generator).to(weight)
    anchor = torch.tensor([_CONTEXT_LENGTH], device=weight.device)
    attends = {}
    for pattern in set(spec.patterns):
        spans = visible_spans(anchor, anchor, spec.block_size, _CONTEXT_LENGTH, pattern)
        attends[pattern] = DenseAttention(spans, _CONTEXT_LENGTH + spec.block_size)
    context = drafter.context(features, torch.arange(_CONTEXT_LENGTH, device=weight.device))
    return drafter(hidden, slot_positions(anchor, spec.block_size), context, attends)
