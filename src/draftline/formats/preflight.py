"""The check, before any training, that the export will be the drafter that was trained."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from draftline.drafter.blocks import slot_positions, visible_spans
from draftline.drafter.model import Drafter
from draftline.errors import PreflightError
from draftline.formats import zlab
from draftline.kernels.block_attention import DenseAttention
from draftline.target.preflight import relative_error

_CONTEXT = 24


@torch.no_grad()
def check_export(drafter: Drafter, scratch: Path) -> None:
    check, like = "the export reloads to the same function", drafter.fc.weight
    try:
        zlab.export(drafter, scratch)
        reloaded = zlab.load(str(scratch), like.device, like.dtype)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if reloaded.spec != drafter.spec:
        changed = [name for name, value in vars(drafter.spec).items() if value != getattr(reloaded.spec, name)]
        raise PreflightError(check, f"its config.json loses {', '.join(changed)}")
    error = relative_error(_one_block(reloaded), _one_block(drafter)).max().item()
    if not error <= 1e-3:
        raise PreflightError(check, f"its output differs by {error:.1%}")


def _one_block(drafter: Drafter) -> Tensor:
    spec, like, generator = drafter.spec, drafter.fc.weight, torch.Generator().manual_seed(0)
    features = torch.randn(_CONTEXT, spec.feature_size, generator=generator).to(like)
    hidden = torch.randn(spec.block_size, spec.hidden_size, generator=generator).to(like)
    anchor, num_keys = torch.tensor([_CONTEXT], device=like.device), _CONTEXT + spec.block_size
    attends = {
        pattern: DenseAttention(visible_spans(anchor, anchor, spec.block_size, _CONTEXT, pattern), num_keys)
        for pattern in spec.patterns
    }
    context = drafter.context(features, torch.arange(_CONTEXT, device=like.device))
    return drafter(hidden, slot_positions(anchor, spec.block_size), context, attends)
