"""Checks of a few seconds on the user's own model, for faults that would train well and serve badly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.data.schedule import Batch, assemble
from draftline.data.store import Documents
from draftline.errors import PreflightError
from draftline.kernels.delta import Bounds
from draftline.system.progress import log
from draftline.target.fast.features import FastTarget
from draftline.target.hf.reference import Reference
from draftline.target.weights import SharedWeights

_LENGTHS = (80, 5, 37)  # across a kernel's chunk of 64, hardly longer than a convolution, and odd
# Relative errors of a row. A wrong weight, position or norm comes near 1, and unrelated rows reach 1.4. A deep model
# can magnify FP8's rounding to 0.8, which is why layers are also checked one at a time.
_TOLERANCE = {"fp32": 2e-3, "bf16": 0.25, "fp8": 1.0}
_TOLERANCE_OF_A_LAYER = {"fp32": 2e-3, "bf16": 0.15, "fp8": 0.35}
_WORTH_A_WARNING = 0.3
_ROUNDING_ACROSS_DOCUMENTS = {"fp32": 1e-3, "bf16": 0.03, "fp8": 0.03}  # experts' products change shape with the batch


def probe_batch(documents: Documents) -> Batch:
    """Beginnings of the first documents, with some padding after them."""
    pieces = [documents.tokens(index % len(documents))[:length] for index, length in enumerate(_LENGTHS)]
    return assemble([(tokens, np.zeros(len(tokens), bool)) for tokens in pieces], sum(_LENGTHS) + 6)


def relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    """Along the last dimension. Row by row, since the first token's huge activations would drown all others."""
    return (found.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1).clamp(min=1e-30)


@torch.no_grad()
def check_layers(target: FastTarget, batch: Batch, reference: Reference, precision: str) -> None:
    """Each fused layer gets the plain layer's input, and must add the same to it."""
    device, bounds = reference.outputs.device, torch.tensor(batch.bounds)
    tokens, positions = (
        torch.from_numpy(array[: batch.num_tokens]).to(device) for array in (batch.tokens, batch.positions)
    )
    packing, given = target.pack(positions, Bounds(bounds, bounds.to(device))), target.embedding[tokens]
    for number, (layer, wanted) in enumerate(zip(target.layers, reference.outputs.unbind(1), strict=False)):
        hidden, update = layer(given, None, packing, None)
        error = relative_error(hidden.float() + update - given, wanted.float() - given).median().item()
        if not error <= _TOLERANCE_OF_A_LAYER[precision]:
            raise PreflightError("each fused layer equals the plain one", f"layer {number} differs by {error:.1%}")
        given = wanted.contiguous()


def check_features(
    write_features: Callable[[Batch, Tensor], None],
    batch: Batch,
    taps: Sequence[int],
    reference: Reference,
    precision: str,
) -> None:
    wanted, second = reference.outputs[:, list(taps)], batch.bounds[1]
    hidden_size, out = wanted.shape[2], wanted.new_empty(len(batch.tokens), wanted[0].numel())

    def features(batch: Batch) -> Tensor:
        write_features(batch, out.fill_(torch.nan))
        return out.clone().unflatten(1, (-1, hidden_size))

    found = features(batch)
    if not found.isfinite().all():
        raise PreflightError("features are finite", "some are infinite or not a number")
    found = found[: batch.num_tokens]
    if not found.any(2).any(0).all():
        raise PreflightError("features are not zero", "a tapped layer gives only zeros")

    errors = relative_error(found, wanted)
    worst = torch.stack([errors[start:end].mean(0) for start, end in batch.extents()]).max().item()
    log.debug(f"Preflight: features differ from those of transformers by {worst:.2%}.")
    if not worst <= _TOLERANCE[precision]:
        raise PreflightError("packed features equal plain ones", f"they differ by {worst:.1%}")
    if worst > _WORTH_A_WARNING:
        log.warning(
            f"In FP8 this target's features are {worst:.0%} off. "
            "Unless it is served in FP8 too, use --target-precision bf16."
        )

    # Sharper than the comparison above, since both sides round alike: change the first document, and watch the next.
    tokens = np.concatenate([np.roll(batch.tokens[:second], 1), batch.tokens[second:]])
    watched = slice(second, batch.bounds[2])
    leak = relative_error(features(replace(batch, tokens=tokens))[watched], found[watched]).mean(0).max().item()
    if not leak <= _ROUNDING_ACROSS_DOCUMENTS[precision]:
        raise PreflightError("documents stay apart", f"changing one changes the next one's features by {leak:.1%}")


@torch.no_grad()
def check_logits(shared_weights: SharedWeights, reference: Reference) -> None:
    device, dtype = reference.outputs.device, reference.outputs.dtype
    logits = F.linear(
        shared_weights.final_norm.to(device)(reference.outputs[:, -1]), shared_weights.head.to(device)
    ).float()
    logits = shared_weights.logit_transform(logits) if shared_weights.logit_transform else logits
    error = relative_error(logits, reference.logits).mean().item()
    if not error <= (1e-3 if dtype == torch.float32 else 0.03):
        raise PreflightError("the borrowed norm and head give the target's logits", f"they differ by {error:.1%}")


def log_loss(batch: Batch, reference: Reference) -> None:
    """Print the target's own next-token loss."""
    tokens = torch.from_numpy(batch.tokens[1 : batch.num_tokens]).to(reference.logits.device)
    losses = F.cross_entropy(reference.logits[:-1].float(), tokens, reduction="none").cpu().numpy()
    loss = losses[batch.positions[1 : batch.num_tokens] > 0].mean()
    log.info(f"Target: next-token loss {loss:.2f}.")
