"""The preflight for features from vLLM. We may be unable to run this target, so there is no reference to compare with.

What stands in for one is the engine's own log-probabilities of the probe's tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.errors import PreflightError
from draftline.system.progress import log
from draftline.target.exported.reader import Excerpt
from draftline.target.preflight import report_loss
from draftline.target.request import LoadRequest
from draftline.target.weights import Weights

_LOG_PROBABILITY_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.25}  # nats, on average


def list_excerpts(probe: Batch) -> list[np.ndarray]:
    """The tokens of each of the probe's documents."""
    return [probe.tokens[start:end] for start, end in probe.extents()]


def check_excerpts(request: LoadRequest, layers: Sequence[int], excerpts: Sequence[Excerpt]) -> None:
    """Features must be finite and not zero. If the last layer is among them, it must give the engine's logits."""
    hidden_states = torch.cat([excerpt.hidden_states for excerpt in excerpts])  # [rows, layers, hidden]
    if not hidden_states.isfinite().all():
        raise PreflightError("features are finite", "some of vLLM's are infinite or not a number")
    if not hidden_states.any(2).all():
        raise PreflightError("features are not zero", "vLLM gives only zeros for some token and layer")

    probe = request.probe
    predicted = np.flatnonzero(probe.positions > 0)  # the rows that have a log-probability
    log_probabilities = torch.cat([excerpt.log_probabilities for excerpt in excerpts])
    if request.report_loss:
        is_answer = torch.from_numpy(probe.supervised[predicted])
        losses = -log_probabilities[is_answer]
        if len(losses):
            report_loss(losses.mean().item(), len(losses), request.source.text.vocab_size)
    if layers[-1] == request.source.text.num_hidden_layers - 1:
        outputs = hidden_states[torch.from_numpy(predicted - 1), -1]
        _check_logits(request, outputs, torch.from_numpy(probe.tokens[predicted]), log_probabilities)


@torch.no_grad()
def _check_logits(request: LoadRequest, outputs: Tensor, labels: Tensor, log_probabilities: Tensor) -> None:
    """From the last layer's `outputs` [rows, hidden], the borrowed norm and head must rate `labels` as vLLM did."""
    device = request.device
    shared_weights = Weights(request.source).read_shared(request.dtype)
    normed = shared_weights.final_norm.to(device)(outputs.to(device, request.dtype))
    logits = F.linear(normed, shared_weights.head.to(device)).float()
    if shared_weights.logit_transform is not None:
        logits = shared_weights.logit_transform(logits)
    found = -F.cross_entropy(logits, labels.to(device), reduction="none").cpu()
    error = (found - log_probabilities).abs().mean().item()
    log.debug(f"Preflight: the borrowed head's log-probabilities differ from vLLM's by {error:.3f}.")
    if not error <= _LOG_PROBABILITY_TOLERANCE[request.dtype]:
        raise PreflightError(
            "the borrowed norm and head give the target's logits",
            f"their log-probabilities differ from vLLM's by {error:.2f}",
        )
