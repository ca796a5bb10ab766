"""Every option, declared once. The command line, config files and Python callers all fill these classes.

An option whose default is None is worked out from the target and the hardware when the command runs.
"""

from draftline.config.commands import (
    GPU_NAMES,
    DemoConfig,
    EvalConfig,
    ExportConfig,
    InspectConfig,
    PlanConfig,
    RegenerateConfig,
    TrainConfig,
)
from draftline.config.declaration import Options, flag, option, value_type
from draftline.config.files import read_toml, to_toml
from draftline.config.shared import (
    AnswerOptions,
    DataOptions,
    EngineOptions,
    PromptOptions,
    TargetOptions,
    longest_answer,
)

__all__ = [
    "GPU_NAMES",
    "AnswerOptions",
    "DataOptions",
    "DemoConfig",
    "EngineOptions",
    "EvalConfig",
    "ExportConfig",
    "InspectConfig",
    "Options",
    "PlanConfig",
    "PromptOptions",
    "RegenerateConfig",
    "TargetOptions",
    "TrainConfig",
    "flag",
    "longest_answer",
    "option",
    "read_toml",
    "to_toml",
    "value_type",
]
