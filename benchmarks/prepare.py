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

import psutil

from draftline.system.hardware import count_cores

SENTENCE = "the tide turns when the moon pulls water across shallow bays and every harbour keeps its own table of hours"


def write_conversations(path: Path, count: int) -> None:
    """Short ones, no two alike; one in eight has a second turn."""
    draw, words = random.Random(0), SENTENCE.split()
    with path.open("w") as file:
        for number in range(count):
            messages = [
                {"role": role, "content": f"{number}: " + " ".join(draw.choices(words, k=draw.randint(3, most)))}
                for role, most in (("user", 12), ("assistant", 30)) * (1 + (number % 8 == 0))
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(target: str, data: Path, cache: Path) -> tuple[dict, float, float, int]:
    """The command's report, its seconds, the processor seconds of all its processes, and its peak bytes."""
    from huggingface_hub.constants import HF_HOME

    command = [sys.executable, "-m", "draftline", "inspect", "--target", target, "--data", str(data), "--json"]
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start, used, peak = time.perf_counter(), processor_seconds(), 0
        process = psutil.Popen(command, env=environment, stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
            time.sleep(0.25)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(errors.read().decode())
        return json.load(output), seconds, processor_seconds() - used, peak


def packing(target: str, data: str, token_budget: int, scratch: Path) -> float:
    """The share of an epoch's batches that documents fill."""
    from draftline.config import TargetOptions
    from draftline.data.prepare import prepare
    from draftline.data.read.layouts import Columns
    from draftline.data.schedule import BatchSchedule
    from draftline.data.split import split_by_record
    from draftline.data.store import Documents
    from draftline.data.tokenise import Tokeniser
    from draftline.target.source import Source

    tokeniser = Tokeniser(Source.open(TargetOptions(target=target)).chat, Columns(), token_budget)
    documents = Documents(prepare([Path(data)], tokeniser, scratch).folder)
    training, _ = split_by_record(documents)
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
