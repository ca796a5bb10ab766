"""The way to a target's features: the tuned path or the general one, checked before it is handed out."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from draftline.data.schedule import Batch
from draftline.errors import InputError
from draftline.kernels.delta import fla_kernel
from draftline.kernels.rows import FP8_ALIGNMENT
from draftline.system.hardware import DTYPES
from draftline.system.progress import log
from draftline.target.fast.features import FastTarget, has_fast_path
from draftline.target.fast.layers import FusedLayer
from draftline.target.hf.features import TransformersTarget
from draftline.target.hf.model import load_model
from draftline.target.hf.reference import run_alone, run_streamed
from draftline.target.preflight import check_features, check_layers, check_logits, log_loss
from draftline.target.source import Source
from draftline.target.weights import Weights, skeleton


class FeatureSource(Protocol):
    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""


def takes_fast_path(source: Source) -> bool:
    return source.quantisation in (None, "fp8") and has_fast_path(source.text)


def can_run_in_fp8(source: Source) -> bool:
    text = source.text
    return takes_fast_path(source) and not (text.hidden_size % FP8_ALIGNMENT or text.intermediate_size % FP8_ALIGNMENT)


def check_servable(source: Source, on_gpu: bool) -> None:
    """Refuse a target whose drafter engines could not serve, and warn of what is only slow or only partly served."""
    model, kind = skeleton(source), source.text.model_type
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if getattr(head, "bias", None) is not None or head.weight.shape != (
        source.text.vocab_size,
        source.text.hidden_size,
    ):
        raise InputError(
            f"The head of {source.name} ({kind}) has a bias or another width than its layers, and engines lend a "
            "drafter a plain matrix. Use another target."
        )
    if embedding.weight.shape[1] != source.text.hidden_size or kind.startswith("gemma3n"):
        raise InputError(
            f"{source.name} ({kind}) has no single residual stream as wide as its embedding, which a drafter needs. "
            "Use another target."
        )
    if kind.startswith("gemma4"):
        log.warning(
            "SGLang scales a Gemma 4 drafter's embeddings, unlike vLLM and llama.cpp. Serve it with one of those."
        )
    if on_gpu and "linear_attention" in (getattr(source.text, "layer_types", None) or ()) and not fla_kernel():
        log.warning("This target is several times faster with fla's kernels: pip install fla-core einops")


def load_target(
    source: Source, taps: Sequence[int], device: torch.device, precision: str, probe: Batch, report_loss: bool = False
) -> FeatureSource:
    """`probe` holds the documents that the preflight runs on."""
    weights, dtype = Weights(source), DTYPES[precision]
    shared_weights = weights.read_shared(dtype)
    target: FeatureSource
    if takes_fast_path(source):
        layers: list[FusedLayer] = []

        def keep(number: int, layer: nn.Module) -> None:
            if number <= max(taps):
                layers.append(FusedLayer(layer, source.text, precision == "fp8"))

        reference, rotary = run_streamed(weights, probe, device, dtype, keep)
        check_logits(shared_weights, reference)
        target = FastTarget(shared_weights.embedding.to(device), rotary, layers, taps)
        check_layers(target, probe, reference, precision)
    else:
        model = load_model(source, device, dtype)
        reference = run_alone(model, probe, device)
        target = TransformersTarget(model, taps)
        del model
        check_logits(shared_weights, reference)
    check_features(target.write_features, probe, taps, reference, precision)
    if report_loss:
        log_loss(probe, reference)
    return target
