"""Load a target into fused layers, one layer at a time, and check them against transformers."""

from torch import nn

from draftline.target import audit
from draftline.target.fast.features import FastTarget
from draftline.target.fast.layers import FusedLayer
from draftline.target.fast.preflight import check_chain, check_layers, drift_tolerances
from draftline.target.hf.reference import run_streamed
from draftline.target.preflight import check_features, check_logits, log_loss
from draftline.target.request import LoadRequest
from draftline.target.source import Source
from draftline.target.weights import Weights


def check(source: Source) -> None:
    """Refuse a checkpoint that holds anything which the fused layers would leave out."""
    audit.check_config(source)
    _check_tensors_fit(Weights(source))


def _check_tensors_fit(weights: Weights) -> None:
    """Refuse unless the stored tensors are the model's parameters, one for one. Reads only headers."""
    source = weights.source
    unclaimed = {tensor.key for tensor in audit.list_parameters(source, audit.find_scales(source))}
    embedding_name, head_name = weights.shared_names()
    missing = []
    mismatched = []
    for name, shape in weights.expected_shapes().items():
        stored = weights.find(name)
        if stored is not None:
            unclaimed.discard(stored.key)
            if stored.shape != shape:
                mismatched.append(stored.key)
        elif not (name == "lm_head.weight" and head_name == embedding_name):
            missing.append(name)
    audit.refuse_unexpected(source, unclaimed)
    audit.refuse_missing(source, missing)
    audit.refuse_mismatched(source, mismatched)


def load(request: LoadRequest) -> FastTarget:
    """The fused layers up to the last tap, once they have passed the preflight."""
    source = request.source
    audit.check_config(source)
    weights = Weights(source)
    _check_tensors_fit(weights)
    shared_weights = weights.read_shared(request.dtype)
    fp8 = request.precision == "fp8"
    layers: list[FusedLayer] = []

    def fuse(number: int, layer: nn.Module) -> None:
        if number <= max(request.taps):
            layers.append(FusedLayer(layer, source.text, fp8))

    reference, rotary = run_streamed(weights, request.probe, request.device, request.dtype, fuse)
    target = FastTarget(shared_weights.embedding.to(request.device), rotary, layers, request.taps)

    if request.report_loss:
        log_loss(request.probe, reference)
    check_logits(shared_weights, reference)
    layer_errors = check_layers(target, request.probe, reference, request.precision)
    has_experts = any(layer.has_experts for layer in layers)
    tolerances = None
    if fp8 or has_experts:
        tolerances = drift_tolerances(target, layer_errors)
    check_features(target.write_features, request, reference, tolerances)
    if request.precision != "fp32" or has_experts:  # otherwise the comparison with transformers is sharp enough
        check_chain(target, request.probe)
    return target
