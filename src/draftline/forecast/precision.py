"""Precisions and the attention kernel: their defaults, and what the device and the target allow."""

from dataclasses import replace

from draftline.config import TrainConfig
from draftline.errors import InputError
from draftline.kernels.backend import DEVICES
from draftline.kernels.rows import FP8_ALIGNMENT
from draftline.system.gpus import DeviceSpec
from draftline.target.features import can_run_in_fp8
from draftline.target.source import Source


def with_hardware_defaults(config: TrainConfig, source: Source, device: DeviceSpec) -> TrainConfig:
    """Fill in `precision`, `target_precision` and `attention`, and refuse a choice that cannot run."""
    if config.precision is None:
        has_fast_bf16 = device.is_gpu and "bf16" in device.tflops
        config = replace(config, precision="bf16" if has_fast_bf16 else "fp32")
    if config.target_precision is None:
        config = _with_default_target_precision(config, source, device)
    if config.attention is None:
        uses_triton = _has_triton(device) and not config.eager
        config = replace(config, attention="triton" if uses_triton else "sdpa")

    _check_device_has("--precision", str(config.precision), device)
    _check_device_has("--target-precision", str(config.target_precision), device)
    if config.target_precision == "fp8" and not _has_fp8(config, source):
        if source.adapter is not None and source.quantisation == "fp8":
            raise InputError(
                f"--target-precision fp8 would round the adapter {source.adapter.name} away, since {source.name} is "
                "in FP8 already. Use bf16."
            )
        raise InputError(
            f"--target-precision fp8 is for Llama, Mistral, Qwen2.5, Qwen3 and Qwen3.5 models of the usual make, and "
            f"{source.name} ({source.text.model_type}) is not one. Use bf16."
        )
    if config.precision == "fp8":
        _check_fp8_drafter(config, source)
    if config.attention != "sdpa" and not _has_triton(device):
        raise InputError(f"--attention {config.attention} needs a GPU and Triton. Use sdpa.")
    return config


def _with_default_target_precision(config: TrainConfig, source: Source, device: DeviceSpec) -> TrainConfig:
    if config.precision == "fp32":
        return replace(config, target_precision="fp32")
    if source.quantisation == "fp8" and "fp8" in device.tflops and _has_fp8(config, source):
        return replace(config, target_precision="fp8")
    return replace(config, target_precision="bf16")


def _has_fp8(config: TrainConfig, source: Source) -> bool:
    """Whether the feature source can run this target's matmuls in FP8. vLLM keeps another scheme as it is."""
    if config.features == "vllm":
        return source.quantisation in (None, "fp8")
    return can_run_in_fp8(source)


def _has_triton(device: DeviceSpec) -> bool:
    device_type = "cuda" if device.is_gpu else "cpu"
    return device_type in DEVICES


def _check_device_has(flag: str, precision: str, device: DeviceSpec) -> None:
    if precision in device.tflops:
        return
    if precision == "fp8":
        raise InputError(f"{flag} fp8 needs a GPU with FP8 (Ada, Hopper or later), not {device.name}. Use bf16.")
    raise InputError(f"{flag} {precision} needs an Ampere or later GPU, not {device.name}. Use fp32.")


def _check_fp8_drafter(config: TrainConfig, source: Source) -> None:
    if config.eager:
        raise InputError("--eager is the plain reference, which has no FP8. Leave it out, or use --precision bf16.")
    widths = (source.text.hidden_size, getattr(source.text, "intermediate_size", None))
    if any(isinstance(width, int) and width % FP8_ALIGNMENT for width in widths):
        raise InputError(f"--precision fp8 needs widths that are multiples of {FP8_ALIGNMENT}, not {widths}. Use bf16.")
