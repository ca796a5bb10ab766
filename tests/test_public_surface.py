"""The public interface is pinned, so that a change to it is a decision.

released_surface.json is what the first release offered, and never changes. ADDED lists what has come since.
"""

import dataclasses
import inspect
import json
import re
import typing
from pathlib import Path

import pytest

from draftline import api, cli, config, errors

RELEASED = Path(__file__).with_name("released_surface.json")

ENGINE = {"engine", "vllm", "engine_args", "tensor_parallel"}
SERVER = {"server", "server_model", "concurrency", "temperature"}
TRAINING = {"adapter", "extend", "validation_data", "max_records", "features", "answers", "feature_scaling"}
TRAINING |= {"momentum", "augment"}
SPEED = "concurrency requests tokens_per_second ms_per_token ms_per_step speedup speedup_low speedup_high same_text"
ACCEPTANCE = "acceptance_length engine_acceptance_length teacher_forced_acceptance_length by_slot"
COMPARISON = "version device tensor_parallel max_new_tokens temperature trials best warnings logs"
SERVED_KEYS = {
    "engine",
    *(f"engine.{key}" for key in COMPARISON.split()),
    *(f"engine.best.{key}" for key in ("concurrency", "trial")),
    *(f"engine.trials.{key}" for key in ("method", "drafter", "num_drafts", "speeds", "command", *ACCEPTANCE.split())),
    *(f"engine.trials.speeds.{key}" for key in SPEED.split()),
}
INTERVAL_KEYS = {"acceptance_interval", "acceptance_interval.low", "acceptance_interval.high"}
IN_PROCESS_KEYS = {
    *INTERVAL_KEYS,
    *(f"drafters.{key}" for key in INTERVAL_KEYS),
    "ngram",
    *(f"ngram.{key}" for key in ("acceptance_length", "by_source", *INTERVAL_KEYS)),
}
CONTEXT_KEYS = {
    "by_context",
    *(f"by_context.{key}" for key in ("acceptance_length", "rounds", "prompts", *INTERVAL_KEYS)),
}
EVAL_CONTEXT_KEYS = {prefix + key for prefix in ("", "drafters.", "ngram.") for key in CONTEXT_KEYS}

# Section to the names that later releases added to it.
ADDED = {
    "config": {"EngineOptions", "ExportConfig"},
    "options of train": ENGINE | SERVER | TRAINING,
    "options of plan": ENGINE | SERVER | TRAINING,
    "options of regenerate": ENGINE | {"target_precision", "adapter"},
    "options of eval": ENGINE | {"adapter"},
    "options of inspect": {"adapter"},
    "commands": {"export"},
    "api": {"export", "ExportResult"},
    "options of export": {"drafter", "format", "out", "target", "trust_remote_code", "push", "public"},
    "keys of ExportResult": {"path", "format", "url", "serve_commands"},
    "keys of Evaluation": SERVED_KEYS | IN_PROCESS_KEYS | EVAL_CONTEXT_KEYS,
    "keys of TrainResult": INTERVAL_KEYS | CONTEXT_KEYS | {"ngram_acceptance_length", "prompts"},
    "keys of Forecast": {
        *("nearest_options", "served", "stages", "stages.answers", "stages.features", "stages.training"),
        *("fp8_saving", "fp8_saving.options", "fp8_saving.share"),
        *(f"served.{key}" for key in ("layers", "block_size", "concurrency", "break_even")),
        *(f"stages.{stage}.{key}" for stage in ("answers", "features", "training") for key in ("hours", "gpu_hours")),
        *(
            f"stages.answers.{key}"
            for key in ("writer", "answers", "tokens", "gpu_hours_with_vllm", "gpu_hours_builtin")
        ),
    },
    "keys of Inspection": {"duplicates", "unused_fields"},
}


def describe_options(command):
    """Each option of a command, with its default and its choices."""
    options = {}
    for declared in dataclasses.fields(cli.COMMANDS[command]):
        default = "required" if declared.default is dataclasses.MISSING else declared.default
        options[declared.name] = {"default": default, "accepts": sorted(accepted_values(declared.type))}
    return options


def accepted_values(kind):
    if typing.get_origin(kind) is typing.Literal:
        return set(typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        return {f"list of {typing.get_args(kind)[0].__name__}"}
    if typing.get_args(kind):
        return set().union(*map(accepted_values, typing.get_args(kind)))
    return {kind.__name__}


def result_keys(kind, prefix=""):
    """The JSON keys of a result, with those of nested records as dotted paths."""
    if not dataclasses.is_dataclass(kind):
        return [key for inner in typing.get_args(kind) for key in result_keys(inner, prefix)]
    keys = []
    for name, hint in typing.get_type_hints(kind).items():
        keys += [prefix + name, *result_keys(hint, f"{prefix}{name}.")]
    return keys


def flags(command):
    commands = cli._make_parser()._subparsers._group_actions[0].choices
    return set(re.findall(r"\[(--[a-z][a-z-]*)|\| (--[a-z-]+)", commands[command].format_usage()))


def describe_surface():
    surface = {"commands": {name: kind.__name__ for name, kind in cli.COMMANDS.items()}, "api": {}}
    for command in cli.COMMANDS:
        surface[f"options of {command}"] = describe_options(command)
        surface[f"flags of {command}"] = dict.fromkeys(sorted("".join(pair) for pair in flags(command)))
    for name in api.__all__:
        value = getattr(api, name)
        surface["api"][name] = "class" if inspect.isclass(value) else list(inspect.signature(value).parameters)
        if inspect.isclass(value):
            surface[f"keys of {name}"] = dict.fromkeys(result_keys(value))
    surface["config"] = {
        name: None
        for name, value in vars(config).items()
        if not name.startswith("_") and getattr(value, "__module__", "").startswith(config.__name__)
    }
    surface["errors"] = {
        name: [base.__name__ for base in value.__mro__] if inspect.isclass(value) else None
        for name, value in vars(errors).items()
        if not name.startswith("_")
    }
    surface["cli"] = {"main": list(inspect.signature(cli.main).parameters)}
    return json.loads(json.dumps(surface))


@pytest.fixture(scope="module")
def released():
    return json.loads(RELEASED.read_text())


def test_all_that_was_released_is_unchanged(released):
    present = describe_surface()
    for section, entries in released.items():
        for name, was in entries.items():
            now = present[section][name]
            if section.startswith("options"):
                assert now["default"] == was["default"], (section, name)
                assert set(now["accepts"]) >= set(was["accepts"]), (section, name)
            else:
                assert now == was, (section, name)


def test_every_addition_is_listed(released):
    added = {}
    for section, entries in describe_surface().items():
        names = entries.keys() - released.get(section, {}).keys()
        if names and not section.startswith("flags"):  # flags follow from the options
            added[section] = names
    assert added == ADDED
