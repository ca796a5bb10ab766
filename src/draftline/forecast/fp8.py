"""What a run in bf16 would save in FP8, where its GPU and its target allow that."""

from dataclasses import replace

from draftline.config import flag
from draftline.errors import InputError
from draftline.forecast.engines import make_estimator
from draftline.forecast.estimate import Estimate, Estimator, recommend
from draftline.forecast.precision import with_hardware_defaults
from draftline.forecast.result import Fp8Saving

# The options to set to fp8, fewest first.
_CHOICES = (("target_precision",), ("precision",), ("precision", "target_precision"))
_MIN_SAVING = 0.1  # of the time, for a choice to be worth naming over the one before it


def forecast_fp8_saving(estimator: Estimator, planned: Estimate) -> Fp8Saving | None:
    """The flags that save most of the time of features and training, on as many GPUs as `planned`."""
    cluster = estimator.cluster._replace(num_devices=planned.layout.size)
    saving = None
    best_rate = planned.batches_per_second
    for names in _CHOICES:
        if any(getattr(estimator.config, name) != "bf16" for name in names):
            continue
        try:
            config = replace(estimator.config, **dict.fromkeys(names, "fp8"))  # type: ignore[arg-type]
            config = with_hardware_defaults(config, estimator.source, cluster.device)
        except InputError:
            continue
        spec = estimator.shape.spec
        in_fp8 = make_estimator(config, estimator.source, estimator.recipe, spec, cluster, estimator.batches)
        best = recommend(in_fp8.candidates())
        if best and (1 - _MIN_SAVING) * best.batches_per_second > best_rate:
            best_rate = best.batches_per_second
            options = [f"{flag(name)} fp8" for name in names]
            saving = Fp8Saving(options, share=round(1 - planned.batches_per_second / best_rate, 2))
    return saving
