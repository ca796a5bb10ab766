"""Checks of a few seconds on the user's own model, for faults that would train well and serve badly.

These apply to every feature source. fast/preflight.py adds those of the fused layers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.data.schedule import Batch, assemble
from draftline.data.store import Documents
from draftline.errors import PreflightError
from draftline.system.progress import log
from draftline.target.hf.reference import Reference
from draftline.target.request import LoadRequest
from draftline.target.weights import SharedWeights

_PROBE_LENGTHS = (112, 5, 53)  # across a kernel's chunk of 64, hardly longer than a convolution, and odd
_PROBE_PADDING = 6
_NUM_OPENING_TOKENS = 4  # of a shortened prompt; models park their attention on the first few

# The answers that `probe_with_sample` adds.
_SAMPLE_SIZE = 6
_SAMPLE_CANDIDATES = 256
_SAMPLE_MAX_PROMPT = 192
_SAMPLE_ANSWER_TOKENS = 48

# Relative errors of a row. A wrong weight, position or norm comes near 1, and unrelated rows reach 1.4.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.25}
_LEAK_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.03}  # experts' matmuls change shape with the batch
_LOGIT_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.03}
_ERROR_WORTH_A_WARNING = 0.3

# As a share of ln(vocab size). Knowing only how common each token is gives about this much, and a sound model far less.
_LOSS_WORTH_A_WARNING = 0.7


class TargetLoss(NamedTuple):
    """The target's mean next-token loss on the probe's answers, in nats."""

    mean: float
    guessing: float  # the loss of a uniform guess

    @property
    def is_near_guessing(self) -> bool:
        return not self.mean < _LOSS_WORTH_A_WARNING * self.guessing


_reported_losses: ContextVar[list[TargetLoss]] = ContextVar("reported_losses")


def probe_batch(documents: Documents) -> Batch:
    """Short excerpts of the first documents, with some padding after them."""
    return assemble(_first_excerpts(documents), sum(_PROBE_LENGTHS) + _PROBE_PADDING)


def probe_with_sample(documents: Documents) -> Batch | None:
    """`probe_batch` and the openings of a few answers from all over the data, which alone are supervised.

    These have their whole prompts, since a target would not know its own answer to a shortened one. So there is no
    such probe if too few prompts are short.
    """
    sample = []
    for number in np.random.RandomState(0).permutation(len(documents))[:_SAMPLE_CANDIDATES]:
        supervised = documents.supervised(number)
        prompt_length = int(supervised.argmax())
        if prompt_length <= _SAMPLE_MAX_PROMPT:
            end = prompt_length + _SAMPLE_ANSWER_TOKENS
            sample.append((documents.tokens(number)[:end], supervised[:end]))
    if len(sample) < _SAMPLE_SIZE:
        return None
    excerpts = [(tokens, np.zeros_like(supervised)) for tokens, supervised in _first_excerpts(documents)]
    excerpts += sample[:_SAMPLE_SIZE]
    return assemble(excerpts, sum(len(tokens) for tokens, _ in excerpts) + _PROBE_PADDING)


def _first_excerpts(documents: Documents) -> list[tuple[np.ndarray, np.ndarray]]:
    """The tokens and the supervision mask of an excerpt for each of `_PROBE_LENGTHS`."""
    excerpts = []
    for index, length in enumerate(_PROBE_LENGTHS):
        number = index % len(documents)
        supervised = documents.supervised(number)
        positions = _excerpt_positions(supervised, length)
        excerpts.append((documents.tokens(number)[positions], supervised[positions]))
    return excerpts


def _excerpt_positions(supervised: np.ndarray, length: int) -> np.ndarray:
    """A document's first `length` positions, once a long prompt has lost its middle to make room for the answer."""
    positions = np.arange(len(supervised))
    answer_start = int(supervised.argmax())
    prompt_length = max(length // 2, _NUM_OPENING_TOKENS)
    if answer_start > prompt_length:
        prompt_tail = answer_start - (prompt_length - _NUM_OPENING_TOKENS)
        positions = np.concatenate([positions[:_NUM_OPENING_TOKENS], positions[prompt_tail:]])
    return positions[:length]


def relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    """|found - wanted| / |wanted| along the last dimension.

    It is taken row by row, since the first token's huge activations would drown all others.
    """
    distance = (found.float() - wanted.float()).norm(dim=-1)
    return distance / wanted.float().norm(dim=-1).clamp(min=1e-30)


def log_loss(batch: Batch, reference: Reference) -> None:
    """Log the target's own next-token loss on the answers in `batch`, and warn if it is no language model's.

    The other checks compare two readings of the same weights. This one needs no second reading to be right.
    """
    is_scored = batch.supervised & (batch.positions > 0)
    scored = np.flatnonzero(is_scored)
    if not len(scored):
        return
    device = reference.logits.device
    logits = reference.logits[torch.from_numpy(scored - 1).to(device)]
    labels = torch.from_numpy(batch.tokens[scored]).to(device)
    report_loss(F.cross_entropy(logits.float(), labels).item(), len(scored), vocab_size=logits.shape[1])


def report_loss(loss: float, num_tokens: int, vocab_size: int) -> None:
    """Log a mean next-token loss beside that of guessing, with a warning if the two are near."""
    guessing = math.log(vocab_size)
    log.info(f"Target: next-token loss {loss:.2f} on {num_tokens} answer tokens (guessing gives {guessing:.2f}).")
    reported = TargetLoss(loss, guessing)
    _reported_losses.get([]).append(reported)
    if reported.is_near_guessing:
        log.warning(
            f"THE TARGET CANNOT PREDICT THIS DATA: its next-token loss is {loss:.2f}, and guessing gives "
            f"{guessing:.2f}. Its weights may be damaged, random or wrongly quantised, or its tokenizer another "
            "model's, and a drafter trained on it would be useless. Check that it answers sensibly in your engine."
        )


@contextmanager
def collecting_losses() -> Iterator[list[TargetLoss]]:
    """Give a list that gains each loss that is reported meanwhile, by whichever feature source is being loaded."""
    losses: list[TargetLoss] = []
    token = _reported_losses.set(losses)
    try:
        yield losses
    finally:
        _reported_losses.reset(token)


@torch.no_grad()
def check_logits(shared_weights: SharedWeights, reference: Reference) -> None:
    """The final norm and head that the drafter borrows must turn the last layer's output into the target's logits."""
    device = reference.outputs.device
    normed = shared_weights.final_norm.to(device)(reference.outputs[:, -1])
    logits = F.linear(normed, shared_weights.head.to(device)).float()
    if shared_weights.logit_transform is not None:
        logits = shared_weights.logit_transform(logits)
    error = relative_error(logits, reference.logits).mean().item()
    if not error <= _LOGIT_TOLERANCE[reference.outputs.dtype]:
        raise PreflightError("the borrowed norm and head give the target's logits", f"they differ by {error:.1%}")


def check_features(
    write_features: Callable[[Batch, Tensor], None],
    request: LoadRequest,
    reference: Reference,
    fp8_tolerances: Sequence[float] | None = None,
) -> None:
    """Features must be finite, not zero, free of other documents' influence, and near those of transformers.

    Features that are computed in FP8 need `fp8_tolerances`, the relative error that each tap may have.
    """
    batch = request.probe
    wanted = reference.outputs[:, list(request.taps)]  # [rows, taps, hidden]
    _, num_taps, hidden_size = wanted.shape
    out = wanted.new_empty(len(batch.tokens), num_taps * hidden_size)

    def compute(batch: Batch) -> Tensor:
        write_features(batch, out.fill_(torch.nan))
        return out.clone().unflatten(1, (num_taps, hidden_size))

    found = compute(batch)
    if not found.isfinite().all():
        raise PreflightError("features are finite", "some are infinite or not a number")
    found = found[: batch.num_tokens]
    if not found.any(2).any(0).all():
        raise PreflightError("features are not zero", "a tapped layer gives only zeros")
    _check_documents_stay_apart(compute, batch, found)
    _check_against_reference(request, relative_error(found, wanted), fp8_tolerances)


def rounding_tolerance(dtype: torch.dtype) -> float:
    """The relative error of features that rounding to `dtype` can explain."""
    return _TOLERANCE[dtype]


def _check_documents_stay_apart(compute: Callable[[Batch], Tensor], batch: Batch, found: Tensor) -> None:
    """Change the first document, and watch the next. Both runs round alike, so this sees even a small leak."""
    first = slice(0, batch.bounds[1])
    second = slice(batch.bounds[1], batch.bounds[2])
    tokens = batch.tokens.copy()
    tokens[first] = np.roll(tokens[first], 1)
    changed = compute(replace(batch, tokens=tokens))
    leak = relative_error(changed[second], found[second]).mean(0).max().item()
    if not leak <= _LEAK_TOLERANCE[found.dtype]:
        raise PreflightError("documents stay apart", f"changing one changes the next one's features by {leak:.1%}")


def _check_against_reference(request: LoadRequest, errors: Tensor, fp8_tolerances: Sequence[float] | None) -> None:
    """Judge the features' relative `errors` [rows, taps], tap by tap."""
    if fp8_tolerances is None:
        by_document = torch.stack([errors[start:end].mean(0) for start, end in request.probe.extents()])
        by_tap = by_document.amax(0).tolist()
        tolerances = [rounding_tolerance(request.dtype)] * len(by_tap)
    else:
        # FP8 can flip the sign of a recurrent head on a document's first tokens, so a short one proves nothing alone.
        by_tap = errors.mean(0).tolist()
        tolerances = list(fp8_tolerances)
    max_error = max(by_tap)
    log.debug(f"Preflight: features differ from those of transformers by {max_error:.2%}.")
    for tap, error, tolerance in zip(request.taps, by_tap, tolerances, strict=True):
        if not error <= tolerance:
            raise PreflightError("packed features equal plain ones", f"those of layer {tap} differ by {error:.1%}")
    if max_error > _ERROR_WORTH_A_WARNING:
        log.warning(
            f"In FP8 this target's features are {max_error:.0%} off. "
            "Unless it is served in FP8 too, use --target-precision bf16."
        )
