"""Tokens/s at which vLLM's features reach a drafter's buffer, against the same vLLM's plain prefill; and host memory.

    python -m benchmarks.engine_features --target HuggingFaceTB/SmolLM2-360M-Instruct --out DIR
    python -m benchmarks.engine_features --random-27b --target FOLDER_WITH_A_TOKENIZER --precision fp8 --out DIR

Both servers get the same documents, of random tokens and lengths, and the same flags but for the export. They start
together on one GPU, unless --one-at-a-time is given, and are timed one after the other. A 27B needs that on 80 GB.
"""

import argparse
import json
import shlex
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.answers import open_target
from draftline.config import TrainConfig
from draftline.data.schedule import Batch, assemble
from draftline.engine import export_folder, vllm_arguments
from draftline.engine.client import LoopbackClient
from draftline.engine.protocol import completion_request
from draftline.engine.vllm_process import VllmServer, running_vllm
from draftline.system.hardware import describe_device, pick_device
from draftline.target.exported.features import count_batches_in_flight
from draftline.target.exported.start import (
    EngineGpus,
    Engines,
    connected,
    describe_export,
    require_vllm,
    running_engines,
)
from draftline.target.request import LoadRequest

_NUM_TAPS = 5
_WARM_UP_BATCHES = 2
_PLAIN_REQUESTS = 256
_PLAIN_CACHE_BYTES = 10 << 30
_GIB = 2**30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", required=True)
    parser.add_argument("--random-27b", action="store_true", help="Qwen3.6-27B's shape, with the target's tokenizer")
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the logs")
    parser.add_argument("--precision", choices=("bf16", "fp8"), default="bf16")
    parser.add_argument("--token-budget", type=int, default=49152)
    parser.add_argument("--batches", type=int, default=8, help="that are timed")
    parser.add_argument("--max-length", type=int, default=2048, help="lengths are uniform, from 64 up to this")
    parser.add_argument("--one-at-a-time", action="store_true")
    parser.add_argument("--vllm", help="its executable, as for `train`")
    parser.add_argument("--engine-args", default="", help="for both servers")
    return parser.parse_args()


def random_batch(random: np.random.RandomState, token_budget: int, max_length: int, vocab_size: int) -> Batch:
    documents = []
    room = token_budget
    while room:
        length = min(room, random.randint(min(64, max_length), max_length + 1))
        documents.append((random.randint(vocab_size, size=length), np.ones(length, bool)))
        room -= length
    return assemble(documents, token_budget)


class MemoryWatch(threading.Thread):
    """Samples the host memory of this process, of its children, and of the files in flight."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.samples: list[tuple[int, int, int]] = []
        self.done = threading.Event()
        self._used_before = shutil.disk_usage(export_folder.MEMORY_FILE_SYSTEM).used

    def run(self) -> None:
        own = psutil.Process()
        children = own.children(recursive=True)
        while not self.done.is_set():
            with suppress(psutil.Error):
                files = shutil.disk_usage(export_folder.MEMORY_FILE_SYSTEM).used - self._used_before
                engine = sum(child.memory_info().rss for child in children)
                self.samples.append((own.memory_info().rss, engine, files))
            self.done.wait(0.05)

    def peaks(self) -> dict[str, list[float]]:
        """In GiB, for the first and the second half of the time. Bounded memory does not grow between them."""
        self.done.set()
        self.join()
        halves = np.array_split(np.array(self.samples) / _GIB, 2)
        peaks = np.stack([half.max(0, initial=0) for half in halves], 1).round(2).tolist()
        return dict(zip(("reader_gib", "engine_gib", "files_gib"), peaks, strict=True))


class Benchmark:
    """The work, the two servers' settings, and their rates."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder = options.out.absolute()
        self.folder.mkdir(parents=True)
        self.source = open_target(options, self.folder)
        engine_arguments = []
        if options.random_27b:
            engine_arguments = ["--load-format=dummy", "--gdn-prefill-backend=triton"]
        engine_args = shlex.join(engine_arguments + shlex.split(options.engine_args)) or None
        self.config = TrainConfig(
            target=self.source.name, data="unread", out="unwritten", vllm=options.vllm, engine_args=engine_args
        )

        text = self.source.text
        self.device = pick_device(None)
        self.gpus = vllm_arguments.visible_gpus(min(1, torch.cuda.device_count()))
        self.taps = np.linspace(1, text.num_hidden_layers - 3, _NUM_TAPS).round().astype(int).tolist()
        self.export = describe_export(
            self.source, describe_device(self.device), options.precision, self.taps, options.max_length
        )
        random = np.random.RandomState(0)
        self.probe = random_batch(random, 170, 64, text.vocab_size)
        self.batches = [
            random_batch(random, options.token_budget, options.max_length, text.vocab_size)
            for _ in range(_WARM_UP_BATCHES + options.batches)
        ]

    def start_plain(self, stack: ExitStack) -> VllmServer:
        # With a fixed cache, the share only sets how much must be free at the start.
        arguments = self.export.prefill_arguments(tensor_parallel=1)
        arguments += [f"--kv-cache-memory-bytes={_PLAIN_CACHE_BYTES}", "--gpu-memory-utilization=0.3"]
        arguments += self.config.engine_arguments()
        variables = {"VLLM_CACHE_ROOT": str(Path.home() / ".cache/vllm-prefill")}  # two must not compile into one
        log_paths = [self.folder / "prefill.log"]
        executable = require_vllm(self.config)
        (server,) = stack.enter_context(
            running_vllm(executable, arguments, [self.gpus or None], log_paths, self.config.timeout, variables)
        )
        return server

    def start_export(self, stack: ExitStack) -> Engines:
        gpus = EngineGpus(self.gpus, is_shared=True)
        return stack.enter_context(running_engines(self.config, self.source, self.export, gpus, self.folder / "export"))

    def time_plain(self, server: VllmServer) -> float:
        client = LoopbackClient(server.url, server.key)

        def prefill(tokens: np.ndarray) -> None:
            client.send("/v1/completions", completion_request(tokens.tolist(), 1, 0.0, 0, ()))

        seconds = 0.0
        with ThreadPoolExecutor(_PLAIN_REQUESTS) as threads:
            for batches in (self.batches[:_WARM_UP_BATCHES], self.batches[_WARM_UP_BATCHES:]):
                documents = [batch.tokens[start:end] for batch in batches for start, end in batch.extents()]
                began = time.perf_counter()
                list(threads.map(prefill, documents))
                seconds = time.perf_counter() - began
        return self.options.batches * self.options.token_budget / seconds

    def time_export(self, engines: Engines) -> dict[str, Any]:
        """Like the plain side, the timed batches begin with an idle engine and end when the last has arrived."""
        token_budget = self.options.token_budget
        request = LoadRequest(self.source, self.taps, self.device, self.options.precision, self.probe, False)
        out = torch.empty(token_budget, _NUM_TAPS * self.source.text.hidden_size, dtype=request.dtype)
        out = out.to(self.device)
        batch_bytes = token_budget * self.export.bytes_per_token
        num_in_flight = count_batches_in_flight(batch_bytes, export_folder.room_for_files(batch_bytes))
        watch = MemoryWatch()
        watch.start()
        seconds = 0.0
        with connected(engines, request, self.config.timeout, lambda: None) as target:
            for batches in (self.batches[:_WARM_UP_BATCHES], self.batches[_WARM_UP_BATCHES:]):
                began = time.perf_counter()  # the second time, the pinned buffers come from torch's cache
                target.ask_ahead(iter(batches), token_budget, num_in_flight)
                for batch in batches:
                    target.write_features(batch, out)
                seconds = time.perf_counter() - began
        rate = self.options.batches * token_budget / seconds
        return {
            "export_tokens_per_second": round(rate),
            "gb_per_second": round(rate * self.export.bytes_per_token / 1e9, 2),
            "batches_in_flight": num_in_flight,
            **watch.peaks(),
        }

    def run(self) -> None:
        with ExitStack() as exporting, ThreadPoolExecutor(1) as starter:
            starting = None
            if not self.options.one_at_a_time:
                starting = starter.submit(self.start_export, exporting)
            with ExitStack() as plain:
                server = self.start_plain(plain)
                if starting:
                    starting.exception()  # waits; a failure is raised below, after the plain side has its figure
                plain_rate = self.time_plain(server)
            print(json.dumps({"device": self.export.device.name, "prefill_tokens_per_second": round(plain_rate)}))
            engines = starting.result() if starting else self.start_export(exporting)
            figures = self.time_export(engines)
        figures["share_of_prefill"] = round(figures["export_tokens_per_second"] / plain_rate, 3)
        print(json.dumps(figures))


if __name__ == "__main__":
    Benchmark(parse_arguments()).run()
