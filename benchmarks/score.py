"""A drafter's acceptance length as the DFlash authors' package decodes it: greedy, fp32, 128 new tokens.

pip install --no-deps dflash==0.1.0
"""

import argparse
import json
import time
from pathlib import Path

import dflash.model
import torch

from benchmarks.measuring import DEVICE
from benchmarks.quality import prompt_tokens
from draftline.config import TargetOptions
from draftline.target.hf.model import load_model
from draftline.target.source import Source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    arguments = parser.parse_args()
    dflash.model._cuda_time = time.perf_counter  # it counts rounds only while it keeps time, and that needs a GPU
    source = Source.open(TargetOptions(target=arguments.target))
    class_name = json.loads((arguments.drafter / "config.json").read_text())["architectures"][0]
    drafter = getattr(dflash.model, class_name).from_pretrained(arguments.drafter, dtype=torch.float32).to(DEVICE)
    target = load_model(source, DEVICE, torch.float32)
    rounds = []
    for line in arguments.prompts.read_text().splitlines():
        prompt = torch.tensor([prompt_tokens(source, json.loads(line)["prompt"])], device=DEVICE)
        answer = dflash.model.dflash_generate(drafter, target, prompt, 128, [*source.stop_tokens], return_stats=True)
        rounds += answer.acceptance_lengths
    figures = {"acceptance_length": round(sum(rounds) / len(rounds), 3), "tokens": sum(rounds), "rounds": len(rounds)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
