"""`draftline demo`: train a drafter for SmolLM2 on one narrow job, and time it on prompts that it has not seen."""

import json
import os
from pathlib import Path

from draftline.commands import demo_prompts
from draftline.commands.demo_earlier import holds_earlier_demo, resume_earlier_demo
from draftline.commands.demo_result import DemoResult, describe_gain, with_test_figures
from draftline.commands.evaluate import evaluate
from draftline.commands.train import train
from draftline.config import DemoConfig, EvalConfig, TargetOptions, TrainConfig
from draftline.errors import InputError
from draftline.run.folder import RunFolder
from draftline.run.result import TrainResult
from draftline.run.resume import find_run_to_resume
from draftline.system.files import write_text
from draftline.system.progress import log
from draftline.target.source import Source

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TRAINING_FILE = "prompts.jsonl"
_VALIDATION_FILE = "validation-prompts.jsonl"
_TEST_FILE = "test-prompts.jsonl"

_MAX_NEW_TOKENS = 48
_STEPS = 120
_VALIDATE_EVERY = 60
_TOKEN_BUDGET = 168  # two documents; on a CPU, many small steps teach more than a few large ones in the same time
_ANCHORS = 64
_LAYERS = 1
_BLOCK_SIZE = 8
_LEARNING_RATE = 8e-3


def demo(config: DemoConfig) -> TrainResult | None:
    """Run the whole job on a small model. The same command resumes it.

    The result is a `DemoResult`, unless the folder holds the demo of an earlier release, which has no test prompts.
    """
    folder = RunFolder(config.out)
    with folder.locked():
        is_earlier_demo = holds_earlier_demo(folder)
        if not is_earlier_demo:
            _write_prompts(folder)
    if is_earlier_demo:
        return resume_earlier_demo(folder, TARGET)

    log.info("The demo's job is narrow, so that minutes on a CPU can teach it: every prompt asks for a Python class.")
    trained = train(_train_config(folder))
    if trained is None:
        return None
    result = _test(trained, folder.path / _TEST_FILE)
    log.info(describe_gain(result))
    return result


def _write_prompts(folder: RunFolder) -> None:
    """Write those files of prompts that are not there yet. Whatever is refused is refused before the first of them."""
    _check_no_other_run(folder)
    texts = {
        folder.path / _TRAINING_FILE: _as_jsonl(demo_prompts.TRAINING_CLASSES),
        folder.path / _VALIDATION_FILE: _as_jsonl(demo_prompts.VALIDATION_CLASSES),
        folder.path / _TEST_FILE: _as_jsonl(demo_prompts.TEST_CLASSES),
    }
    missing = []
    for path, text in texts.items():
        if not os.path.lexists(path):
            missing.append(path)
        elif not path.is_file() or path.read_bytes() != text.encode():
            raise InputError(f"{path} is not the demo's, which would overwrite it. Move it, or choose another --out.")
    Source.open(TargetOptions(target=TARGET))  # refuses a target that cannot be fetched
    for path in missing:
        write_text(path, texts[path])


def _check_no_other_run(folder: RunFolder) -> None:
    """`train` would refuse it too, but only after the prompts have been written into its folder."""
    earlier = find_run_to_resume(folder)
    if earlier is None:
        return
    names = [Path(name).name for name in (*earlier.data_names, *earlier.validation_names)]
    if names != [_TRAINING_FILE, _VALIDATION_FILE]:
        raise InputError(f"{folder.path} holds a run that is not the demo's. Choose another --out.")


def _as_jsonl(classes: str) -> str:
    """The text of a file with a prompt for each of `classes`."""
    lines = []
    for prompt in demo_prompts.make_prompts(classes):
        messages = [
            {"role": "system", "content": demo_prompts.SYSTEM_MESSAGE},
            {"role": "user", "content": prompt.text},
        ]
        lines.append(json.dumps({"messages": messages, "source": prompt.kind}) + "\n")
    return "".join(lines)


def _train_config(folder: RunFolder) -> TrainConfig:
    """The demo's recipe, which is the same on a GPU."""
    return TrainConfig(
        target=TARGET,
        data=(str(folder.path / _TRAINING_FILE),),
        validation_data=(str(folder.path / _VALIDATION_FILE),),
        out=str(folder.path),
        engine="builtin",  # it has written these few answers before vLLM would have started
        max_new_tokens=_MAX_NEW_TOKENS,
        steps=_STEPS,
        validate_every=_VALIDATE_EVERY,
        token_budget=_TOKEN_BUDGET,
        anchors=_ANCHORS,
        layers=_LAYERS,
        block_size=_BLOCK_SIZE,
        learning_rate=_LEARNING_RATE,
        drafter_ranks=1,
    )


def _test(trained: TrainResult, prompts: Path) -> DemoResult:
    """Decode the test prompts with the drafter and without it, as `draftline eval` does."""
    log.info(f"Decoding {prompts}, with the drafter and without. Training saw none of its classes or attributes.")
    config = EvalConfig(
        target=TARGET, drafter=(str(trained.drafter),), prompts=str(prompts), max_new_tokens=_MAX_NEW_TOKENS
    )
    return with_test_figures(trained, evaluate(config))
