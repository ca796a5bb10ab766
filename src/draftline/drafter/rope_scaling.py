"""The RoPE scaling that a drafter is trained with, which stretches its positions as far as its target's.

It is limited to what transformers, vLLM and llama.cpp all compute alike. A drafter has its own queries and keys, so it
loses nothing by leaving out a finer setting of its target's, as long as it is served as it was trained.
"""

from collections.abc import Mapping
from typing import Any

ORIGINAL_POSITIONS = "original_max_position_embeddings"

# Each kind's settings. Of YaRN's others, vLLM ignores attention_factor and mscale, and llama.cpp beta_* and truncate.
_PORTABLE_SETTINGS = {
    "linear": ("factor",),
    "yarn": ("factor", ORIGINAL_POSITIONS),
    "llama3": ("factor", ORIGINAL_POSITIONS, "low_freq_factor", "high_freq_factor"),
}


def portable_scaling(rope: Mapping[str, Any], max_positions: int) -> dict[str, Any]:
    """The part of a config's RoPE settings that every engine applies, with transformers' defaults written out.

    It is empty for plain RoPE, for dynamic scaling, which begins only beyond `max_positions`, and for LongRoPE, whose
    factors were searched for another model's heads.
    """
    rope_type = rope.get("rope_type", "default")
    if rope_type not in _PORTABLE_SETTINGS:
        return {}
    complete = dict(rope)
    complete[ORIGINAL_POSITIONS] = int(rope.get(ORIGINAL_POSITIONS) or max_positions)
    complete["factor"] = float(rope.get("factor") or max_positions / complete[ORIGINAL_POSITIONS])
    settings = {name: complete[name] for name in _PORTABLE_SETTINGS[rope_type]}
    return {"rope_type": rope_type, **settings}


def is_portable(scaling: Mapping[str, Any]) -> bool:
    """Whether `scaling` is plain RoPE, or has exactly the settings that `portable_scaling` gives its kind."""
    if not scaling:
        return True
    settings = _PORTABLE_SETTINGS.get(scaling["rope_type"])
    return settings is not None and set(scaling) == {"rope_type", *settings}
