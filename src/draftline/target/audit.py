"""Refuse a checkpoint that holds a tensor or a config key which would change the function and not be applied.

The preflight cannot find these: it compares two readings of the same checkpoint, and both would leave them out.
"""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from draftline.errors import InputError
from draftline.system.hub import MERGE_ADAPTER
from draftline.target.fast.families import FAMILIES
from draftline.target.quantisation import FLOAT_DTYPES, FP8_DTYPES, USE_PLAIN_OR_FP8, Scale, find_scale
from draftline.target.shards import StoredTensor, is_unused
from draftline.target.source import Source
from draftline.target.weights import Weights


def check_config(source: Source) -> None:
    """Refuse config keys that neither transformers' model of this family nor our fused layers read."""
    text = source.text
    family = FAMILIES.get(text.model_type)
    if family is None:
        return
    ignored = family.ignored_settings(text)
    if ignored:
        listed = ", ".join(f"{key} = {value}" for key, value in ignored.items())
        raise InputError(
            f"The config of {source.name} has {listed}, which a {text.model_type} model does not apply here, though "
            "an engine may. If the model needs it, give config.json the model_type that has it; if not, remove it."
        )


def needs_transformers_quantiser(source: Source) -> bool:
    """Whether the weights are quantised in a way that transformers knows and we do not."""
    method = source.quantisation_config.get("quant_method")
    if source.quantisation is None:
        return False
    if source.quantisation == "fp8":  # DeepSeek V4 declares this, and packs its experts into 4 bits
        has_packed_experts = any(".experts." in key and tensor.dtype == "I8" for key, tensor in source.tensors.items())
        return method == "fp8" and has_packed_experts
    return _has_quantiser(source)


def _has_quantiser(source: Source) -> bool:
    method = source.quantisation_config.get("quant_method")
    return method in AUTO_QUANTIZER_MAPPING or method == "bitsandbytes"


def why_unreadable(source: Source) -> str | None:
    """Why the scheme that the config names cannot be read here, or None. In words that follow the target's name."""
    if source.quantisation in (None, "fp8"):
        return None
    scheme = f"is quantised by {source.quantisation}"
    if source.adapter is not None:
        return f"{scheme}, into which its adapter cannot be merged"
    if not _has_quantiser(source):
        return f"{scheme}, which neither draftline nor transformers can read"
    try:
        quantiser = AutoHfQuantizer.from_config(quantiser_settings(source), pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # each quantiser's package fails in its own way
        return cannot_load(source, error)
    return None


def quantiser_settings(source: Source) -> dict[str, Any]:
    """The quantisation config for transformers. Its FP8 and MXFP4 layers would fetch kernels from the network."""
    settings = dict(source.quantisation_config)
    if is_dequantised_on_loading(source):
        settings["dequantize"] = True
    return settings


def is_dequantised_on_loading(source: Source) -> bool:
    """Whether the transformers model holds the checkpoint's quantised weights at full width."""
    return source.quantisation in ("fp8", "mxfp4")


def cannot_load(source: Source, error: Exception) -> str:
    """What `why_unreadable` says when transformers' quantiser has failed."""
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"is quantised by {source.quantisation}, which transformers cannot load here: {cause}"


def find_scales(source: Source) -> dict[str, Scale]:
    """The scale of each FP8 weight, by the weight's stored key. Refuses whatever else is quantised."""
    settings = source.quantisation_config
    used = {key: tensor for key, tensor in sorted(source.tensors.items()) if not _is_unused(source, key)}
    scales = {}
    for key, tensor in used.items():
        if key.endswith(".weight") or tensor.dtype in FP8_DTYPES:
            scale = find_scale(tensor, used, settings)
            if scale is not None:
                scales[key] = scale

    # Such as weight_scale_2. transformers' patterns for merging experts could take these for the weight itself.
    companions = [key for key in used if ".weight_" in key and key.partition(".weight_")[0] + ".weight" in used]
    applied = {scale.stored.key for scale in scales.values()}
    refuse_unexpected(source, set(companions) - applied)

    is_plain = all(tensor.dtype in FLOAT_DTYPES for tensor in used.values())
    if source.quantisation not in (None, "fp8") and not is_plain:
        raise InputError(
            f"The target {source.name} is quantised by {source.quantisation}, which neither draftline nor "
            f"transformers can read. {USE_PLAIN_OR_FP8}"
        )
    return scales


def list_parameters(source: Source, scales: dict[str, Scale]) -> list[StoredTensor]:
    """The stored tensors but for the weights' `scales` and their zero points, which `find_scales` found to be 0."""
    left_out = {scale.stored.key for scale in scales.values()}
    left_out |= {f"{key}_zero_point" for key in source.tensors}
    return [tensor for key, tensor in source.tensors.items() if key not in left_out]


def check_tensors_fit(weights: Weights) -> None:
    """Refuse unless the stored tensors are the model's parameters, one for one. Reads only headers."""
    source = weights.source
    unclaimed = {tensor.key for tensor in list_parameters(source, find_scales(source))}
    embedding_name, head_name = weights.shared_names()
    missing = []
    mismatched = []
    for name, parameter in weights.model.state_dict().items():
        stored = weights.find(name)
        if stored is not None:
            unclaimed.discard(stored.key)
            if stored.shape != parameter.shape:
                mismatched.append(stored.key)
        elif not (name == "lm_head.weight" and head_name == embedding_name):
            missing.append(name)
    refuse_unexpected(source, unclaimed)
    refuse_missing(source, missing)
    refuse_mismatched(source, mismatched)


def refuse_unexpected(source: Source, keys: Iterable[str]) -> None:
    """Refuse stored tensors that the model has no place for, unless they are known to have no effect."""
    unexpected = sorted(key for key in keys if not _is_unused(source, key) and not _is_zero_offset(source, key))
    if not unexpected:
        return
    remedy = "Check that config.json belongs to these weights. If they are quantised, give the bf16 or FP8 ones."
    if any("lora_" in key for key in unexpected):
        remedy = f"They hold a LoRA adapter. {MERGE_ADAPTER}"
    raise InputError(
        f"The target {source.name} stores tensors that its {source.text.model_type} model would ignore: "
        f"{_list_some(unexpected)}. {remedy}"
    )


def refuse_missing(source: Source, names: Iterable[str]) -> None:
    """Refuse a checkpoint that lacks some of the language model's parameters."""
    missing = sorted(name for name in names if not _is_unused(source, name))
    if missing:
        raise InputError(
            f"The target {source.name} lacks weights: {_list_some(missing)}. Check that its download is whole."
        )


def refuse_mismatched(source: Source, names: Iterable[str]) -> None:
    """Refuse a checkpoint whose tensors have other shapes than the model's parameters."""
    mismatched = sorted(names)
    if mismatched:
        raise InputError(
            f"The target {source.name} has weights of other shapes than its config gives: {_list_some(mismatched)}. "
            "Check that config.json belongs to these weights."
        )


def _is_unused(source: Source, key: str) -> bool:
    return is_unused(key, getattr(source.text, "num_hidden_layers", None))


def _is_zero_offset(source: Source, key: str) -> bool:
    """Whether a tensor is a bias or a zero point that holds only zeros, as some quantisers write."""
    if key not in source.tensors or not key.endswith((".bias", ".weight_zero_point")):
        return False
    return not source.tensors[key].read().float().any()


def _list_some(names: list[str]) -> str:
    listed = ", ".join(names[:3])
    if len(names) > 3:
        listed += f" and {len(names) - 3} more"
    return listed
