"""Time and memory to prepare many conversations, from nothing and from the cache.

    python benchmarks/prepare.py [--target MODEL] [--records 100000 1000000] [--packing FILE]

Each figure is for a whole `draftline inspect`, start-up included. Memory is the largest sum of the resident sizes of
the command and its workers, which counts shared pages once for each process.
"""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from draftline.system.hardware import count_cores

SENTENCE = "the tide turns when the moon pulls water across shallow bays and every harbour keeps its own table of hours"


class Measurement(NamedTuple):
    """One run of `draftline inspect`."""

    report: dict
    seconds: float
    processor_seconds: float  # of all its processes
    peak_bytes: int


def write_conversations(path: Path, count: int) -> None:
    """Write short conversations, no two alike. One in eight has a second turn."""
    generator = random.Random(0)
    words = SENTENCE.split()

    def message(role: str, number: int, max_words: int) -> dict[str, str]:
        chosen = generator.choices(words, k=generator.randint(3, max_words))
        return {"role": role, "content": f"{number}: " + " ".join(chosen)}

    with path.open("w") as file:
        for number in range(count):
            messages = [message("user", number, 12), message("assistant", number, 30)]
            if number % 8 == 0:
                messages += [message("user", number, 12), message("assistant", number, 30)]
            file.write(json.dumps({"messages": messages}) + "\n")


def processor_seconds() -> float:
    """What this process's finished children have used."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def watch_memory(process: psutil.Popen) -> int:
    """Wait for `process`, and return the peak bytes of it and its workers."""
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(one.memory_info().rss for one in processes))
        time.sleep(0.25)
    return peak_bytes


def measure(target: str, data: Path, cache: Path) -> Measurement:
    """Run `draftline inspect` with `cache` as the user's cache folder."""
    from huggingface_hub.constants import HF_HOME

    command = [sys.executable, "-m", "draftline", "inspect", "--target", target, "--data", str(data), "--json"]
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        used_before = processor_seconds()
        process = psutil.Popen(command, env=environment, stdout=output, stderr=errors)
        peak_bytes = watch_memory(process)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(errors.read().decode())
        return Measurement(json.load(output), seconds, processor_seconds() - used_before, peak_bytes)


def packing(target: str, data: str, token_budget: int, scratch: Path) -> float:
    """The share of an epoch's batches that documents fill."""
    from draftline.config import TargetOptions
    from draftline.data.prepare import prepare
    from draftline.data.read.layouts import Columns
    from draftline.data.schedule import BatchSchedule
    from draftline.data.split import split_by_content
    from draftline.data.store import Documents
    from draftline.data.tokenise import Tokeniser
    from draftline.target.source import Source

    tokeniser = Tokeniser(Source.open(TargetOptions(target=target)).chat, Columns(), token_budget)
    documents = Documents(prepare([Path(data)], tokeniser, scratch).folder)
    training, _ = split_by_content(documents)
    batches = BatchSchedule(documents, training, token_budget, num_anchors=1, seed=0).epoch(0)
    return documents.lengths[training].sum() / (len(batches) * token_budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--packing", metavar="FILE", help="also report how well this file fills batches of 8,192")
    arguments = parser.parse_args()
    print(f"{count_cores()} cores", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        for count in arguments.records:
            write_conversations(data, count)
            for run in ("first", "second"):
                report, seconds, used, peak = measure(arguments.target, data, Path(folder, "cache"))
                assert report["kept"] == count
                print(
                    f"{count:>9,} records, {report['tokens']:>11,} tokens, {run:>6} run: "
                    f"{seconds:6.1f} s, {used:6.1f} processor s, {peak / 2**30:.2f} GiB",
                    flush=True,
                )
        if arguments.packing:
            print(f"Packing fills {packing(arguments.target, arguments.packing, 8192, Path(folder)):.2%}.")


if __name__ == "__main__":
    main()
