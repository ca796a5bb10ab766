"""Let SmolLM2 answer the prompts that ship with draftline, and train a drafter on those answers."""

import json

from draftline.commands.demo_prompts import write_prompts
from draftline.commands.regenerate import regenerate
from draftline.commands.train import train
from draftline.config import DemoConfig, RegenerateConfig, TrainConfig
from draftline.run.folder import RunFolder
from draftline.run.result import TrainResult
from draftline.system.files import write_text

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NUM_PROMPTS = 320
_MAX_NEW_TOKENS = 96
_STEPS = 120


def demo(config: DemoConfig) -> TrainResult | None:
    folder = RunFolder(config.out)
    prompts, answers = folder.path / "prompts.jsonl", str(folder.path / "answers.jsonl")
    with folder.locked():
        rows = [json.dumps({"prompt": text, "source": kind}) + "\n" for kind, text in write_prompts(_NUM_PROMPTS)]
        write_text(prompts, "".join(rows))
        regenerate(RegenerateConfig(target=TARGET, data=(str(prompts),), out=answers, max_new_tokens=_MAX_NEW_TOKENS))
    return train(
        TrainConfig(target=TARGET, data=(answers,), out=config.out, steps=_STEPS, validate_every=20, drafter_ranks=1)
    )
