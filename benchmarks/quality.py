"""Acceptance length against training time on workload Q, for SpecForge and for recipes of ours, on one GPU.

Every drafter is scored teacher-forced on the target's greedy answers, as validation does. `benchmarks.score`
decodes with the `dflash` package instead. A run is NAME=FLAGS, for example 'short=--steps 450 --loss kl'.
"""

import argparse
import json
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import peers
from benchmarks.measuring import DEVICE, now, report, start_afresh
from draftline.cli import parse
from draftline.config import TargetOptions
from draftline.data.read.layouts import Columns
from draftline.data.read.records import read_records
from draftline.data.schedule import assemble
from draftline.distributed.layout import Layout
from draftline.distributed.network import Network
from draftline.drafter.spec import choose_taps
from draftline.evaluate.teacher_forcing import teacher_forced_rounds
from draftline.forecast.precision import with_hardware_defaults
from draftline.formats import zlab
from draftline.run.folder import RunFolder
from draftline.run.job import resolve_job
from draftline.system.hardware import DTYPES, describe_device
from draftline.target.features import load_target
from draftline.target.hf.model import load_model
from draftline.target.preflight import relative_error
from draftline.target.source import Source
from draftline.target.weights import Weights
from draftline.train.roles import play_role
from draftline.train.step import Step, StepOptions

_ON_GPU = DEVICE.type == "cuda"
_PRECISION = "bf16" if _ON_GPU else "fp32"
_ANCHORS = 1024 if _ON_GPU else 64
_ATTENTION = "triton" if _ON_GPU else "sdpa"
_DTYPE = DTYPES[_PRECISION]


def prompt_tokens(source: Source, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return source.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


class Judge:
    """Holds the target's answers, of at most 128 tokens, and their features."""

    def __init__(self, source: Source, prompts: Path) -> None:
        self.source = source
        self.shared_weights = Weights(source).read_shared(_DTYPE)
        stop = source.tokenizer.eos_token_id
        rows = [prompt_tokens(source, json.loads(line)["prompt"]) for line in prompts.read_text().splitlines()]
        padded = source.tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(DEVICE)
        answers = load_model(source, DEVICE, torch.float32).generate(**padded, max_new_tokens=128, do_sample=False)
        documents = []
        for prompt, answer in zip(rows, answers[:, padded["input_ids"].shape[1] :].tolist(), strict=True):
            if stop in answer:
                answer = answer[: answer.index(stop) + 1]
            tokens = np.array(prompt + answer)
            documents.append((tokens, np.arange(len(tokens)) >= len(prompt)))
        self.longest = max(len(tokens) for tokens, _ in documents)
        parts = [documents[first::4] for first in range(4)]
        self.budget = max(sum(len(tokens) for tokens, _ in part) for part in parts)
        self.batches = [assemble(part, self.budget) for part in parts]
        self.probe = assemble(documents[:2], 2 * self.longest)
        self.features = cache(self.compute_features)

    def compute_features(self, taps: tuple[int, ...], precision: str = _PRECISION) -> torch.Tensor:
        target = load_target(self.source, taps, DEVICE, precision, self.probe)
        out = torch.empty(4, self.budget, len(taps), self.source.text.hidden_size, device=DEVICE, dtype=_DTYPE)
        for batch, place in zip(self.batches, out, strict=True):
            target.write_features(batch, place.flatten(1))
        return out

    def fp8_error_by_tap(self) -> list[float]:
        taps = choose_taps(self.source)
        errors = relative_error(self.compute_features(taps, "fp8"), self.features(taps))
        return [round(error, 4) for error in (errors.sum((0, 1)) / sum(b.num_tokens for b in self.batches)).tolist()]

    def __call__(self, folder: Path) -> dict[str, float]:
        drafter = zlab.load(str(folder), DEVICE, _DTYPE)
        options = StepOptions(self.budget, _ANCHORS, self.longest, _ATTENTION, eager=True)
        step = Step(drafter, self.shared_weights, {}, options)
        lengths = []
        for batch, features in zip(self.batches, self.features(drafter.spec.taps), strict=True):
            # Only a loss reads the last layer's columns, which follow the taps' in some architectures.
            step.features[:, : drafter.spec.feature_size].copy_(features.flatten(1))
            lengths.append(teacher_forced_rounds(batch.anchors, step.validate(batch)).lengths)
        return {
            "every_fourth_prompt": round(float(lengths[0].mean()), 3),
            "all_prompts": round(float(np.concatenate(lengths).mean()), 3),
        }


def run_ours(source: Source, flags: list[str]) -> dict[str, Any]:
    """`train` up to its export. The last step's time is left out, since validation is part of it."""
    config: Any = parse(["train", "--validate-every=1000000", *flags])[0]
    folder = RunFolder(config.out)
    with folder.locked():
        job = resolve_job(
            with_hardware_defaults(config, source, describe_device(DEVICE)), source, Layout(0, 1), _ON_GPU
        )
        began = now()
        play_role(job, Network(), lambda row, is_saved: None)
    total = now() - began
    rows = folder.read_metrics()
    training = sum(row["seconds"] for row in rows[1:-1]) * len(rows) / (len(rows) - 2)
    return {
        "steps": len(rows),
        "training_s": round(training, 1),
        "warm_up_and_saving_s": round(total - training, 1),
        "held_out": round(rows[-1]["validation_acceptance_length"], 3),
        "first_losses": [round(row["loss"], 3) for row in rows[:30]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="NAME=FLAGS")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help="the target's answers, as JSONL of messages")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--peer-steps", type=int, default=0, help="2500 is workload Q")
    parser.add_argument("--json", type=Path, help="also write the figures here, for benchmarks.plot")
    arguments = parser.parse_args()
    source = Source.open(TargetOptions(target=arguments.target))
    judge = Judge(source, arguments.prompts)
    results: dict[str, Any] = {"fp8_feature_error_by_tap": judge.fp8_error_by_tap(), "draftline": {}}
    for name, flags in (run.split("=", 1) for run in arguments.runs):
        given = [f"--target={arguments.target}", f"--data={arguments.data}", f"--out={arguments.out / name}"]
        results["draftline"][name] = {
            "flags": flags,
            **run_ours(source, given + shlex.split(flags)),
            **judge(arguments.out / name / "drafter"),
        }
        print(name, results["draftline"][name], flush=True)
        start_afresh()
    if arguments.peer_steps:
        rows = [json.loads(record.value) for record in read_records(arguments.data, Columns())]
        snapshots = peers.train_specforge(source, rows, arguments.peer_steps, arguments.out / "specforge")
        results["specforge"] = [figures | judge(folder) for folder, figures in snapshots]
    report(results, arguments.json)


if __name__ == "__main__":
    main()
