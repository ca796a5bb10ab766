"""The public interface: a function for each command, and its result. Their options are in `draftline.config`."""

from draftline.commands.demo import demo
from draftline.commands.evaluate import evaluate
from draftline.commands.export import export
from draftline.commands.inspect import inspect
from draftline.commands.plan import plan
from draftline.commands.regenerate import regenerate
from draftline.commands.train import train
from draftline.data.inspection import Inspection
from draftline.evaluate.result import Evaluation
from draftline.forecast.result import Forecast
from draftline.generate.task import Regeneration
from draftline.report.export import ExportResult
from draftline.run.result import TrainResult

__all__ = [
    "Evaluation",
    "ExportResult",
    "Forecast",
    "Inspection",
    "Regeneration",
    "TrainResult",
    "demo",
    "evaluate",
    "export",
    "inspect",
    "plan",
    "regenerate",
    "train",
]
