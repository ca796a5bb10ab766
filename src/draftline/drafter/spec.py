"""A drafter's shape, and how it follows from the target."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from draftline.drafter.arch import DEFAULT_ARCHITECTURE
from draftline.drafter.arch.protocol import Architecture
from draftline.drafter.rope_scaling import portable_scaling
from draftline.errors import InputError
from draftline.target.source import Source

_NUM_TAPS = 5
_EARLY_TAPS = (0, 2, 4)
_MIN_LAYERS_FOR_EARLY_TAPS = 16
NARROW_BELOW = 2048  # the hidden size under which a target gets the defaults of a small one
_MAX_KEY_HEADS = 8
_DEFAULT_POSITIONS = 32768  # for a target that states none


class AttentionPattern(NamedTuple):
    """What the queries of one layer see."""

    window: int | None  # a key at distance `window` or more is hidden; None sees the whole document
    causal: bool  # within the block


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    """All that defines a drafter's function, apart from its weights."""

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
    architecture: Architecture = DEFAULT_ARCHITECTURE
    rope_scaling: dict[str, Any] = field(default_factory=dict)  # a config's rope_parameters, less the base
    # Found in other trainers' drafters. Engines disagree on most of these, so we never train with them.
    attention_bias: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def num_drafts(self) -> int:
        """How many tokens a block proposes."""
        return self.block_size - self.architecture.first_draft_slot

    @property
    def feature_size(self) -> int:
        return len(self.taps) * self.hidden_size

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def key_size(self) -> int:
        """The width of a row's keys, and also of its values."""
        return self.num_key_heads * self.head_dim

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.query_size, self.key_size, self.key_size


def spread_taps(num_target_layers: int, count: int) -> tuple[int, ...]:
    """Spread `count` taps evenly from layer 1 to the third last, as DFlash does.

    The last layer is never tapped, because engines read it on either side of the final norm.
    """
    if num_target_layers < 5:
        return tuple(range(num_target_layers - 1))
    if count == 1:
        return (num_target_layers // 2,)
    span = num_target_layers - 4
    taps = {round(1 + index * span / (count - 1)) for index in range(count)}
    return tuple(sorted(taps))


def choose_taps(source: Source) -> tuple[int, ...]:
    """The target layers that a new drafter reads. Further early ones help, and are cheap for a narrow target."""
    if source.text.num_hidden_layers < 2:
        raise InputError(f"The target {source.name} has one layer, and its last cannot be tapped. Use a deeper one.")
    taps = spread_taps(source.text.num_hidden_layers, _NUM_TAPS)
    if source.text.hidden_size < NARROW_BELOW and source.text.num_hidden_layers >= _MIN_LAYERS_FOR_EARLY_TAPS:
        return tuple(sorted({*taps, *_EARLY_TAPS}))
    return taps


def choose_mask_token(source: Source) -> int:
    """Pick a row of the embedding table that means as little as possible, and that never ends an answer.

    Engines index the table with it, and llama.cpp its vocabulary, so a token that the tokenizer knows comes first.
    """
    tokenizer = source.tokenizer
    vocab_size = source.text.vocab_size
    template = str(tokenizer.chat_template or "")
    candidates = []
    if tokenizer.mask_token_id is not None:
        candidates.append(tokenizer.mask_token_id)
    for token, entry in sorted(tokenizer.added_tokens_decoder.items(), reverse=True):
        if entry.content not in template and "endoftext" not in entry.content:
            candidates.append(token)
    candidates.extend(reversed(range(vocab_size)))
    taken = {*source.stop_tokens, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    return next(token for token in candidates if token < vocab_size and token not in taken)


def design(source: Source, patterns: tuple[AttentionPattern, ...], block_size: int) -> DrafterSpec:
    """The plain backbone of a new drafter for the target `source`."""
    text = source.text
    head_dim = _head_dim(text.hidden_size)
    # A power of two, so that an engine can shard the drafter as it shards the target.
    num_heads = 1 << max(1, (text.hidden_size // head_dim).bit_length() - 1)
    return DrafterSpec(
        hidden_size=text.hidden_size,
        intermediate_size=_intermediate_size(text),
        num_heads=num_heads,
        num_key_heads=min(_MAX_KEY_HEADS, num_heads // 2),
        head_dim=head_dim,
        vocab_size=text.vocab_size,
        patterns=patterns,
        block_size=block_size,
        taps=choose_taps(source),
        num_target_layers=text.num_hidden_layers,
        mask_token=choose_mask_token(source),
        rope_theta=float(_rope_settings(text).get("rope_theta", 1e6)),
        rope_scaling=_rope_scaling(text),
        max_positions=_max_positions(text),
        norm_eps=getattr(text, "rms_norm_eps", 1e-6),
    )


def with_target_positions(spec: DrafterSpec, source: Source) -> DrafterSpec:
    """An initial checkpoint's `spec`, made to reach as far as the target `source`: vLLM drafts no further than that.

    It takes the target's RoPE scaling, and keeps its own if the target has none. Its RoPE base stays.
    """
    own_scaling = portable_scaling(spec.rope_scaling, spec.max_positions)
    return replace(
        spec,
        rope_scaling=_rope_scaling(source.text) or own_scaling,
        max_positions=max(spec.max_positions, _max_positions(source.text)),
    )


def _head_dim(hidden_size: int) -> int:
    if hidden_size >= 2048:
        return 128
    if hidden_size >= 128:
        return 64
    return 16


def _intermediate_size(text: Any) -> int:
    """The target's MLP width if it is that of a usual dense model, and otherwise three times the hidden size."""
    width = getattr(text, "intermediate_size", None)
    if isinstance(width, int) and 2 * text.hidden_size <= width <= 8 * text.hidden_size:
        return width
    return 3 * text.hidden_size


def _rope_settings(text: Any) -> dict[str, Any]:
    """Those of the target's full layers. A drafter takes only the base and the scaling, as it rotates whole heads."""
    rope = getattr(text, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _rope_scaling(text: Any) -> dict[str, Any]:
    return portable_scaling(_rope_settings(text), _max_positions(text))


def _max_positions(text: Any) -> int:
    return getattr(text, "max_position_embeddings", None) or _DEFAULT_POSITIONS
