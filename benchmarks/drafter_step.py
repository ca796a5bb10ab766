"""The drafter's training step beside its peers': time, memory, profile, scaling, start-up, and `plan`'s forecast.

A step is one batch forward and backward, and the update by each side's default optimizer: Muon for us, AdamW for the
peers. Our step with AdamW is timed too. Each side runs in a process of its own, one after the other. Without a GPU,
a tiny size runs.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import DEVICE, milliseconds, now, peak_gib, profile, report, start_afresh
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS, Workload
from draftline.distributed.group import RankGroup
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.initial_weights import initial_weights
from draftline.drafter.model import Drafter
from draftline.forecast.costs import DrafterCost
from draftline.forecast.measure import measure_device
from draftline.forecast.memory import StepShape
from draftline.run.recipe import DEFAULT_MOMENTUM, DEFAULT_OPTIMIZER
from draftline.system.gpus import DeviceSpec
from draftline.target.weights import SharedWeights
from draftline.train.optimizer import Optimizer
from draftline.train.step import Step, StepOptions

_ON_GPU = DEVICE.type == "cuda"
_MAIN = WORKLOADS["D" if _ON_GPU else "tiny"]
_SMALL = WORKLOADS["Q" if _ON_GPU else "tiny"]
_OTHERS = {"D as DFlash2": replace(_MAIN, spec=replace(_MAIN.spec, architecture=DFlash2())), "Q": _SMALL}


def step_times(forward_backward_ms: float, update_ms: float) -> dict[str, float]:
    """The time of a whole step, and of its two halves."""
    return {
        "step_ms": round(forward_backward_ms + update_ms, 2),
        "forward_backward_ms": forward_backward_ms,
        "update_ms": update_ms,
    }


class Ours:
    """What `train` builds, on random weights and features."""

    def __init__(self, workload: Workload, precision: str, optimizer: str = DEFAULT_OPTIMIZER) -> None:
        self.fp8 = precision == "fp8"
        spec = workload.spec
        table = torch.empty(spec.vocab_size, spec.hidden_size, device=DEVICE, dtype=torch.bfloat16)
        table = table.normal_(std=0.02).cpu()
        self.shared_weights = SharedWeights(table, table)
        self.drafter = Drafter(spec, DEVICE, torch.bfloat16)
        self.optimizer = Optimizer(self.drafter, RankGroup(), optimizer, DEFAULT_MOMENTUM)
        self.optimizer.start(initial_weights(self.optimizer.own_shapes(), table, seed=0))
        self.build(workload)

    def build(self, workload: Workload, **options: Any) -> None:
        """Make the step for a workload of the same drafter, in place of the last one."""
        self.batch = workload.batch()
        vars(self).pop("step", None)
        start_afresh()
        step_options = StepOptions(
            token_budget=len(self.batch.tokens),
            num_anchors=len(self.batch.anchors),
            longest_document=workload.length,
            attention="triton" if _ON_GPU else "sdpa",
            fp8=self.fp8,
            **options,
        )
        self.step = Step(self.drafter, self.shared_weights, self.optimizer.gradients, step_options)
        self.step.features.normal_()

    def forward_backward(self) -> None:
        """Quantising the weights counts here in full, as it does when a step has one batch."""
        self.step.weights_changed()
        self.step.run(self.batch)

    def update(self) -> None:
        """Read the sums back and update the weights, as `train` does."""
        squared_norm = self.optimizer.reduce()
        loss, weight, *_, squared_norm = torch.cat([self.step.totals, squared_norm[None]]).tolist()
        self.step.totals.zero_()
        self.loss = loss / weight
        self.optimizer.update(1e-5, weight, squared_norm**0.5 / weight)

    def time(self, repeats: int = 10, warm_up: int = 3) -> dict[str, float]:
        times = milliseconds(self.forward_backward, self.update, repeats=repeats, warm_up=warm_up)
        return {**step_times(*times), "peak_gib": peak_gib(), "loss": self.loss}

    def study(self, workload: Workload) -> dict[str, Any]:
        """Time and profile the step, then time it without its CUDA graph and in eager mode."""
        figures: dict[str, Any] = self.time()
        figures["tflops"] = workload.tflop() / figures["forward_backward_ms"] * 1000
        figures["profile_ms"] = profile(self.forward_backward)
        figures["update_profile_ms"] = profile(self.update)
        self.step.graphs = {}
        figures["without_graph_ms"] = self.time(4, 1)["forward_backward_ms"]
        if not self.fp8:
            self.build(workload, eager=True)
            figures["eager_ms"] = self.time(4, 1)["forward_backward_ms"]
        return figures


def measure_side(side: str, began: float) -> dict[str, Any]:
    """Measure a peer, or our step in the precision `side`, in a process that was started at the time `began`."""
    if side in PEERS:
        halves = PEERS[side](_MAIN)
        start_afresh()
        times = milliseconds(*halves)
        return {**step_times(*times), "peak_gib": peak_gib()}
    imported = time.time()
    ours = Ours(_MAIN, side)
    ours.forward_backward()
    ours.update()
    now()  # waits for the device
    figures: dict[str, Any] = {
        "first_step_s": round(time.time() - began, 1),
        "of_which_imports_s": round(imported - began, 1),
    }
    if os.environ.get("FIRST_STEP_ONLY"):
        return figures
    figures["D"] = ours.study(_MAIN)
    larger = {"12 documents": replace(_MAIN, num_documents=12)}
    if side == "bf16":
        larger["one document 8 times as long"] = replace(_MAIN, length=8 * _MAIN.length, anchors=8 * _MAIN.anchors)
    for name, workload in larger.items():
        ours.build(workload)
        figures[name] = ours.time(repeats=1, warm_up=0)  # the capture has warmed it up
    del ours
    start_afresh()
    figures["D with AdamW"] = Ours(_MAIN, side, "adamw").time(repeats=4, warm_up=1)
    for name, workload in _OTHERS.items():
        start_afresh()
        figures[name] = Ours(workload, side).study(workload)
    return figures


def run_side(side: str, limit: float, **environment: str) -> dict[str, Any]:
    """Run `measure_side` in a child process, for at most `limit` seconds."""
    command = [sys.executable, "-m", "benchmarks.drafter_step", "--side", side, "--began", str(time.time())]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            output = process.communicate(timeout=limit)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return {"failed": f"not finished after {limit:.0f} s"}
    if process.returncode:
        return {"failed": f"exit status {process.returncode}"}
    print(side, output.splitlines()[-1].decode(), file=sys.stderr, flush=True)
    return json.loads(output.splitlines()[-1])


def forecast(workload: Workload, precision: str, device: DeviceSpec, measured: dict[str, Any]) -> dict[str, float]:
    """What `plan` expects of the same step, and that over what was measured."""
    num_anchors = workload.num_documents * workload.anchors
    shape = StepShape(workload.spec, workload.num_documents * workload.length, num_anchors, precision)
    cost = DrafterCost(shape, DEFAULT_OPTIMIZER, device)
    memory_plan = shape.choose_memory_plan(None, None)
    step_ms = 1000 * (cost.batch_seconds(memory_plan, num_anchors, workload.length / 2) + cost.update_seconds(1))
    gib = (cost.resident_bytes(1) + shape.activation_bytes(memory_plan)) / 2**30
    return {
        "step_ms": round(step_ms, 1),
        "peak_gib": round(gib, 2),
        "time_ratio": round(step_ms / measured["step_ms"], 2),
        "memory_ratio": measured["peak_gib"] and round(gib / measured["peak_gib"], 2),
    }


def speedups(ours: dict[str, Any], peer: dict[str, Any]) -> dict[str, float]:
    """The peer's time over ours, for a whole step and for each half."""
    parts = ("step", "forward_backward", "update")
    return {part: round(peer[f"{part}_ms"] / ours[f"{part}_ms"], 2) for part in parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["specforge"])
    parser.add_argument("--limit", type=float, default=300, help="seconds for each side")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--began", type=float, default=time.time(), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure_side(arguments.side, arguments.began)))
        return

    device = measure_device(DEVICE)
    results: dict[str, Any] = {"ceiling_tflops": device.tflops, "bandwidth_gb_s": round(device.bandwidth / 1e9)}
    print(results, file=sys.stderr, flush=True)
    start_afresh()
    results |= {peer: run_side(peer, arguments.limit) for peer in arguments.peers}
    results["bf16"] = run_side("bf16", arguments.limit)
    with tempfile.TemporaryDirectory() as cache:  # FP8 has more kernels to compile and to load, so it starts cold
        results["fp8"] = run_side("fp8", arguments.limit, TRITON_CACHE_DIR=cache)
        results["warm_cache"] = run_side("fp8", arguments.limit, TRITON_CACHE_DIR=cache, FIRST_STEP_ONLY="1")
    for precision in ("bf16", "fp8"):
        ours = results[precision]
        if "failed" in ours:
            continue
        if precision in device.tflops:
            for name, workload in ({"D": _MAIN} | _OTHERS).items():
                figures = ours[name]
                figures["share_of_ceiling"] = round(figures["tflops"] / device.tflops[precision], 3)
                figures["forecast"] = forecast(workload, precision, device, figures)
        for peer in arguments.peers:
            if "failed" not in results[peer]:
                ours[f"times_{peer}"] = speedups(ours["D"], results[peer])
                ours[f"times_{peer}_with_adamw"] = speedups(ours["D with AdamW"], results[peer])
    report(results, arguments.json)


if __name__ == "__main__":
    main()
