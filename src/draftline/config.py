"""Every option, declared once. The command line, config files and Python callers all fill these classes.

An option whose default is None is worked out from the target and the hardware when the command runs.
"""

import difflib
import json
import math
import os
import shlex
import tomllib
import types
import typing
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from draftline.errors import InputError

GPU_NAMES = ("a100-40gb", "a100", "h100", "h200", "b200", "l40s", "4090", "5090")  # system/gpus.py has their figures


def option(help: str, default: Any = MISSING, *, least: float | None = None, metavar: str | None = None) -> Any:
    """Declare an option: its help text, its default, its smallest value and its placeholder in --help."""
    return field(default=default, metadata={"help": help, "least": least, "metavar": metavar})


def flag(name: str) -> str:
    """Return the command line's flag for an option."""
    return "--" + name.replace("_", "-")


def value_type(declared: Field[Any]) -> Any:
    """Return the declared type of an option, without its `| None`."""
    if typing.get_origin(declared.type) in (types.UnionType, typing.Union):
        return typing.get_args(declared.type)[0]
    return declared.type


def _checked(declared: Field[Any], value: Any) -> Any:
    """Return `value` in the option's declared type, or refuse it."""
    kind = value_type(declared)
    if value is None and declared.default is None:
        return None
    if typing.get_origin(kind) is not tuple:
        return _checked_item(declared, kind, value)
    if not isinstance(value, list | tuple):
        value = [value]
    if not value:
        raise InputError(f"{flag(declared.name)} cannot be empty. Give one or more values.")
    return tuple(_checked_item(declared, typing.get_args(kind)[0], item) for item in value)


def _checked_item(declared: Field[Any], kind: Any, value: Any) -> Any:
    name = flag(declared.name)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise InputError(f"{name} cannot be {value!r}. Choose from {', '.join(typing.get_args(kind))}.")
        return value
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or value == "" or (kind is float and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "a name or a path"}[kind]
        raise InputError(f"{name} cannot be {value!r}. Give {wanted}.")
    least = declared.metadata["least"]
    if least is not None and value < least:
        raise InputError(f"{name} cannot be {value}. Give {least} or more.")
    return value


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks the type and range of each option on construction."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, _checked(declared, getattr(self, declared.name)))


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """The options of every command that has a target."""

    target: str = option("the model to speed up: a Hugging Face name or a folder", metavar="MODEL")
    adapter: str | None = option(
        "a LoRA adapter that is part of the target: a folder or a Hugging Face name", None, metavar="DIR"
    )
    device: Literal["cpu", "cuda"] | None = option("where to compute (default: cuda if there is a GPU)", None)
    trust_remote_code: bool = option("run model code that comes with the target", False)


@dataclass(frozen=True, kw_only=True)
class PromptOptions(TargetOptions):
    """The options of every command that reads prompts."""

    prompt_column: str | None = option("the column of prompts or messages (default: by name)", None, metavar="NAME")
    template_options: tuple[str, ...] | None = option(
        "variables for the chat template, as it will be served: enable_thinking=false", None, metavar="KEY=VALUE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.template_variables()

    def template_variables(self) -> dict[str, Any]:
        """Parse --template-options. A value is JSON, with `True` and `False` allowed too, or else it is text."""
        variables = {}
        for entry in self.template_options or ():
            name, equals, value = entry.partition("=")
            if not equals or not name.isidentifier():
                raise InputError(f"--template-options cannot be {entry!r}. Give KEY=VALUE: enable_thinking=false.")
            if value.lower() in ("true", "false"):
                value = value.lower()
            try:
                variables[name] = json.loads(value)
            except ValueError:
                variables[name] = value
        return variables


@dataclass(frozen=True, kw_only=True)
class DataOptions(PromptOptions):
    """The options of every command that reads training data."""

    data: tuple[str, ...] = option(
        "conversations or prompts: JSONL, JSON, Parquet, CSV, TSV or text files, folders, or Hugging Face datasets",
        metavar="FILE",
    )
    answer_column: str | None = option("the column of answers (default: by name)", None, metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """The options of every command that may start vLLM."""

    vllm: str | None = option(
        "vLLM's executable, or its environment (default: beside draftline, then on PATH)", None, metavar="PATH"
    )
    engine_args: str | None = option("further flags for `vllm serve`, in quotes", None, metavar='"FLAGS"')
    tensor_parallel: int | None = option("GPUs for each copy of vLLM (default: as few as hold it)", None, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.engine_arguments()

    def engine_arguments(self) -> list[str]:
        """Split --engine-args as a shell would."""
        try:
            return shlex.split(self.engine_args or "")
        except ValueError as error:
            raise InputError(f"--engine-args cannot be split ({error}). Quote it as in a shell.") from error


_LONGEST_ANSWER = 4096
_LONGEST_CPU_ANSWER = 256


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(EngineOptions, DataOptions):
    """The options of every command that may have the target write answers."""

    max_new_tokens: int | None = option(
        f"longest answer that the target writes (default: {_LONGEST_ANSWER}, or {_LONGEST_CPU_ANSWER} on a CPU)",
        None,
        least=1,
    )
    temperature: float = option("for the target's answers: 0 decodes greedily; above 0 samples", 0.0, least=0)
    engine: Literal["auto", "vllm", "builtin"] = option(
        "who writes answers; auto is vLLM if there is a GPU and it is found", "auto"
    )
    server: str | None = option(
        "an OpenAI-compatible server that runs the target; its key is read from OPENAI_API_KEY", None, metavar="URL"
    )
    server_model: str | None = option(
        "the server's name for the target (default: its only model, or else --target)", None, metavar="NAME"
    )
    concurrency: int = option("requests to --server at a time", 32, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_model and not self.server:
            raise InputError("--server-model names a model on a server. Give --server too, or leave it out.")
        if self.server and self.engine != "auto":
            raise InputError(f"--server and --engine {self.engine} both say who writes answers. Give one of them.")


def longest_answer(options: AnswerOptions, on_cpu: bool) -> int:
    """Return --max-new-tokens, or its default for the device."""
    default = _LONGEST_CPU_ANSWER if on_cpu else _LONGEST_ANSWER
    return options.max_new_tokens or default


@dataclass(frozen=True, kw_only=True)
class InspectConfig(DataOptions):
    """Count what the data holds, and show which tokens would be supervised."""

    max_length: int | None = option("longer documents are cut (default: the target's positions)", None, least=4)
    samples: int = option("how many documents to show", 3, least=0)


@dataclass(frozen=True, kw_only=True)
class RegenerateConfig(AnswerOptions):
    """Write the data again with the target's own answers."""

    out: str = option("a JSONL file; the same command on the same file resumes", metavar="FILE")
    seed: int = option("decides the samples", 0, least=0)
    target_precision: Literal["fp32", "bf16", "fp8"] | None = option(
        "the precision that the target answers in (default: its checkpoint's on a GPU, fp32 on a CPU)", None
    )
    timeout: float = option("seconds that a server may take over one answer", 600.0, least=0.1)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(AnswerOptions):
    """Train a drafter, export it and measure its acceptance length."""

    out: str = option("the run folder; the same command on the same folder resumes", metavar="DIR")
    regenerate: bool = option("replace the data's answers with the target's own (missing ones always are)", False)
    validation_data: tuple[str, ...] | None = option(
        "held-out data, in any format that --data takes (default: a share of --data)", None, metavar="FILE"
    )
    max_records: int | None = option("use a sample of --data, drawn by --seed (default: all of it)", None, least=1)

    steps: int | None = option("optimizer updates (default: as many as --epochs takes)", None, least=1)
    epochs: float | None = option("passes over the data, in place of --steps (default: 3)", None, least=0.001)
    extend: bool = option("train the run in --out further, up to more --steps or --epochs in all", False)
    seed: int = option("decides initial weights, batches and anchors", 0, least=0)
    learning_rate: float | None = option(
        "the peak learning rate (default: by the target's width, and lower with --init-from)", None, least=0
    )
    token_budget: int | None = option("tokens in a batch (default: by target and device)", None, least=8)
    anchors: int | None = option("blocks trained in a batch (default: by the token budget)", None, least=1)
    batches_per_step: int | None = option("batches in one update (default: one for each drafter rank)", None, least=1)
    max_length: int | None = option(
        "longer documents are cut (default: the token budget, or 2048 on a CPU)", None, least=4
    )
    validate_every: int | None = option("steps between validations (default: 100, or 5% of a long run)", None, least=1)

    layers: int | None = option("the drafter's layers (default: 5 on a GPU, 2 on a CPU)", None, least=1)
    block_size: int | None = option("anchor plus drafted tokens (default: 16 on a GPU, 8 on a CPU)", None, least=2)
    window: int | None = option("how far back a layer sees; 0 is the whole document (default: 2048)", None, least=0)
    full_layers: int | None = option("how many of the last layers have no window (default: 0)", None, least=0)
    causal: bool | None = option("a slot sees only the earlier slots of its block (default: yes)", None)

    architecture: Literal["dflash", "dflash2", "dspark", "lilicorr"] | None = option(
        "the others let a draft depend on the one before it; dflash2 and lilicorr need a vLLM newer than 0.26 "
        "(default: dflash, or that of --init-from)",
        None,
    )
    init_from: str | None = option(
        "start from this drafter or run: a path or a Hugging Face name", None, metavar="DRAFTER"
    )

    optimizer: Literal["muon", "adamw"] | None = option("for the matrices (default: muon)", None)
    answers: Literal["own", "foreign"] | None = option(
        "whether the target wrote the data's answers; foreign learns from its predictions on them (default: own)", None
    )
    loss: Literal["ce", "kl", "lk"] | None = option(
        "cross-entropy, or distillation from the target's own distribution (default: ce; kl for foreign answers)", None
    )
    slot_weights: Literal["dpace", "decay"] | None = option("how much each slot counts (default: dpace)", None)
    labels: Literal["recorded", "argmax"] | None = option(
        "the data's tokens, or those that the target finds likeliest (default: recorded; argmax for foreign answers)",
        None,
    )

    precision: Literal["fp32", "bf16", "fp8"] | None = option(
        "the drafter's precision (default: bf16 on a GPU, fp32 on a CPU)", None
    )
    target_precision: Literal["fp32", "bf16", "fp8"] | None = option(
        "the target's (default: fp8 for an FP8 checkpoint, fp32 with --precision fp32, otherwise bf16)", None
    )
    features: Literal["auto", "builtin", "vllm"] = option(
        "who computes the target's features; auto is vLLM only for a target that draftline cannot run itself", "auto"
    )
    attention: Literal["triton", "flex", "sdpa"] | None = option(
        "attention kernel (default: triton on a GPU, sdpa on a CPU)", None
    )
    eager: bool = option("the slow reference: plain PyTorch operations and no CUDA graph", False)
    gradient_checkpointing: bool | None = option(
        "recompute each layer in the backward pass (default: only if memory is short)", None
    )

    target_ranks: int | None = option(
        "processes that only run the target; 0 is colocated (default: as `plan` recommends)", None, least=0
    )
    drafter_ranks: int | None = option("processes that train the drafter (default: the other GPUs)", None, least=1)
    checkpoint_every: int | None = option("steps between checkpoints (default: every ten minutes)", None, least=1)
    max_restarts: int = option("how often to resume by itself after a rank has died", 0, least=0)
    timeout: float = option("seconds that a rank may go without progress, once it has started up", 600.0, least=1)

    tensorboard: bool = option("also write the metrics for TensorBoard, to DIR/tensorboard", False)
    wandb: bool = option("also send the metrics to Weights & Biases, which its WANDB_ variables set up", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both set the length of the run. Give one of them.")
        if self.extend and self.steps is None and self.epochs is None:
            raise InputError("--extend needs the run's new length. Give --steps or --epochs.")
        if self.answers == "foreign" and self.regenerate:
            raise InputError("--regenerate makes every answer the target's own. Leave out --answers foreign, or it.")
        if self.answers == "foreign" and self.labels == "recorded":
            raise InputError("--answers foreign learns the target's tokens, not the recorded ones. Leave --labels out.")


@dataclass(frozen=True, kw_only=True)
class PlanConfig(TrainConfig):
    """Forecast the memory, disk and hours of `train` with the same options, for each layout."""

    out: str = option("where the run would go; nothing is written", ".", metavar="DIR")
    gpus: int | None = option("how many to plan for (default: those that are here)", None, least=1)
    card: str | None = option(f"{', '.join(GPU_NAMES)} (default: measure the present one)", None, metavar="NAME")
    gpus_per_node: int = option("more GPUs than this take several nodes", 8, least=1)
    network_gbps: float = option("Gbit/s between a node and the others", 400.0, least=0.001)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.card and self.card.lower() not in GPU_NAMES:
            raise InputError(
                f"--card cannot be {self.card!r}. Choose from {', '.join(GPU_NAMES)}, or plan on that GPU."
            )
        if self.device == "cpu" and (self.card or self.gpus):
            raise InputError("--card and --gpus plan for GPUs. Leave them out, or --device cpu.")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EngineOptions, PromptOptions):
    """Decode prompts with drafters and without, in this process, in vLLM or on two servers, and compare."""

    prompts: str = option("prompts in any format that --data takes; a `source` column groups them", metavar="FILE")
    drafter: tuple[str, ...] | None = option(
        "drafters or runs: folders, GGUF files or Hugging Face names", None, metavar="DIR"
    )
    engine: Literal["builtin", "vllm"] = option("who decodes: this process, or vLLM servers that it starts", "builtin")
    block_size: tuple[int, ...] | None = option("decode with each of these (default: the drafter's own)", None, least=2)
    max_new_tokens: int = option("longest answer", 128, least=2)
    temperature: float = option("0 decodes greedily; above 0 samples", 0.0, least=0)
    seed: int = option("decides the samples", 0, least=0)
    precision: Literal["fp32", "bf16"] | None = option(
        "precision of decoding (default: bf16 on a GPU for targets over 4 GiB, otherwise fp32; "
        "with vLLM, the checkpoint's)",
        None,
    )

    server: str | None = option(
        "an OpenAI-compatible server with a drafter; its key is read from OPENAI_API_KEY", None, metavar="URL"
    )
    baseline_server: str | None = option("one that runs the same target without a drafter", None, metavar="URL")
    concurrency: tuple[int, ...] = option("measure the servers with so many requests at a time", (1, 4, 16), least=1)
    timeout: float = option("seconds that a server may take over one answer", 600.0, least=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.server) != bool(self.baseline_server):
            raise InputError("--server and --baseline-server are compared with each other. Give both.")
        if not self.drafter and not self.server:
            raise InputError("`draftline eval` needs --drafter, or else --server and --baseline-server.")
        if self.engine == "vllm" and self.server:
            raise InputError("--engine vllm starts its own servers. Leave out --server and --baseline-server, or it.")
        if self.block_size and not self.drafter:
            raise InputError("--block-size is for --drafter; a server's is set when it starts. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Options):
    """Write a drafter in an engine's format, and upload it if asked."""

    drafter: str = option("a run folder, or a drafter: a folder, a GGUF file or a Hugging Face name")
    format: Literal["z-lab", "speculators", "gguf"] = option(
        "z-lab is for vLLM and SGLang, speculators for vLLM, and gguf for llama.cpp"
    )
    out: str = option("a new folder, or a new file for gguf; nothing is overwritten", metavar="PATH")
    target: str | None = option(
        "a Hugging Face name, a folder or, for gguf, the target's GGUF file (default: the run's)", None, metavar="MODEL"
    )
    trust_remote_code: bool = option("run model code that comes with the target", False)
    push: str | None = option("also upload it, with a model card, to this Hugging Face name", None, metavar="NAME")
    public: bool = option("with --push, create a public repository and not a private one", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public and not self.push:
            raise InputError("--public is about the upload. Give --push too, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Options):
    """Run the whole job on SmolLM2-135M-Instruct, in a few minutes on a laptop."""

    out: str = option("the run folder", "runs/demo", metavar="DIR")


def read_toml(path: Path, kind: type[Options]) -> dict[str, Any]:
    """Read the options in a config file. Keys are flags without the leading dashes, with `-` or `_`."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it there.") from error
    values = {key.replace("-", "_"): value for key, value in values.items()}
    known = [declared.name for declared in fields(kind)]
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else "Remove it; --help lists the options."
            raise InputError(f"{path} has an unknown option `{key}`. {remedy}")
    return values


def to_toml(config: Options) -> str:
    """Write what `read_toml` reads. Every value is a scalar or a list of strings, which TOML spells as JSON does."""
    values = {declared.name: getattr(config, declared.name) for declared in fields(config)}
    return "".join(
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items() if value is not None
    )
