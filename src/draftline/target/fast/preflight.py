"""The preflight's checks of the fused layers.

A deep model can magnify FP8's rounding until its last tap is 80% off while each layer is only 7% off, and a fault could
hide in that. So the proof has two halves that rounding does not blur: each fused layer alone equals the plain one, and
the features are exactly what those layers give in a chain.

Experts need the same proof in any precision. Where two experts are almost equally likely, rounding decides which one a
token gets, and either choice is right. That token's row then differs by far more than rounding would explain.
"""

from dataclasses import replace

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.errors import PreflightError
from draftline.kernels.delta import Bounds
from draftline.target.fast.features import FastTarget
from draftline.target.fast.parts import Packing
from draftline.target.hf.reference import Reference
from draftline.target.preflight import relative_error, rounding_tolerance

_LAYER_TOLERANCE = {"fp32": 2e-3, "bf16": 0.15, "fp8": 0.35}  # relative error of what a layer adds to a row
_SHARE_ROUTED_ALIKE = 0.25  # of the rows, at least. With hundreds of experts and FP8, most can have one changed.
_CHAIN_TOLERANCE = 0.03  # both sides run the same kernels on the same shapes
_MAX_DRIFT = 1.0  # beyond this, zeros would be nearer to the true features


def _embed(target: FastTarget, batch: Batch) -> tuple[Tensor, Packing]:
    """The first layer's input [rows, hidden] for the batch's documents, without the padding."""
    device = target.embedding.device
    tokens = torch.from_numpy(batch.tokens[: batch.num_tokens]).to(device)
    positions = torch.from_numpy(batch.positions[: batch.num_tokens]).to(device)
    bounds = torch.tensor(batch.bounds)
    return target.embedding[tokens], target.pack(positions, Bounds(bounds, bounds.to(device)))


@torch.no_grad()
def check_layers(target: FastTarget, batch: Batch, reference: Reference, precision: str) -> list[float]:
    """Each fused layer gets the plain layer's input, and must add the same to it. Returns each layer's error."""
    given, packing = _embed(target, batch)
    errors = []
    for number, layer in enumerate(target.layers):
        if number == 0:
            hidden, update = layer(given, None, packing, None)
        else:  # later layers get their input as two terms, and halving is exact
            hidden, update = layer(given / 2, given / 2, packing, None)
        wanted = reference.outputs[:, number]
        row_errors = relative_error(hidden.float() + update - given, wanted.float() - given)
        errors.append(row_errors.median().item())
        error = errors[-1]
        if layer.has_experts:
            error = row_errors.quantile(_SHARE_ROUTED_ALIKE).item()
        if not error <= _LAYER_TOLERANCE[precision]:
            raise PreflightError("each fused layer equals the plain one", f"layer {number} differs by {error:.1%}")
        given = wanted.contiguous()
    return errors


def drift_tolerances(target: FastTarget, layer_errors: list[float]) -> list[float]:
    """The error that each tap may have in FP8 or with experts: that of bf16, plus those of all the layers up to it."""
    base = rounding_tolerance(torch.bfloat16)
    return [min(base + sum(layer_errors[: tap + 1]), _MAX_DRIFT) for tap in target.taps]


@torch.no_grad()
def check_chain(target: FastTarget, batch: Batch) -> None:
    """Every row of every tap must be the output of the fused layers, run one after another."""
    hidden, packing = _embed(target, batch)
    # Without padding, a CUDA graph multiplies the same shapes as the loop below, and so rounds alike.
    rows = slice(batch.num_tokens)
    unpadded = replace(
        batch, tokens=batch.tokens[rows], supervised=batch.supervised[rows], positions=batch.positions[rows]
    )
    features = hidden.new_zeros(len(hidden), len(target.taps), hidden.shape[1])
    target.write_features(unpadded, features.flatten(1))

    update = None
    for number, layer in enumerate(target.layers):
        hidden, update = layer(hidden, update, packing, None)
        if number not in target.taps:
            continue
        error = relative_error(features[:, target.taps.index(number)], hidden + update).max().item()
        if not error <= _CHAIN_TOLERANCE:
            raise PreflightError(
                "features are the tapped layers' outputs", f"a row of layer {number} differs by {error:.1%}"
            )
