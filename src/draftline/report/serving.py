"""How to serve a run's drafter, and how to measure what that gains."""

import shlex
from pathlib import Path

from draftline.drafter.arch import ARCHITECTURES, DEFAULT_ARCHITECTURE
from draftline.engine.families import VLLM, serving_warning
from draftline.engine.serving import runnable, serve_commands
from draftline.engine.speculation import is_in_oldest_vllm
from draftline.engine.vllm_process import find_vllm
from draftline.errors import InputError
from draftline.formats.zlab_config import from_config
from draftline.report.run import Run
from draftline.run.identity import read_identity


def commands_for(run: Run, target: str, drafter: Path) -> dict[str, str]:
    """The commands of the engines that can draft for the run's target, with these names for the two models."""
    spec = from_config(read_identity(run.folder).drafter)
    commands = serve_commands(
        target,
        drafter,
        spec.block_size,
        run.served_model,
        architecture=spec.architecture.name,
        num_drafts=spec.num_drafts,
    )
    return runnable(commands)


def caveats(run: Run) -> list[str]:
    """What to know beside those commands."""
    sentences = []
    if run.served_model and (warning := serving_warning(run.served_model.model_type)):
        sentences.append(warning)
    architecture = ARCHITECTURES[run.config.architecture or DEFAULT_ARCHITECTURE.name]
    if not is_in_oldest_vllm(architecture.name):
        sentences.append(f"vLLM 0.26 cannot serve a {architecture.title} drafter; it needs a later version.")
    return sentences


def eval_command(run: Run) -> str | None:
    """The command that measures the served speed-up, if vLLM is here and can draft for the target."""
    config = run.config
    try:
        executable = find_vllm(config.vllm)
    except InputError:  # --vllm is not checked by a run that has no answers to write
        return None
    if executable is None or VLLM not in commands_for(run, config.target, run.folder.drafter):
        return None
    arguments = ["draftline", "eval", "--engine", "vllm", "--target", config.target]
    arguments += ["--drafter", str(run.folder.drafter)]
    if config.vllm:
        arguments += ["--vllm", str(executable)]
    if config.trust_remote_code:
        arguments.append("--trust-remote-code")
    if config.template_options:
        arguments += ["--template-options", *config.template_options]
    if config.tensor_parallel:
        arguments += ["--tensor-parallel", str(config.tensor_parallel)]
    if config.engine_args:
        arguments.append(f"--engine-args={config.engine_args}")
    return shlex.join([*arguments, "--prompts", "PROMPTS"])
