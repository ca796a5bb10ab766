"""Keep keys out of what a run writes down or sends to a tracker."""

import re
import shlex
from dataclasses import replace

from draftline.config import TrainConfig

_SECRET_FLAG = re.compile(r"--([\w-]+[-_])?(key|token|secret|password)(=.*)?", re.DOTALL)


def without_secrets(config: TrainConfig) -> TrainConfig:
    """`config` without flags like --api-key in --engine-args. A --server that holds a password is refused earlier."""
    arguments = config.engine_arguments()
    harmless = _drop_secret_flags(arguments)
    if harmless != arguments:
        config = replace(config, engine_args=shlex.join(harmless) or None)
    return config


def _drop_secret_flags(arguments: list[str]) -> list[str]:
    """A flag goes with all its values: vLLM's --api-key takes several."""
    harmless = []
    is_secret = False
    for argument in arguments:
        if argument.startswith("-"):
            is_secret = bool(_SECRET_FLAG.fullmatch(argument))
        if not is_secret:
            harmless.append(argument)
    return harmless
