"""`draftline demo`: let SmolLM2 answer the prompts that ship with draftline, and train a drafter on those answers."""

import json
import os
from pathlib import Path

from draftline.commands.demo_prompts import make_prompts
from draftline.commands.regenerate import regenerate
from draftline.commands.train import train
from draftline.config import DemoConfig, RegenerateConfig, TrainConfig
from draftline.errors import InputError
from draftline.run.folder import RunFolder
from draftline.run.result import TrainResult
from draftline.run.resume import find_run_to_resume
from draftline.system.files import write_text

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NUM_PROMPTS = 320
_MAX_NEW_TOKENS = 96
_STEPS = 120
_VALIDATE_EVERY = 20


def demo(config: DemoConfig) -> TrainResult | None:
    """Run the whole job on a small model. The same command resumes it."""
    folder = RunFolder(config.out)
    prompts = folder.path / "prompts.jsonl"
    answers = folder.path / "answers.jsonl"
    with folder.locked():
        _check_no_other_run(folder, answers)
        _write_answers(prompts, answers)
    return train(
        TrainConfig(
            target=TARGET,
            data=(str(answers),),
            out=config.out,
            steps=_STEPS,
            validate_every=_VALIDATE_EVERY,
            drafter_ranks=1,
        )
    )


def _check_no_other_run(folder: RunFolder, answers: Path) -> None:
    """`train` would refuse it too, but only after minutes of writing answers into its folder."""
    earlier = find_run_to_resume(folder)
    if earlier and [Path(name).name for name in earlier.data_names] != [answers.name]:
        raise InputError(f"{folder.path} holds a run that is not the demo's. Choose another --out.")


def _write_answers(prompts: Path, answers: Path) -> None:
    """Write the demo's prompts, unless they are there, and the target's answers to them."""
    rows = [{"prompt": prompt.text, "source": prompt.kind} for prompt in make_prompts(_NUM_PROMPTS)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    had_prompts = os.path.lexists(prompts)
    if not had_prompts:
        write_text(prompts, text)
    elif not prompts.is_file() or prompts.read_bytes() != text.encode():
        raise InputError(f"{prompts} is not the demo's, which would overwrite it. Move it, or choose another --out.")
    try:
        regenerate(
            RegenerateConfig(target=TARGET, data=(str(prompts),), out=str(answers), max_new_tokens=_MAX_NEW_TOKENS)
        )
    except InputError:
        if not had_prompts:
            prompts.unlink()
        raise
