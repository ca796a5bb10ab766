"""The public interface: a function for each command, and its result. Their options are in `draftline.config`."""

from draftline.demo.command import demo
from draftline.evaluate.command import Evaluation, evaluate
from draftline.inspect import Inspection, inspect
from draftline.plan import Forecast, plan
from draftline.regenerate.command import Regeneration, regenerate
from draftline.report.training import train
from draftline.train.command import TrainResult

__all__ = [
    "Evaluation",
    "Forecast",
    "Inspection",
    "Regeneration",
    "TrainResult",
    "demo",
    "evaluate",
    "inspect",
    "plan",
    "regenerate",
    "train",
]
