"""Flags, to a config, to one call. PyTorch is imported only once the flags are known to be good."""

import argparse
import difflib
import json
import sys
import typing
from collections.abc import Sequence
from dataclasses import MISSING, Field, asdict, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

from draftline.config import (
    DemoConfig,
    EvalConfig,
    InspectConfig,
    Options,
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
        text += f" (default: {declared.default})"
    settings: dict[str, Any] = {"metavar": declared.metadata["metavar"] or "N"}
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction}
    elif typing.get_origin(kind) is Literal:
        settings = {"choices": typing.get_args(kind)}
    elif typing.get_origin(kind) is tuple:
        settings |= {"nargs": "+", "action": "extend"}
    else:
        settings["type"] = kind
    parser.add_argument(flag(declared.name), help=text, default=argparse.SUPPRESS, **settings)


def _make_parser() -> argparse.ArgumentParser:
    # No abbreviations: a new flag would break the scripts that rely on one.
    parser = _Parser(prog="draftline", description="Train DFlash speculative-decoding drafters.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, kind in COMMANDS.items():
        command = commands.add_parser(name, help=kind.__doc__, description=kind.__doc__, allow_abbrev=False)
        for declared in sorted(fields(kind), key=lambda one: one.default is not MISSING):
            _add_option(command, declared)
        if kind is TrainConfig:
            command.add_argument("--config", metavar="FILE.toml", help="read options from a file; flags override it")
        if kind in (EvalConfig, InspectConfig):
            command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
    return parser


def parse(arguments: Sequence[str] | None) -> tuple[Options, bool]:
    """The config, and whether to answer in JSON."""
    parsed, unknown = _make_parser().parse_known_args(arguments)
    values = vars(parsed)
    command, file, as_json = values.pop("command"), values.pop("config", None), values.pop("json", False)
    kind = COMMANDS[command]
    if unknown:
        close = difflib.get_close_matches(unknown[0].split("=")[0], [flag(one.name) for one in fields(kind)], n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"See `draftline {command} --help`."
        raise InputError(f"Unknown argument {unknown[0]}. {remedy}")
    if file:
        overridden = {"steps", "epochs"} if values.keys() & {"steps", "epochs"} else set()
        values = {key: value for key, value in read_toml(Path(file), kind).items() if key not in overridden} | values
    if missing := [flag(one.name) for one in fields(kind) if one.default is MISSING and one.name not in values]:
        raise InputError(f"`draftline {command}` needs {' and '.join(missing)}. See `draftline {command} --help`.")
    return kind(**values), as_json


def _run(config: Options, as_json: bool) -> str | None:
    from draftline.progress import quieten_libraries
    from draftline.report.console import showing_progress

    quieten_libraries()
    with showing_progress():
        if isinstance(config, InspectConfig):
            from draftline.inspect import inspect
            from draftline.report.inspection import describe_inspection

            inspection = inspect(config)
            return json.dumps(asdict(inspection)) if as_json else describe_inspection(inspection, sys.stdout)

        from draftline.demo import demo
        from draftline.evaluate import evaluate
        from draftline.regenerate import regenerate
        from draftline.report.summary import describe_evaluation, describe_regeneration, describe_training
        from draftline.train import train

        if isinstance(config, RegenerateConfig):
            return describe_regeneration(regenerate(config))
        if isinstance(config, EvalConfig):
            evaluation = evaluate(config)
            return json.dumps(asdict(evaluation)) if as_json else describe_evaluation(evaluation)
        assert isinstance(config, TrainConfig | DemoConfig)
        result = train(config) if isinstance(config, TrainConfig) else demo(config)
        return describe_training(result) if result else None


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        if output := _run(*parse(arguments)):
            encoding = sys.stdout.encoding or "utf-8"  # samples of the data may hold any character
            print(output.encode(encoding, "backslashreplace").decode(encoding))
    except (InputError, RunError, KeyboardInterrupt) as error:
        print(f"draftline: {str(error) or 'Interrupted.'}", file=sys.stderr)
        return exit_status(error)
    return 0
