"""Describe a target's adapter for an engine, with whatever in it vLLM would refuse or pass over in silence."""

import re

from draftline.engine.lora import VLLM_RANKS, ServedAdapter
from draftline.system.hub import ADAPTER_WEIGHTS, repeatable_name
from draftline.target.adapter import Adapter
from draftline.target.shards import DECODER_PREFIXES, is_unused
from draftline.target.source import Source

_PEFT_PREFIX = "base_model.model."
_LINEAR_FACTOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_EMBEDDING_OR_HEAD = re.compile(r"lora_embedding_|(?:^|\.)(?:lm_head|embed_out)\.")
_ROUTED = re.compile(r"\.experts\.|\.router(?:\.|$)|\.gate$")
_WRAPPER_PREFIXES = ("model.language_model.", "language_model.model.")
_WRAPPERS_THAT_TAKE_PLAIN_NAMES = ("gemma4", "mistral3")


def describe_served_adapter(source: Source) -> ServedAdapter | None:
    """The target's adapter, if it has one. Weights that are not on this machine are neither fetched nor judged."""
    adapter = source.adapter
    if adapter is None:
        return None
    keys = []
    if (adapter.folder / ADAPTER_WEIGHTS).is_file():
        keys = [key.removeprefix(_PEFT_PREFIX) for key in sorted(adapter.tensors)]
    modules = [factor["module"] for key in keys if (factor := _LINEAR_FACTOR.fullmatch(key))]
    has_tokenizer = any((adapter.folder / name).is_file() for name in _TOKENIZER_FILES)
    template_file = adapter.folder / "chat_template.jinja"
    chat_template = None
    if template_file.is_file() and not has_tokenizer:
        chat_template = str(template_file.absolute())
    return ServedAdapter(
        name=repeatable_name(adapter.name),
        rank=adapter.rank,
        modules=_list_language_layers(modules),
        has_tokenizer=has_tokenizer,
        chat_template=chat_template,
        obstacle=_obstacle_in_settings(adapter) or _obstacle_in_keys(keys) or _obstacle_in_modules(source, modules),
    )


def _is_outside_language_model(module: str) -> bool:
    return is_unused(f"{module}.", None)


def _last_part(module: str) -> str:
    return module.rpartition(".")[2]


def _list_language_layers(modules: list[str]) -> tuple[str, ...]:
    """The kinds of layer that are adapted in the language model, such as q_proj."""
    return tuple(sorted({_last_part(module) for module in modules if not _is_outside_language_model(module)}))


def _obstacle_in_settings(adapter: Adapter) -> str | None:
    settings = adapter.settings
    if settings.get("modules_to_save"):
        return "has modules_to_save, which vLLM refuses"
    if settings.get("bias", "none") != "none":
        return "has trained biases, which vLLM refuses"
    for key in ("rank_pattern", "alpha_pattern"):
        if settings.get(key):
            return f"sets {key}, which vLLM ignores"
    if adapter.rank > max(VLLM_RANKS):
        return f"has rank {adapter.rank}, and vLLM takes at most {max(VLLM_RANKS)}"
    return None


def _obstacle_in_keys(keys: list[str]) -> str | None:
    for key in keys:
        if _EMBEDDING_OR_HEAD.search(key):
            return "changes the embedding or the head, which vLLM cannot lend to a drafter unless it is merged"
        if not _LINEAR_FACTOR.fullmatch(key):
            return f"stores the whole tensor {key}, which vLLM does not load"
    return None


def _obstacle_in_modules(source: Source, modules: list[str]) -> str | None:
    language_layers = _list_language_layers(modules)
    for module in modules:
        if _is_outside_language_model(module):
            if _last_part(module) not in language_layers:  # vLLM checks no more of a name than this
                return f"has LoRA on {module}, which vLLM refuses when it loads only the language model"
        elif _ROUTED.search(module):
            return "has LoRA on routed experts or their router, which vLLM applies only in some layouts"
        elif _last_part(module) == "kv_b_proj":
            return "has LoRA on kv_b_proj, whose weight vLLM folds into attention without it"
        elif not _is_named_as_in_vllm(source, module):
            return f"names its layers for another model class ({module}), so vLLM would not find them"
    return None


def _is_named_as_in_vllm(source: Source, module: str) -> bool:
    """Whether vLLM finds the module. An adapter may have been trained on a wrapper's language model alone."""
    prefix, separator, _ = module.partition("layers.")
    if not separator or prefix not in DECODER_PREFIXES:
        return True  # a family's own naming, which vLLM follows
    if getattr(source.config, "vision_config", None) is None:
        return prefix == "model."
    if prefix == "model.":
        return source.config.model_type in _WRAPPERS_THAT_TAKE_PLAIN_NAMES
    return prefix in _WRAPPER_PREFIXES
