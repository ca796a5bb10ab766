"""A drafter's shape, and how it follows from the target."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from draftline.errors import InputError
from draftline.target.source import Source

_NUM_TAPS = 5


class AttentionPattern(NamedTuple):
    """What the queries of one layer see."""

    window: int | None  # a key at distance `window` or more is hidden; None sees the whole document
    causal: bool  # within the block


class Dflash2(NamedTuple):
    """The sizes of DFlash2's additions, named as in a drafter's config."""

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_key_heads: int
    head_dim: int
    vocab_size: int
    patterns: tuple[AttentionPattern, ...]  # one for each layer
    block_size: int
    taps: tuple[int, ...]  # zero-based target layers whose outputs are the features
    num_target_layers: int
    mask_token: int
    rope_theta: float
    max_positions: int
    norm_eps: float = 1e-6
    dflash2: Dflash2 | None = None
    # Found in other trainers' drafters. Engines disagree on most of these, so we never train with them.
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    attention_bias: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def feature_size(self) -> int:
        return len(self.taps) * self.hidden_size

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.num_heads * self.head_dim, self.num_key_heads * self.head_dim, self.num_key_heads * self.head_dim


def spread_taps(num_target_layers: int, count: int) -> tuple[int, ...]:
    """Evenly from layer 1 to the third last. Never the last, which engines read on either side of the final norm."""
    if num_target_layers < 5:
        return tuple(range(num_target_layers - 1))
    if count == 1:
        return (num_target_layers // 2,)
    return tuple(sorted({round(1 + index * (num_target_layers - 4) / (count - 1)) for index in range(count)}))


def choose_taps(source: Source) -> tuple[int, ...]:
    if source.text.num_hidden_layers < 2:
        raise InputError(f"The target {source.name} has one layer, and its last cannot be tapped. Use a deeper one.")
    return spread_taps(source.text.num_hidden_layers, _NUM_TAPS)


def choose_mask_token(source: Source) -> int:
    """A row of the embedding table that means as little as possible, and that never ends an answer.

    Engines index the table with it, and llama.cpp its vocabulary, so a token that the tokenizer knows comes first.
    """
    tokenizer, vocab_size = source.tokenizer, source.text.vocab_size
    template = str(tokenizer.chat_template or "")
    added = sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
    unused = [token for token, entry in added if entry.content not in template and "endoftext" not in entry.content]
    taken = {*source.stop_tokens, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    candidates = (tokenizer.mask_token_id, *unused, *range(vocab_size - 1, -1, -1))
    return next(token for token in candidates if token is not None and token < vocab_size and token not in taken)


def design(source: Source, patterns: tuple[AttentionPattern, ...], block_size: int) -> DrafterSpec:
    """Head counts are powers of two, so that an engine can shard the drafter as it shards the target."""
    text = source.text
    hidden_size = text.hidden_size
    head_dim = 128 if hidden_size >= 2048 else 64 if hidden_size >= 128 else 16
    num_heads = 1 << max(1, (hidden_size // head_dim).bit_length() - 1)
    width = getattr(text, "intermediate_size", None)
    is_dense_width = isinstance(width, int) and 2 * hidden_size <= width <= 8 * hidden_size
    return DrafterSpec(
        hidden_size=hidden_size,
        intermediate_size=text.intermediate_size if is_dense_width else 3 * hidden_size,
        num_heads=num_heads,
        num_key_heads=min(8, num_heads // 2),
        head_dim=head_dim,
        vocab_size=text.vocab_size,
        patterns=patterns,
        block_size=block_size,
        taps=choose_taps(source),
        num_target_layers=text.num_hidden_layers,
        mask_token=choose_mask_token(source),
        rope_theta=_rope_theta(text),
        max_positions=getattr(text, "max_position_embeddings", None) or 32768,
        norm_eps=getattr(text, "rms_norm_eps", 1e-6),
    )


def _rope_theta(text: Any) -> float:
    """The base alone: a drafter rotates whole heads, whatever share of them its target rotates."""
    rope = getattr(text, "rope_parameters", None) or {}
    return float(rope.get("full_attention", rope).get("rope_theta", 1e6))
