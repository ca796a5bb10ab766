"""One side of `benchmarks.answers`, as a script: `answer_sides.py SIDE FOLDER`.

It starts up, marks itself ready, waits for a line on standard input, is timed, and writes its result. Imports are
local, because a side may run in vLLM's own environment or on an earlier draftline.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_WARM_UP_PROMPTS = 64
_WARM_UP_TOKENS = 8
_PREFILL_LENGTH = 4096  # as in workload T
_PREFILL_WARM_UP_DOCUMENTS = 8
_PREFILL_TOKEN_IDS = range(32000)


class Side:
    """The job that all sides share, and this side's clock."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.job = json.loads((folder / "job.json").read_text())
        self.out = folder / f"{name}.jsonl"
        self.began = time.perf_counter()
        self.start_up_seconds = 0.0
        self.seconds = 0.0
        self.further_figures: dict[str, float] = {}

    def warm_up_prompts(self) -> list[list[int]]:
        """Reversed, so that they leave nothing useful in a prefix cache."""
        return [prompt[::-1] for prompt in self.job["prompts"][:_WARM_UP_PROMPTS]]

    def start_clock(self) -> None:
        """Wait for this side's turn."""
        self.start_up_seconds = time.perf_counter() - self.began
        (self.folder / f"{self.name}.ready").touch()
        if not sys.stdin.readline():
            sys.exit("The benchmark has ended.")
        self.began = time.perf_counter()

    def stop_clock(self) -> None:
        self.seconds = time.perf_counter() - self.began

    def regenerate(self, data: str, **options: Any) -> list[int]:
        """Run the command, and return the answers' lengths."""
        from draftline.api import regenerate
        from draftline.config import RegenerateConfig

        shared = {name: self.job[name] for name in ("target", "max_new_tokens")}
        regenerate(RegenerateConfig(data=str(self.folder / data), out=str(self.out), **shared, **options))
        with self.out.open() as file:
            return [len(json.loads(line)["messages"][-1]["token_ids"]) for line in file]


def run_regenerate(side: Side) -> list[int]:
    """The command with its own vLLM, from when the engine is warm until the last row is written."""
    from draftline.engine.client import LoopbackClient
    from draftline.engine.protocol import completion_request
    from draftline.generate import vllm

    running_vllm = vllm.running_vllm

    @contextmanager
    def timed(*arguments: Any) -> Any:
        with running_vllm(*arguments) as servers:
            client = LoopbackClient(servers[0].url, servers[0].key)
            bodies = [completion_request(prompt, _WARM_UP_TOKENS, 0.0, 0, ()) for prompt in side.warm_up_prompts()]
            with ThreadPoolExecutor(len(bodies)) as pool:
                list(pool.map(client.complete, bodies))
            side.start_clock()
            yield servers
            side.stop_clock()

    vllm.running_vllm = timed
    return side.regenerate("prompts.jsonl", engine="vllm", **side.job["regenerate"])


def run_offline(side: Side) -> list[int]:
    """vLLM's offline API, given token ids and spared the decoding of text."""
    from vllm import LLM, SamplingParams

    engine = LLM(**side.job["offline"])

    def answer(prompts: list[list[int]], max_tokens: int) -> list[int]:
        stop_tokens = side.job["stop_tokens"]
        settings = SamplingParams(temperature=0, max_tokens=max_tokens, stop_token_ids=stop_tokens, detokenize=False)
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    answer(side.warm_up_prompts(), _WARM_UP_TOKENS)
    side.start_clock()
    lengths = answer(side.job["prompts"], side.job["max_new_tokens"])
    side.stop_clock()
    if num_documents := side.job["prefill_documents"]:
        _prefill_rate(answer, _PREFILL_WARM_UP_DOCUMENTS)
        side.further_figures["prefill_tokens_per_second"] = round(_prefill_rate(answer, num_documents))
    return lengths


def _prefill_rate(answer: Callable[[list[list[int]], int], list[int]], num_documents: int) -> float:
    """Tokens/s over new random documents, each of which gets an answer of one token."""
    documents = [random.choices(_PREFILL_TOKEN_IDS, k=_PREFILL_LENGTH) for _ in range(num_documents)]
    began = time.perf_counter()
    answer(documents, 1)
    return num_documents * _PREFILL_LENGTH / (time.perf_counter() - began)


def run_builtin(side: Side) -> list[int]:
    from draftline.generate import local

    return _time_after_loading(side, local, engine="builtin")


def run_release(side: Side) -> list[int]:
    from draftline.regenerate import local

    return _time_after_loading(side, local)


def _time_after_loading(side: Side, module: Any, **options: Any) -> list[int]:
    """The command with the built-in writer, which loads its model through `module.load_model`."""
    load_model = module.load_model

    def load_then_start(*arguments: Any) -> Any:
        model = load_model(*arguments)
        side.start_clock()
        return model

    module.load_model = load_then_start
    lengths = side.regenerate("fewer-prompts.jsonl", **options)
    side.stop_clock()
    return lengths


def run_continuous(side: Side) -> list[int]:
    """transformers' continuous batching, with whichever attention it finds."""
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    job = side.job
    model = AutoModelForCausalLM.from_pretrained(job["target"], dtype=torch.bfloat16, device_map="auto")
    model.generation_config = GenerationConfig(
        max_new_tokens=job["max_new_tokens"], do_sample=False, eos_token_id=job["stop_tokens"]
    )
    batching = ContinuousBatchingConfig(**job["continuous"])
    side.start_clock()
    prompts = job["prompts"][: job["num_fewer_prompts"]]
    results = model.generate_batch(prompts, model.generation_config, batching, warmup=False)
    side.stop_clock()
    return [len(result.generated_tokens) for result in results.values()]


SIDES = {
    "regenerate": run_regenerate,
    "offline": run_offline,
    "builtin": run_builtin,
    "continuous": run_continuous,
    "release": run_release,
}


def main() -> None:
    side = Side(sys.argv[1], Path(sys.argv[2]))
    lengths = SIDES[side.name](side)
    result = {"lengths": lengths, "seconds": side.seconds, "start_up_seconds": side.start_up_seconds}
    result["further_figures"] = side.further_figures
    (side.folder / f"{side.name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
