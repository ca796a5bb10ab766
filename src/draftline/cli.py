"""Flags, to a config, to one call. PyTorch is imported only once the flags are known to be good."""

import argparse
import difflib
import json
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, asdict, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from draftline.config import (
    DemoConfig,
    EvalConfig,
    ExportConfig,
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
from draftline.run.config_file import follow_folder

COMMANDS: dict[str, type[Options]] = {
    "train": TrainConfig,
    "eval": EvalConfig,
    "inspect": InspectConfig,
    "regenerate": RegenerateConfig,
    "plan": PlanConfig,
    "export": ExportConfig,
    "demo": DemoConfig,
}


class Invocation(NamedTuple):
    """What a command line asks for."""

    config: Options
    as_json: bool


class _Parser(argparse.ArgumentParser):
    """Raises an InputError where argparse would print and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _is_required(declared: Field[Any]) -> bool:
    return declared.default is MISSING


def _help_text(declared: Field[Any]) -> str:
    """An option's help, with its default. One that is worked out at run time is described by the help itself."""
    text = declared.metadata["help"]
    default = declared.default
    if _is_required(declared):
        return f"{text} (required)"
    if default is None or value_type(declared) is bool:
        return text
    if isinstance(default, tuple):
        default = " ".join(map(str, default))
    return f"{text} (default: {default})"


def _argument_settings(declared: Field[Any]) -> dict[str, Any]:
    """How argparse reads an option of this type."""
    kind = value_type(declared)
    metavar = declared.metadata["metavar"] or "N"
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is Literal:
        return {"choices": typing.get_args(kind)}
    if typing.get_origin(kind) is tuple:
        return {"metavar": metavar, "nargs": "+", "action": "extend", "type": typing.get_args(kind)[0]}
    return {"metavar": metavar, "type": kind}


def _extra_flags(kind: type[Options]) -> dict[str, dict[str, Any]]:
    """The flags that only the command line has, with their settings for argparse."""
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
        for declared in sorted(fields(kind), key=_is_required, reverse=True):
            if kind is ExportConfig and declared.name == "drafter":
                command.add_argument(declared.name, metavar="DRAFTER_OR_RUN", help=declared.metadata["help"])
                continue
            command.add_argument(
                flag(declared.name),
                help=_help_text(declared).replace("%", "%%"),
                default=argparse.SUPPRESS,  # so that a flag that is left out does not override a config file
                **_argument_settings(declared),
            )
        for extra, settings in _extra_flags(kind).items():
            command.add_argument(flag(extra), **settings)
    return parser


def parse(arguments: Sequence[str] | None) -> Invocation:
    """Turn a command line into its command's config."""
    parsed, unknown = _make_parser().parse_known_args(_attach_engine_args(arguments))
    values = vars(parsed)
    command = values.pop("command")
    config_file = values.pop("config", None)
    as_json = values.pop("json", False)
    kind = COMMANDS[command]
    if unknown:
        raise _unknown_argument(command, unknown[0])
    if config_file:
        values = _with_config_file(values, Path(config_file), kind)
    required = [declared.name for declared in fields(kind) if _is_required(declared)]
    missing = [flag(name) for name in required if name not in values]
    if missing:
        raise InputError(f"`draftline {command}` needs {' and '.join(missing)}. See `draftline {command} --help`.")
    return Invocation(kind(**values), as_json)


def _attach_engine_args(arguments: Sequence[str] | None) -> list[str]:
    """The value of --engine-args begins with dashes, so argparse would take it for a flag of ours."""
    attached: list[str] = []
    for argument in sys.argv[1:] if arguments is None else arguments:
        if attached[-1:] == ["--engine-args"]:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def _unknown_argument(command: str, argument: str) -> InputError:
    kind = COMMANDS[command]
    names = [declared.name for declared in fields(kind)] + list(_extra_flags(kind))
    close = difflib.get_close_matches(argument.split("=")[0], [flag(name) for name in names], n=1)
    if kind is ExportConfig and close == ["--drafter"]:
        return InputError("`draftline export` takes the drafter without a flag, as in `draftline export RUN`.")
    if close:
        return InputError(f"Unknown argument {argument}. Did you mean {close[0]}?")
    return InputError(f"Unknown argument {argument}. See `draftline {command} --help`.")


def _with_config_file(flags: dict[str, Any], path: Path, kind: type[Options]) -> dict[str, Any]:
    """The file's options, overridden by the flags. Either flag for the run's length overrides both options."""
    options = follow_folder(path, read_toml(path, kind))
    if "steps" in flags or "epochs" in flags:
        options.pop("steps", None)
        options.pop("epochs", None)
    return options | flags


class _Command(NamedTuple):
    """A command's function, and the one that puts its result into words."""

    run: Callable[[Any], Any]
    describe: Callable[[Any], str]


def _import_command(kind: type[Options]) -> _Command:
    if kind is InspectConfig:  # it starts seconds sooner without the others' imports
        from draftline.commands.inspect import inspect
        from draftline.report.inspection import describe_inspection

        return _Command(inspect, lambda inspection: describe_inspection(inspection, sys.stdout))

    from draftline import api
    from draftline.report.export import describe_export
    from draftline.report.forecast import describe_forecast
    from draftline.report.summary import describe_evaluation, describe_regeneration, describe_training

    commands: dict[type[Options], _Command] = {
        TrainConfig: _Command(api.train, describe_training),
        EvalConfig: _Command(api.evaluate, describe_evaluation),
        RegenerateConfig: _Command(api.regenerate, describe_regeneration),
        PlanConfig: _Command(api.plan, describe_forecast),
        ExportConfig: _Command(api.export, describe_export),
        DemoConfig: _Command(api.demo, describe_training),
    }
    return commands[kind]


def _run(config: Options, as_json: bool) -> str | None:
    """Run a command, and return what it has to print."""
    from draftline.report.console import showing_progress
    from draftline.system.progress import quieten_libraries

    quieten_libraries()
    with showing_progress():
        command = _import_command(type(config))
        result = command.run(config)
        if result is None:  # on all but one of torchrun's ranks
            return None
        if as_json:
            return json.dumps(asdict(result))
        return command.describe(result)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        config, as_json = parse(arguments)
        if output := _run(config, as_json):
            encoding = sys.stdout.encoding or "utf-8"  # samples of the data may hold any character
            print(output.encode(encoding, "backslashreplace").decode(encoding))
    except (InputError, RunError, KeyboardInterrupt) as error:
        print(f"draftline: {str(error) or 'Interrupted.'}", file=sys.stderr)
        return exit_status(error)
    return 0
