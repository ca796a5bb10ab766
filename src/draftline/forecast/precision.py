"""Number formats and the attention kernel: what the device and the models allow, and the defaults."""

from dataclasses import replace

from draftline.config import TrainConfig
from draftline.errors import InputError
from draftline.kernels.backend import DEVICES
from draftline.kernels.rows import FP8_ALIGNMENT
from draftline.system.gpus import DeviceSpec
from draftline.target.features import can_run_in_fp8
from draftline.target.source import Source


def with_hardware_defaults(config: TrainConfig, source: Source, card: DeviceSpec) -> TrainConfig:
    has_fp8, has_triton = "fp8" in card.tflops, ("cuda" if card.is_gpu else "cpu") in DEVICES
    precision = config.precision or ("bf16" if card.is_gpu and "bf16" in card.tflops else "fp32")
    stays_fp8 = source.quantisation == "fp8" and has_fp8 and can_run_in_fp8(source)
    target_precision = config.target_precision or ("fp32" if precision == "fp32" else "fp8" if stays_fp8 else "bf16")
    attention = config.attention or ("triton" if has_triton and not config.eager else "sdpa")

    for name, value in (("--precision", precision), ("--target-precision", target_precision)):
        if value == "fp8" and not has_fp8:
            raise InputError(f"{name} fp8 needs a GPU with FP8 (Ada, Hopper or later), not {card.name}. Use bf16.")
        if value not in card.tflops:
            raise InputError(f"{name} {value} needs an Ampere or later GPU, not {card.name}. Use fp32.")
    if target_precision == "fp8" and not can_run_in_fp8(source):
        raise InputError(
            f"--target-precision fp8 is for dense Llama, Qwen3 and Qwen3.5 models of the usual make, and {source.name} "
            f"({source.text.model_type}) is not one. Use bf16."
        )
    if precision == "fp8" and config.eager:
        raise InputError("--eager is the plain reference, which has no FP8. Leave it out, or use --precision bf16.")
    sizes = source.text.hidden_size, getattr(source.text, "intermediate_size", None)
    if precision == "fp8" and any(isinstance(size, int) and size % FP8_ALIGNMENT for size in sizes):
        raise InputError(f"--precision fp8 needs widths that are multiples of {FP8_ALIGNMENT}, not {sizes}. Use bf16.")
    if attention != "sdpa" and not has_triton:
        raise InputError(f"--attention {attention} needs a GPU and Triton. Use sdpa.")
    return replace(config, precision=precision, target_precision=target_precision, attention=attention)
