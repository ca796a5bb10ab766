"""Load a target as a transformers model, and check the features that are read from it."""

from draftline.target.hf.features import TransformersTarget
from draftline.target.hf.model import load_model
from draftline.target.hf.reference import run_alone
from draftline.target.preflight import check_features, check_logits, log_loss
from draftline.target.request import LoadRequest
from draftline.target.weights import Weights


def load(request: LoadRequest) -> TransformersTarget:
    """The model up to the last tap, once it has passed the preflight."""
    model = load_model(request.source, request.device, request.dtype)
    reference = run_alone(model, request.probe, request.device)
    target = TransformersTarget(model, request.taps)
    del model  # frees the head

    if request.report_loss:
        log_loss(request.probe, reference)
    check_logits(Weights(request.source).read_shared(request.dtype), reference)
    check_features(target.write_features, request, reference)
    return target
