"""Flags, to a config, to one call. PyTorch is imported only once the flags are known to be good."""

import argparse
import difflib
import json
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, asdict, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

from draftline.config import (
    DemoConfig,
    EvalConfig,
    InspectConfig,
    Options,
    PlanConfig,
    RegenerateConfig,
    TrainConfig,
    flag,
    read_toml,
    value_type,
)
from draftline.errors import InputError, RunError, exit_status

COMMANDS: dict[str, type[Options]] = {
    "train": TrainConfig,
    "eval": EvalConfig,
    "inspect": InspectConfig,
    "regenerate": RegenerateConfig,
    "plan": PlanConfig,
    "demo": DemoConfig,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _add_option(parser: argparse.ArgumentParser, declared: Field[Any]) -> None:
    kind, text = value_type(declared), declared.metadata["help"]
    if declared.default is MISSING:
        text += " (required)"
    elif declared.default is not None and kind is not bool:
        default = declared.default
        text += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
    settings: dict[str, Any] = {"metavar": declared.metadata["metavar"] or "N"}
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction}
    elif typing.get_origin(kind) is Literal:
        settings = {"choices": typing.get_args(kind)}
    elif typing.get_origin(kind) is tuple:
        settings |= {"nargs": "+", "action": "extend", "type": typing.get_args(kind)[0]}
    else:
        settings["type"] = kind
    parser.add_argument(flag(declared.name), help=text.replace("%", "%%"), default=argparse.SUPPRESS, **settings)


def _extras(kind: type[Options]) -> dict[str, dict[str, Any]]:
    """The flags that only the command line has."""
    extras = {}
    if issubclass(kind, TrainConfig):
        extras["config"] = {"metavar": "FILE.toml", "help": "read options from a file; flags override it"}
    if kind in (EvalConfig, InspectConfig, PlanConfig):
        extras["json"] = {"action": "store_true", "help": "print one JSON object, and nothing else"}
    return extras


def _make_parser() -> argparse.ArgumentParser:
    # No abbreviations: a new flag would break the scripts that rely on one.
    parser = _Parser(prog="draftline", description="Train DFlash speculative-decoding drafters.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, kind in COMMANDS.items():
        command = commands.add_parser(name, help=kind.__doc__, description=kind.__doc__, allow_abbrev=False)
        for declared in sorted(fields(kind), key=lambda one: one.default is not MISSING):
            _add_option(command, declared)
        for extra, settings in _extras(kind).items():
            command.add_argument(flag(extra), **settings)
    return parser


def parse(arguments: Sequence[str] | None) -> tuple[Options, bool]:
    """The config, and whether to answer in JSON."""
    parsed, unknown = _make_parser().parse_known_args(arguments)
    values = vars(parsed)
    command, file, as_json = values.pop("command"), values.pop("config", None), values.pop("json", False)
    kind = COMMANDS[command]
    if unknown:
        flags = [flag(name) for name in (*(one.name for one in fields(kind)), *_extras(kind))]
        close = difflib.get_close_matches(unknown[0].split("=")[0], flags, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"See `draftline {command} --help`."
        raise InputError(f"Unknown argument {unknown[0]}. {remedy}")
    if file:
        overridden = {"steps", "epochs"} if values.keys() & {"steps", "epochs"} else set()
        values = {key: value for key, value in read_toml(Path(file), kind).items() if key not in overridden} | values
    if missing := [flag(one.name) for one in fields(kind) if one.default is MISSING and one.name not in values]:
        raise InputError(f"`draftline {command}` needs {' and '.join(missing)}. See `draftline {command} --help`.")
    return kind(**values), as_json


def _run(config: Options, as_json: bool) -> str | None:
    from draftline.report.console import showing_progress
    from draftline.system.progress import quieten_libraries

    quieten_libraries()
    with showing_progress():
        if isinstance(config, InspectConfig):  # it starts seconds sooner without the others' imports
            from draftline.commands.inspect import inspect
            from draftline.report.inspection import describe_inspection

            inspection = inspect(config)
            return json.dumps(asdict(inspection)) if as_json else describe_inspection(inspection, sys.stdout)

        from draftline import api
        from draftline.report.forecast import describe_forecast
        from draftline.report.summary import describe_evaluation, describe_regeneration, describe_training

        commands: dict[type[Options], tuple[Callable[[Any], Any], Callable[[Any], str]]] = {
            TrainConfig: (api.train, describe_training),
            EvalConfig: (api.evaluate, describe_evaluation),
            RegenerateConfig: (api.regenerate, describe_regeneration),
            PlanConfig: (api.plan, describe_forecast),
            DemoConfig: (api.demo, describe_training),
        }
        command, describe = commands[type(config)]
        result = command(config)  # None on all but one of torchrun's ranks
        return result and (json.dumps(asdict(result)) if as_json else describe(result))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        if output := _run(*parse(arguments)):
            encoding = sys.stdout.encoding or "utf-8"  # samples of the data may hold any character
            print(output.encode(encoding, "backslashreplace").decode(encoding))
    except (InputError, RunError, KeyboardInterrupt) as error:
        print(f"draftline: {str(error) or 'Interrupted.'}", file=sys.stderr)
        return exit_status(error)
    return 0
