"""The settings of a drafter that an engine computes differently from us.

Such a difference never changes the generated text, only the acceptance length, so nobody would be told of it.
"""

from draftline.drafter.spec import DrafterSpec
from draftline.engine.families import LLAMA_CPP

MIXED_CAUSALITY = "causal sliding layers beside bidirectional full layers"

# The kinds of RoPE scaling that we can state in GGUF, and all of their settings.
_GGUF_ROPE_SETTINGS = {
    "linear": {"rope_type", "factor"},
    "yarn": {"rope_type", "factor", "original_max_position_embeddings"},
}


def has_mixed_causality(spec: DrafterSpec) -> bool:
    return len({pattern.causal for pattern in spec.patterns}) > 1


def differences(spec: DrafterSpec, engine: str) -> list[str]:
    """Name each setting of `spec` with which `engine` would not draft as we do, whatever the format."""
    found = []
    if spec.num_target_layers - 1 in spec.taps:
        found.append("a target_layer_ids entry for the target's last layer")
    if engine == LLAMA_CPP:
        return found + _llama_cpp_differences(spec)
    if list(spec.taps) != sorted(set(spec.taps)):
        found.append("target_layer_ids that do not ascend")
    if spec.embedding_scale != 1:
        found.append(f"input_embedding_scale = {spec.embedding_scale}")
    return found


def _llama_cpp_differences(spec: DrafterSpec) -> list[str]:
    found = []
    if has_mixed_causality(spec):  # it has one switch for all layers
        found.append(MIXED_CAUSALITY)
    if spec.attention_bias:
        found.append("attention_bias")
    if spec.rope_scaling and set(spec.rope_scaling) != _GGUF_ROPE_SETTINGS.get(spec.rope_scaling["rope_type"]):
        found.append(f"rope_scaling = {spec.rope_scaling}")
    if refusal := spec.architecture.gguf_layout(spec).refusal:
        found.append(refusal)
    return found
