"""Read an initial checkpoint, such as the public drafter of the model that the target was fine-tuned from."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from draftline.drafter.spec import DrafterSpec, with_target_positions
from draftline.errors import InputError
from draftline.formats.reader import VOCABULARY_TENSORS, check_fit, load, read_spec, read_weights
from draftline.target.source import Source
from draftline.target.weights import Weights

_COPY_TOLERANCE = 0.01  # of a row's norm; rounding to bf16 moves it by at most 0.4%
_ROWS_PER_COMPARISON = 8192


def read_initial_spec(name: str, source: Source) -> DrafterSpec:
    """The spec with which the initial checkpoint `name` trains for the target `source`. Refuses one that cannot."""
    spec = read_spec(name)
    check_fit(spec, source)
    num_target_layers = source.text.num_hidden_layers
    portable_taps = sorted(set(spec.taps) - {num_target_layers - 1})
    for key, is_used in (
        ("attention_bias", spec.attention_bias),
        ("output_multiplier or logit_scale", spec.logit_scale != 1),
        ("final_logit_softcapping", spec.logit_cap),
        ("target_layer_ids", list(spec.taps) != portable_taps),
    ):
        if is_used:
            raise InputError(
                f"Engines disagree on what the {key} of {name} means, so draftline does not train it. "
                "Leave --init-from out."
            )
    return replace(with_target_positions(spec, source), num_target_layers=num_target_layers)


def describe_rope_change(name: str, spec: DrafterSpec) -> str | None:
    """A sentence for the user, if the initial checkpoint `name` has another RoPE scaling than the run's `spec`."""
    stored = read_spec(name).rope_scaling
    if stored == spec.rope_scaling:
        return None
    return (
        f"The initial checkpoint's RoPE scaling changes from {stored or 'none'} to {spec.rope_scaling or 'none'}, "
        "to suit the target and the engines. Its acceptance length may start lower for that."
    )


def check_borrows_vocabulary(name: str, source: Source) -> None:
    """Refuse an initial checkpoint with an embedding or a head of its own, since training uses the target's.

    A copy of the target's is accepted, and so are the rows of its head that a reduced vocabulary selects.
    """
    stored = read_weights(name, only=VOCABULARY_TENSORS)
    if "embed_tokens.weight" not in stored and "lm_head.weight" not in stored:
        return
    target = Weights(source).read_shared(torch.bfloat16)
    vocab_size = len(target.head)
    for key, table, tokens in (
        ("embed_tokens.weight", target.embedding, torch.arange(vocab_size)),
        ("lm_head.weight", target.head, _draft_vocabulary(stored, vocab_size)),
    ):
        if key in stored and not _is_copy(stored[key], table, tokens):
            raise InputError(
                f"The drafter {name} has its own {key}, which differs from that of {source.name}, and draftline "
                "trains with the target's. Leave --init-from out or, to start from the other weights all the same, "
                "remove that tensor from a copy of the drafter."
            )


def _draft_vocabulary(stored: Mapping[str, Tensor], vocab_size: int) -> Tensor:
    """The target's token for each row of a stored head: [draft vocab size]."""
    if "d2t" in stored:  # offsets
        offsets = stored["d2t"].flatten().long()
        return torch.arange(len(offsets)) + offsets
    if "t2d" in stored:  # a mask over the target's vocabulary
        return stored["t2d"].flatten().nonzero()[:, 0]
    return torch.arange(vocab_size)


def _is_copy(stored: Tensor, table: Tensor, tokens: Tensor) -> bool:
    """Whether each row of `stored` is the row of `table` [vocab size, hidden size] for its token, up to rounding."""
    if stored.shape != (len(tokens), table.shape[1]) or ((tokens < 0) | (tokens >= len(table))).any():
        return False
    for rows, row_tokens in zip(stored.split(_ROWS_PER_COMPARISON), tokens.split(_ROWS_PER_COMPARISON), strict=True):
        wanted = table[row_tokens].float()
        distances = (rows.float() - wanted).norm(dim=1)
        allowed = _COPY_TOLERANCE * wanted.norm(dim=1) + 1e-5  # rows that only pad may underflow in fp16
        if not (distances <= allowed).all():
            return False
    return True


def read_initial_weights(name: str) -> dict[str, Tensor]:
    """The fp32 weights of an initial checkpoint that has passed `check_borrows_vocabulary`, by parameter name.

    A reduced vocabulary is left behind: its head is a part of the target's, and we train on the whole.
    """
    return load(name, torch.device("cpu"), torch.float32, whole_vocabulary=True).state_dict()
