"""The shell commands that serve an exported drafter."""

import shlex
from dataclasses import replace
from pathlib import Path

from draftline.engine.families import ENGINES, LLAMA_CPP, SGLANG, VLLM, drafting_engines
from draftline.engine.lora import ServedAdapter
from draftline.engine.model import ServedModel
from draftline.engine.speculation import Speculation, with_drafter
from draftline.engine.vllm_arguments import model_arguments

# vLLM 0.26 takes every sequence's draft slots out of a step's tokens, and with its own limits none are left.
# A target with recurrent layers also needs a state for each of --max-num-seqs.
MAX_SEQUENCES = 64
MAX_GRAPH_TOKENS = 1024  # vLLM's own 512 would leave more than 32 blocks of 16 without CUDA graphs

_MIN_BATCHED_TOKENS = 8192  # vLLM's default on large GPUs; the 2,048 of smaller ones leave little beside the drafts
_MAX_PLAIN_POSITIONS = 32768  # vLLM refuses to start unless one sequence of the whole context fits its cache
_COMMENT = "# "
_MERGED = "MERGED"  # stands for the folder of a target with its adapter merged in


def serve_commands(
    target: str,
    drafter: Path,
    block_size: int,
    model: ServedModel | None = None,
    *,
    architecture: str = "dflash",
    num_drafts: int | None = None,
    adapter: str | None = None,
) -> dict[str, str]:
    """Every engine's command, by the engine's name. One that cannot draft for `model` gets a shell comment.

    Without `model`, the flags that depend on the target are left out. `num_drafts` defaults to the block less its
    anchor. `adapter` names the target's adapter where `model` does not. Only vLLM is given one unmerged.
    """
    speculation = with_drafter(str(drafter), architecture, num_drafts or block_size - 1)
    if model and model.adapter:
        commands = _commands_with_adapter(target, speculation, model, model.adapter)
    elif adapter:
        commands = _commands_after_merging(target, adapter, speculation, model)
    else:
        commands = _plain_commands(target, speculation, model)
    if model:
        for engine in set(ENGINES) - set(drafting_engines(model.model_type)):
            commands[engine] = f"{_COMMENT}{engine} cannot draft for a {model.model_type} target."
    return commands


def runnable(commands: dict[str, str]) -> dict[str, str]:
    """Those of `serve_commands` that are worth printing."""
    return {engine: command for engine, command in commands.items() if not _is_only_comment(command)}


def request_note(model: ServedModel | None) -> str:
    """The shell comment that ends a vLLM command whose requests must name the adapter. Otherwise empty."""
    if model is None or model.request_name is None:
        return ""
    return f'  {_COMMENT}Requests must give "model": "{model.request_name}", or the base answers alone.'


def loading_arguments(model: ServedModel, precision: str | None = None, tensor_parallel: int = 1) -> list[str]:
    """The arguments after `vllm serve` that load `model` for deployment. None is the checkpoint's precision."""
    if precision is None and model.dtype == "float32":
        precision = "bf16"
    arguments = model_arguments(model, precision, tensor_parallel)
    # A deployment keeps the model's own sampling defaults.
    start = arguments.index("--generation-config")
    del arguments[start : start + 2]
    if (model.max_positions or 0) > _MAX_PLAIN_POSITIONS:
        arguments += ["--max-model-len", "auto"]
    if model.adapter and model.adapter.chat_template:
        arguments += ["--chat-template", model.adapter.chat_template]
    return arguments


def limit_arguments(max_sequences: int, num_drafts: int, graph_tokens: int = MAX_GRAPH_TOKENS) -> list[str]:
    """vLLM's batch limits for sequences that verify `num_drafts`. Steps up to `graph_tokens` replay CUDA graphs."""
    max_tokens = max(_MIN_BATCHED_TOKENS, 2 * max_sequences * (num_drafts + 1))
    return [
        *("--max-num-seqs", str(max_sequences)),
        *("--max-num-batched-tokens", str(max_tokens)),
        *("--max-cudagraph-capture-size", str(graph_tokens)),
    ]


def _is_only_comment(command: str) -> bool:
    return all(line.startswith(_COMMENT) for line in command.splitlines())


def _plain_commands(target: str, speculation: Speculation, model: ServedModel | None) -> dict[str, str]:
    return {
        VLLM: _vllm_command(target, speculation, model),
        SGLANG: _sglang_command(target, speculation, model),
        LLAMA_CPP: _llama_cpp_commands(target, speculation),
    }


def _commands_after_merging(
    target: str, adapter: str, speculation: Speculation, model: ServedModel | None
) -> dict[str, str]:
    """The commands for a merged copy of the target, each after a comment that says to make one."""
    advice = (
        f"{_COMMENT}First merge the adapter {adapter} into {target} (merge_and_unload in PEFT), and save that with its "
        f"tokenizer in a folder {_MERGED}."
    )
    commands = _plain_commands(_MERGED, speculation, model)
    return {engine: f"{advice}\n{command}" for engine, command in commands.items()}


def _commands_with_adapter(
    target: str, speculation: Speculation, model: ServedModel, adapter: ServedAdapter
) -> dict[str, str]:
    commands = _commands_after_merging(target, adapter.name, speculation, replace(model, adapter=None))
    if adapter.obstacle:
        commands[VLLM] = f"{_COMMENT}The adapter {adapter.obstacle}.\n{commands[VLLM]}"
    else:
        commands[VLLM] = _vllm_command(target, speculation, model)
    return commands


def _vllm_command(target: str, speculation: Speculation, model: ServedModel | None) -> str:
    loading = [target]
    if model:
        loading = loading_arguments(replace(model, name=target))
    limits = limit_arguments(MAX_SEQUENCES, speculation.num_drafts)
    return shlex.join(["vllm", "serve", *loading, *speculation.arguments(), *limits]) + request_note(model)


def _sglang_command(target: str, speculation: Speculation, model: ServedModel | None) -> str:
    """SGLang counts the tokens that it verifies, where the other engines count only the drafted ones."""
    arguments = [
        *("python", "-m", "sglang.launch_server"),
        *("--model-path", target),
        *("--speculative-algorithm", speculation.method.upper()),
        *("--speculative-draft-model-path", str(speculation.drafter)),
        *("--speculative-num-draft-tokens", str(speculation.num_drafts + 1)),
    ]
    # Left alone, SGLang picks a dtype for each of the two models, and does not cast the features between them.
    dtype = "bfloat16"
    if model and model.dtype == "float16":
        dtype = model.dtype
    arguments += ["--dtype", dtype]
    if model and model.trust_remote_code:
        arguments.append("--trust-remote-code")
    return shlex.join(arguments)


def _llama_cpp_commands(target: str, speculation: Speculation) -> str:
    """Convert both models to GGUF, then serve them. llama.cpp's converter reads only local folders.

    It is not given the drafter, since it drops without a word what it cannot state, such as Llama 3's RoPE scaling.
    """
    target_folder = shlex.quote(target)
    if target != _MERGED and not Path(target).is_dir():
        target_folder = f'"$(hf download --quiet {target_folder})"'
    drafter = shlex.quote(str(speculation.drafter))
    drafting = f"--spec-type draft-{speculation.method} --spec-draft-n-max {speculation.num_drafts}"
    return (
        f"python convert_hf_to_gguf.py {target_folder} --outtype bf16 --outfile target.gguf\n"
        f"draftline export {drafter} --format gguf --target target.gguf --out draft.gguf\n"
        f"llama-server -m target.gguf -md draft.gguf {drafting}"
    )
