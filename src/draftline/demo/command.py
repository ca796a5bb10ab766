"""Let SmolLM2 answer the prompts that ship with draftline, and train a drafter on those answers."""

import json
from pathlib import Path

from draftline.config import DemoConfig, TargetOptions, TrainConfig
from draftline.data.conversations import Conversation
from draftline.demo.prompts import write_prompts
from draftline.files import write_text
from draftline.hardware import DTYPES, pick_device
from draftline.progress import advance
from draftline.target.answer import answer
from draftline.target.model import load_model
from draftline.target.source import Source
from draftline.train import TrainResult, train
from draftline.train.folder import RunFolder

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NUM_PROMPTS = 384
_MAX_NEW_TOKENS = 96
_STEPS = 150


def demo(config: DemoConfig) -> TrainResult | None:
    folder = RunFolder(config.out)
    answers = folder.path / "answers.jsonl"
    with folder.locked():
        if not answers.exists():
            _write_answers(answers)
    return train(TrainConfig(target=TARGET, data=(str(answers),), out=config.out, steps=_STEPS, drafter_ranks=1))


def _write_answers(path: Path) -> None:
    prompts = [Conversation([{"role": "user", "content": text}], kind) for kind, text in write_prompts(_NUM_PROMPTS)]
    advance("Answering", 0, len(prompts))
    source = Source.open(TargetOptions(target=TARGET))
    model = load_model(source, pick_device(None), DTYPES["fp32"])
    lines = []
    for row in answer(model, source.chat, prompts, _MAX_NEW_TOKENS, batch_size=64):
        record = {"messages": row.messages, "finish_reason": "length" if row.cut else "stop", "source": row.source}
        lines.append(json.dumps(record) + "\n")
        advance("Answering", len(lines), len(prompts))
    write_text(path, "".join(lines))
