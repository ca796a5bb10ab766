"""The options that several commands share."""

import json
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from draftline.config.declaration import Options, option
from draftline.errors import InputError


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
