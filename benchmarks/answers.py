"""Tokens/s of `regenerate` against vLLM's offline API and the built-in writer, each beside its forecast.

    python -m benchmarks.answers --target HuggingFaceTB/SmolLM2-360M-Instruct --prompts P.jsonl --out DIR
    python -m benchmarks.answers --random-27b --target FOLDER_WITH_A_TOKENIZER --precision fp8 --prompts P.jsonl \
        --num-prompts 640 --max-new-tokens 128 --out DIR

The sides start together on one GPU, and are then timed one after another. Both vLLM sides get a cache of the same
fixed size, which also skips the memory profiling that the other's allocations would upset.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks import answer_sides
from benchmarks.questions import read_questions
from benchmarks.workloads import target_config
from draftline.config import TargetOptions
from draftline.data.read.conversations import Conversation
from draftline.engine import vllm_arguments
from draftline.generate import cost
from draftline.system.hardware import describe_device, pick_device
from draftline.target.serving import describe_served_model
from draftline.target.source import Source

_VLLM_SIDES = ("regenerate", "offline")
_WORKSPACE_BYTES = 7 << 30  # of each vLLM side, beside its weights and cache
_CONTINUOUS = '{"max_requests_per_batch": 128, "max_batch_tokens": 1024, "num_blocks": 1024}'


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", required=True)
    parser.add_argument("--random-27b", action="store_true", help="Qwen3.6-27B's shape, with the target's tokenizer")
    parser.add_argument("--prompts", required=True, type=Path, help="repeated if there are too few")
    parser.add_argument("--out", required=True, type=Path, help="a new folder for logs and results")
    parser.add_argument("--sides", nargs="+", choices=answer_sides.SIDES, default=list(_VLLM_SIDES))
    parser.add_argument("--num-prompts", type=int, default=6000)
    parser.add_argument("--fewer-prompts", type=int, default=1024, help="for the sides without vLLM")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--precision", choices=("bf16", "fp8"), default="bf16", help="of the vLLM sides")
    parser.add_argument("--prefill-documents", type=int, default=0, help="the offline side also prefills so many")
    parser.add_argument("--cache-gib", type=float, help="of each vLLM side (default: half of what is left)")
    parser.add_argument("--vllm", help="its executable, as for `regenerate`")
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that can import vLLM")
    parser.add_argument("--release", help="the src folder of draftline 0.1.0, for that side")
    parser.add_argument("--continuous", default=_CONTINUOUS, help="that side's ContinuousBatchingConfig, as JSON")
    return parser.parse_args()


def write_random_27b(folder: Path, tokenizer: Any) -> str:
    """A config in the vision wrapper, for vLLM to fill with random weights. Ids beyond the tokenizer have no text."""
    text = target_config(tiny=False).to_diff_dict()
    text.update(max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id, dtype="bfloat16")
    text["rope_parameters"]["mrope_interleaved"] = True
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": {"out_hidden_size": text["hidden_size"]},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save_pretrained(folder)
    save_file({"placeholder": torch.zeros(1)}, folder / "model.safetensors")  # the job digest reads a weight file
    return str(folder)


def open_target(options: argparse.Namespace, folder: Path) -> Source:
    """--target or, with --random-27b, a random 27B with its tokenizer, written under `folder`."""
    source = Source.open(TargetOptions(target=options.target))
    if not options.random_27b:
        return source
    return Source.open(TargetOptions(target=write_random_27b(folder / "target", source.tokenizer)))


class Benchmark:
    """One run: the work, the settings that make the sides equal, and their results."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder = options.out.absolute()
        self.folder.mkdir(parents=True)
        self.source = open_target(options, self.folder)
        self.model = describe_served_model(self.source)
        self.device = describe_device(pick_device(None))
        self.prompts = self._write_prompts()
        spare = 0.48 * self.device.memory - self.model.weight_bytes(options.precision) - _WORKSPACE_BYTES
        self.cache_bytes = max(1 << 30, int(spare))
        if options.cache_gib:
            self.cache_bytes = int(options.cache_gib * 2**30)

    def _write_prompts(self) -> list[list[int]]:
        """Write the data files, of one turn each, and return the prompts' tokens."""
        questions = list(islice(cycle(read_questions(self.options.prompts)), self.options.num_prompts))
        lines = [json.dumps({"messages": [question]}) + "\n" for question in questions]
        (self.folder / "prompts.jsonl").write_text("".join(lines))
        (self.folder / "fewer-prompts.jsonl").write_text("".join(lines[: self.options.fewer_prompts]))
        return [self.source.chat.open_turn(Conversation([question])) for question in questions]

    def max_sequences(self, num_tokens: float) -> int:
        """How many sequences of this length one vLLM side runs at a time."""
        precision = self.options.precision
        unused = vllm_arguments.cache_room(self.model, self.device, precision) - self.cache_bytes
        num_that_fit = vllm_arguments.sequences_that_fit(
            self.model, self.device, precision, num_tokens=num_tokens, drafter_bytes=unused
        )
        num_that_fit = vllm_arguments.round_to_graph_size(num_that_fit)
        return min(num_that_fit, vllm_arguments.offline_batch_limits(self.device).max_sequences)

    def write_job(self) -> None:
        options = self.options
        target = str(self.source.shards[0].parent)
        # With a fixed cache, the share only sets how much must be free at the start.
        shared: dict[str, Any] = {"kv_cache_memory_bytes": self.cache_bytes, "gpu_memory_utilization": 0.05}
        if self.model.has_recurrent_layers:
            shared.update(max_num_seqs=self.max_sequences(1), gdn_prefill_backend="triton")
        if options.random_27b:
            shared["load_format"] = "dummy"
        offline = {"model": target, "dtype": "bfloat16", "generation_config": "vllm", "max_model_len": -1, **shared}
        if options.precision == "fp8" and not self.model.quantisation:
            offline["quantization"] = "fp8_per_channel"
        if self.model.has_vision_tower:
            offline["language_model_only"] = True
        flags = shlex.join(f"--{name.replace('_', '-')}={value}" for name, value in shared.items())
        job = {
            "target": target,
            "prompts": self.prompts,
            "num_fewer_prompts": options.fewer_prompts,
            "max_new_tokens": options.max_new_tokens,
            "prefill_documents": options.prefill_documents,
            "stop_tokens": sorted(self.source.stop_tokens),
            "regenerate": {"vllm": options.vllm, "engine_args": flags, "target_precision": options.precision},
            "offline": offline,
            "continuous": json.loads(options.continuous),
        }
        (self.folder / "job.json").write_text(json.dumps(job))

    def start(self, side: str) -> subprocess.Popen[bytes]:
        python = sys.executable
        environment = dict(os.environ, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        environment["CUDA_VISIBLE_DEVICES"] = vllm_arguments.visible_gpus(1)[0]
        # Two engines must not compile into one folder at once.
        environment["VLLM_CACHE_ROOT"] = str(Path.home() / ".cache" / f"vllm-{side}")
        if side == "offline":
            python = self.options.vllm_python
        if side == "release":
            environment["PYTHONPATH"] = os.pathsep.join([self.options.release, os.environ.get("PYTHONPATH", "")])
        command = [python, "-P", answer_sides.__file__, side, str(self.folder)]
        with (self.folder / f"{side}.log").open("wb") as log:
            return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def run(self) -> None:
        """Start all sides, wait until none is still starting, and time each. The vLLM sides free their memory first."""
        self.write_job()
        processes = {side: self.start(side) for side in answer_sides.SIDES if side in self.options.sides}
        for side, process in processes.items():
            while process.poll() is None and not (self.folder / f"{side}.ready").exists():
                time.sleep(0.2)
        for side, process in processes.items():
            process.communicate(b"\n")
            print(json.dumps(self.describe(side)), flush=True)

    def describe(self, side: str) -> dict[str, Any]:
        path = self.folder / f"{side}.json"
        if not path.exists():
            return {"side": side, "failed": (self.folder / f"{side}.log").read_text(errors="replace")[-2000:]}
        result = json.loads(path.read_text())
        lengths = result["lengths"]
        prompt_tokens = statistics.fmean(map(len, self.prompts[: len(lengths)]))
        work = cost.AnswerWork(len(lengths), round(prompt_tokens), round(statistics.fmean(lengths)), max(lengths))
        return {
            "side": side,
            "device": self.device.name,
            "tokens_per_second": round(sum(lengths) / result["seconds"]),
            "seconds": round(result["seconds"], 2),
            "start_up_seconds": round(result["start_up_seconds"]),
            **self.forecast(side, work),
            **work._asdict(),
            **result["further_figures"],
        }

    def forecast(self, side: str, work: cost.AnswerWork) -> dict[str, float]:
        if side == "builtin":
            return {"forecast_seconds": round(cost.builtin_seconds(work, self.model, self.device, None), 2)}
        if side not in _VLLM_SIDES:
            return {}
        max_sequences = self.max_sequences(work.prompt_tokens + work.answer_tokens)
        decoding = cost.vllm_cost(self.model, self.device, self.options.precision)
        seconds = decoding.answer_seconds(work, max_sequences) + decoding.tail_seconds(work)
        return {"forecast_seconds": round(seconds, 2), "max_sequences": max_sequences}


if __name__ == "__main__":
    Benchmark(parse_arguments()).run()
