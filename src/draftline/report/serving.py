"""How to serve a run's drafter, and how to measure what that gains."""

import shlex
from dataclasses import replace
from pathlib import Path

from draftline.drafter.arch import ARCHITECTURES, DEFAULT_ARCHITECTURE
from draftline.engine.families import VLLM, serving_warning
from draftline.engine.model import ServedModel
from draftline.engine.serving import runnable, serve_commands
from draftline.engine.speculation import is_in_oldest_vllm
from draftline.engine.vllm_process import find_vllm
from draftline.errors import InputError
from draftline.formats.zlab_config import from_config
from draftline.report.run import Run
from draftline.run.identity import read_identity


def commands_for(run: Run, target: str, drafter: Path, adapter: str | None = None) -> dict[str, str]:
    """The commands of the engines that can draft for the run's target, with these names for the models.

    With `adapter`, they hold no path of the run's own adapter.
    """
    model = run.served_model
    if model and adapter:
        model = _rename_adapter(model, adapter)
    spec = from_config(read_identity(run.folder).drafter)
    commands = serve_commands(
        target,
        drafter,
        spec.block_size,
        model,
        architecture=spec.architecture.name,
        num_drafts=spec.num_drafts,
        adapter=adapter or run.config.adapter,
    )
    return runnable(commands)


def _rename_adapter(model: ServedModel, name: str) -> ServedModel:
    if model.adapter is None:
        return model
    adapter = replace(model.adapter, name=name)
    if adapter.chat_template:
        adapter = replace(adapter, chat_template=f"ADAPTER/{Path(adapter.chat_template).name}")
    return replace(model, adapter=adapter)


def caveats(run: Run) -> list[str]:
    """What to know beside those commands."""
    sentences = []
    if run.config.adapter:
        sentences.append("The drafter was trained for the target with its LoRA adapter, not for the base alone.")
    if run.served_model and (warning := serving_warning(run.served_model.model_type)):
        sentences.append(warning)
    architecture = ARCHITECTURES[run.config.architecture or DEFAULT_ARCHITECTURE.name]
    if not is_in_oldest_vllm(architecture.name):
        sentences.append(f"vLLM 0.26 cannot serve a {architecture.title} drafter; it needs a later version.")
    return sentences


def eval_command(run: Run) -> str | None:
    """The command that measures the served speed-up, if vLLM is here and can draft for the target as it is."""
    config = run.config
    model = run.served_model
    if model and model.adapter and model.adapter.obstacle:
        return None
    try:
        executable = find_vllm(config.vllm)
    except InputError:  # --vllm is not checked by a run that has no answers to write
        return None
    if executable is None or VLLM not in commands_for(run, config.target, run.folder.drafter):
        return None
    arguments = ["draftline", "eval", "--engine", "vllm", "--target", config.target]
    if config.adapter:
        arguments += ["--adapter", config.adapter]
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
