"""Load a target into fused layers, one layer at a time, and check them against transformers."""

from torch import nn

from draftline.target.audit import check_config, check_tensors_fit
from draftline.target.fast.features import FastTarget
from draftline.target.fast.layers import FusedLayer
from draftline.target.fast.preflight import check_chain, check_layers, fp8_tolerances
from draftline.target.hf.reference import run_streamed
from draftline.target.preflight import check_features, check_logits, log_loss
from draftline.target.request import LoadRequest
from draftline.target.source import Source
from draftline.target.weights import Weights


def check(source: Source) -> None:
    """Refuse a checkpoint that holds anything which the fused layers would leave out."""
    check_config(source)
    check_tensors_fit(Weights(source))


def load(request: LoadRequest) -> FastTarget:
    """The fused layers up to the last tap, once they have passed the preflight."""
    source = request.source
    check_config(source)
    weights = Weights(source)
    check_tensors_fit(weights)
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
    tolerances = None
    if fp8:
        tolerances = fp8_tolerances(target, layer_errors)
    check_features(target.write_features, request, reference, tolerances)
    if request.precision != "fp32":  # in which the comparison with transformers is sharp enough
        check_chain(target, request.probe)
    return target
