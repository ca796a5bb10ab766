"""A folder that the demo of releases up to 0.2.0 left behind. That demo had other prompts, and goes on with them."""

import hashlib

from draftline.commands.regenerate import regenerate
from draftline.commands.train import train
from draftline.config import RegenerateConfig, TrainConfig
from draftline.run.folder import RunFolder
from draftline.run.result import TrainResult
from draftline.system.progress import log

_PROMPTS_FILE = "prompts.jsonl"
_PROMPTS_SHA256 = "f6ef982365551ff543f2479458a6a324f9d23d2fd6cb0c7ca336c56cada48746"
_MAX_NEW_TOKENS = 96
_STEPS = 120
_VALIDATE_EVERY = 20


def holds_earlier_demo(folder: RunFolder) -> bool:
    """Whether the folder has that demo's prompts, which it wrote before anything else."""
    prompts = folder.path / _PROMPTS_FILE
    return prompts.is_file() and hashlib.sha256(prompts.read_bytes()).hexdigest() == _PROMPTS_SHA256


def resume_earlier_demo(folder: RunFolder, target: str) -> TrainResult | None:
    """Finish its answers and its run, with the options that it began with."""
    log.warning(
        f"{folder.path} holds the demo of an earlier release, which is resumed. Its prompts are too varied for so "
        "short a run to speed up decoding. For the present demo, move that folder away or choose another --out."
    )
    prompts = str(folder.path / _PROMPTS_FILE)
    answers = str(folder.path / "answers.jsonl")
    with folder.locked():
        regenerate(RegenerateConfig(target=target, data=(prompts,), out=answers, max_new_tokens=_MAX_NEW_TOKENS))
    return train(
        TrainConfig(
            target=target,
            data=(answers,),
            out=str(folder.path),
            steps=_STEPS,
            validate_every=_VALIDATE_EVERY,
            drafter_ranks=1,
        )
    )
