"""The settings of a drafter that an engine computes differently from us.

Such a difference never changes the generated text, only the acceptance length, so nobody would be told of it.
"""

from draftline.drafter.rope_scaling import is_portable
from draftline.drafter.spec import DrafterSpec
from draftline.engine.families import LLAMA_CPP, VLLM

MIXED_CAUSALITY = "causal sliding layers beside bidirectional full layers"

# YaRN's settings that only one of transformers and vLLM 0.26 applies.
_DISPUTED_YARN_SETTINGS = ("attention_factor", "mscale_all_dim", "attn_factor", "extrapolation_factor")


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
    if engine == VLLM and _vllm_rotates_differently(spec):
        found.append(f"rope_scaling = {spec.rope_scaling}")
    return found


def _vllm_rotates_differently(spec: DrafterSpec) -> bool:
    """vLLM applies dynamic scaling at every length, and transformers only beyond the drafter's positions."""
    scaling = spec.rope_scaling
    return scaling.get("rope_type") == "dynamic" or any(scaling.get(name) for name in _DISPUTED_YARN_SETTINGS)


def _llama_cpp_differences(spec: DrafterSpec) -> list[str]:
    found = []
    if has_mixed_causality(spec):  # it has one switch for all layers
        found.append(MIXED_CAUSALITY)
    if spec.attention_bias:
        found.append("attention_bias")
    if not is_portable(spec.rope_scaling):
        found.append(f"rope_scaling = {spec.rope_scaling}")
    if refusal := spec.architecture.gguf_layout(spec).refusal:
        found.append(refusal)
    return found
