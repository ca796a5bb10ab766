"""GPU-seconds by stage from bare prompts to the acceptance length of a tuned SpecForge, with start-up apart.

    python -m benchmarks.bill --prompts PROMPTS --test-prompts TEST --out DIR 'short=--steps 600'

SpecForge gets its answers from one vLLM, and trains with D-PACE at each of --peer-learning-rates. Its best snapshot
sets the goal. draftline writes its answers as `train` does, and trains with each NAME=FLAGS. Only the cheapest run that
reaches the goal is billed, on either side.
"""

import argparse
import json
import random
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import peers
from benchmarks.measuring import now, report, start_afresh
from benchmarks.quality import Judge, run_ours
from benchmarks.questions import read_questions
from draftline.api import regenerate
from draftline.config import RegenerateConfig, TargetOptions
from draftline.engine.vllm_arguments import MEMORY_SHARE
from draftline.generate import vllm
from draftline.target.source import Source

_MAX_NEW_TOKENS = 192  # as in workload Q
_ONE_COPY = f"--gpu-memory-utilization {MEMORY_SHARE}"

Figures = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="NAME=FLAGS")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, required=True, help="both sides draw from their first turns")
    parser.add_argument("--test-prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--answers", type=int, default=2400, help="that draftline writes")
    parser.add_argument("--peer-answers", type=int, default=6000)
    parser.add_argument("--peer-steps", type=int, default=2000)
    parser.add_argument("--peer-learning-rates", type=float, nargs="+", default=[2e-3])
    parser.add_argument("--vllm", help="its executable, as for `train`")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


def write_answers(options: argparse.Namespace, path: Path, count: int, engine_args: str | None) -> Figures:
    """Answer a seeded sample of the prompts into `path`. The clock runs while vLLM is ready."""
    records = [{"messages": [question]} for question in read_questions(options.prompts)]
    sample = path.with_suffix(".prompts.jsonl")
    sample.write_text("".join(json.dumps(record) + "\n" for record in random.Random(0).sample(records, count)))
    marks = []
    running_vllm = vllm.running_vllm

    @contextmanager
    def timed(*arguments: Any) -> Iterator[Any]:
        with running_vllm(*arguments) as servers:
            marks.append(now())
            yield servers
            marks.append(now())

    engine = {"engine": "vllm", "vllm": options.vllm, "engine_args": engine_args, "max_new_tokens": _MAX_NEW_TOKENS}
    began = now()
    with patch.object(vllm, "running_vllm", timed):
        regenerate(RegenerateConfig(target=options.target, data=str(sample), out=str(path), **engine))
    ready, finished = marks
    return {"answers": count, "answers_s": round(finished - ready, 1), "engine_start_up_s": round(ready - began)}


def try_specforge(options: argparse.Namespace, judge: Judge) -> Iterator[Figures]:
    path = options.out / "specforge.jsonl"
    answers = write_answers(options, path, options.peer_answers, _ONE_COPY)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for rate in options.peer_learning_rates:
        recipe = peers.SpecForgeRecipe("dpace", rate)
        out = options.out / f"specforge-{rate}"
        for folder, figures in peers.train_specforge(judge.source, rows, options.peer_steps, out, recipe):
            yield {"learning_rate": rate, **answers, **figures, **judge(folder)}
        start_afresh()


def try_draftline(options: argparse.Namespace, judge: Judge) -> Iterator[Figures]:
    path = options.out / "draftline.jsonl"
    answers = write_answers(options, path, options.answers, None)
    for name, flags in (run.split("=", 1) for run in options.runs):
        given = [f"--target={options.target}", f"--data={path}", f"--out={options.out / name}"]
        figures = run_ours(judge.source, given + shlex.split(flags))
        yield {"flags": flags, **answers, **figures, **judge(options.out / name / "drafter")}
        start_afresh()


def gpu_seconds(figures: Figures) -> float:
    """Training includes the features."""
    return figures["answers_s"] + figures["training_s"]


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True)
    judge = Judge(Source.open(TargetOptions(target=options.target)), options.test_prompts)
    tries = {"specforge": list(try_specforge(options, judge)), "draftline": list(try_draftline(options, judge))}
    goal = max(figures["all_prompts"] for figures in tries["specforge"])
    bills = {}
    for side, runs in tries.items():
        bills[side] = min((gpu_seconds(run) for run in runs if run["all_prompts"] >= goal), default=None)
    report({"tries": tries, "goal": goal, "gpu_seconds": bills}, options.json)


if __name__ == "__main__":
    main()
