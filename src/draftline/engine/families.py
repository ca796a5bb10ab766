"""Which engines can draft for which family of targets.

An engine's implementation of the target must hand out its inner layers. Otherwise it fails with a drafter, though it
serves that model alone. The table is from the sources of vLLM 0.26 and 0.35, SGLang 1.0 and llama.cpp f5e6915c2.
"""

from typing import NamedTuple

VLLM = "vLLM"
SGLANG = "SGLang"
LLAMA_CPP = "llama.cpp"
ENGINES = (VLLM, SGLANG, LLAMA_CPP)


class _Support(NamedTuple):
    """One row of the table."""

    model_types: str  # `model_type` in config.json, separated by spaces
    engines: tuple[str, ...]
    needs_newer_vllm: bool = False  # 0.35 has it, and 0.26 does not


_TABLE = (
    _Support("llama mistral qwen3 qwen3_moe qwen3_next gpt_oss gemma4 gemma4_text nemotron_h", ENGINES),
    _Support("qwen3_5 qwen3_5_moe", ENGINES),
    _Support("qwen3_5_text qwen3_5_moe_text", ENGINES, needs_newer_vllm=True),
    _Support("phi3 deepseek_v2 deepseek_v3", (VLLM, SGLANG)),
    _Support("qwen2 smollm3 mistral3 llama4", (VLLM,)),
    _Support("qwen2_moe olmo3", (VLLM,), needs_newer_vllm=True),
    _Support("granite", (VLLM, LLAMA_CPP), needs_newer_vllm=True),
    _Support("mixtral", (LLAMA_CPP,)),
    _Support("glm4_moe_lite", (SGLANG,)),
    _Support("gemma2 gemma3 gemma3_text glm4_moe", ()),
)


def drafting_engines(model_type: str) -> tuple[str, ...]:
    """The engines that can draft for this family. An unknown family gets all, with `serving_warning`'s caveat."""
    support = _look_up(model_type)
    if support is None:
        return ENGINES
    return support.engines


def needs_newer_vllm(model_type: str) -> bool:
    """Whether vLLM can draft for this family, but not yet in 0.26."""
    support = _look_up(model_type)
    return support is not None and support.needs_newer_vllm


def serving_warning(model_type: str) -> str | None:
    """What to know before training a drafter for this family. None if every engine can serve it."""
    support = _look_up(model_type)
    if support is None:
        return (
            f"It is unknown whether vLLM, SGLang or llama.cpp can serve a drafter for a {model_type} target. "
            "Try one from a short run before you spend on a long one."
        )
    if not support.engines:
        return f"None of vLLM, SGLang and llama.cpp can serve a drafter for a {model_type} target."
    sentences = []
    if support.engines != ENGINES:
        sentences.append(f"Only {' and '.join(support.engines)} can serve a drafter for a {model_type} target.")
    if support.needs_newer_vllm:
        sentences.append(f"vLLM 0.35 can draft for {model_type}, and 0.26 cannot.")
    return " ".join(sentences) or None


def _look_up(model_type: str) -> _Support | None:
    for support in _TABLE:
        if model_type in support.model_types.split():
            return support
    return None
