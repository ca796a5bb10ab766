"""The real `train` command on examples/qwen3.6-27b.toml, with a random target of full size, on one large GPU.

The target is stored as published FP8 checkpoints are, which takes 28 GiB of disk; a finished run takes 23 more.
Colocated, the roles take turns, so each one's rate is its own. With --target-ranks=1 they share the GPU in two
processes: then only their memory means anything. Flags that this script does not know go to `train`.

A step here is one batch, which therefore bears a whole update. With --batches-per-step=3 it is the example's own step.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5ForCausalLM

from benchmarks.measuring import DEVICE, report, start_afresh
from benchmarks.shards import write_shards
from benchmarks.workloads import target_config
from tests import tiny

_BLOCK = 128
_TENSORS_PER_SHARD = 32
_RECIPE = Path(__file__).parents[1] / "examples/qwen3.6-27b.toml"


def stored(name: str, like: torch.Tensor) -> dict[str, torch.Tensor]:
    """Random values of the size that transformers starts a model with."""
    values = torch.randn(like.shape, device=DEVICE) * 0.02
    if name.endswith(("linear_attn.norm.weight", "dt_bias")):
        values += 1
    if ".layers." not in name or like.ndim != 2 or any(size % _BLOCK for size in like.shape):
        return {name: values.bfloat16().cpu()}
    blocks = values.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {
        name: (blocks / scales).to(torch.float8_e4m3fn).view(like.shape).cpu(),
        f"{name}_scale_inv": scales[:, 0, :, 0].cpu(),
    }


def write_target(folder: Path) -> None:
    """Write the random target and a tokenizer of bytes."""
    config = target_config(tiny=DEVICE.type != "cuda")
    with torch.device("meta"):
        shapes = Qwen3_5ForCausalLM(config).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    shard_of = write_shards(folder, shapes, stored, _TENSORS_PER_SHARD)
    plain = [
        name.removesuffix(".weight")
        for name, like in shapes.items()
        if like.ndim == 2 and f"{name}_scale_inv" not in shard_of
    ]
    config.quantization_config = {
        "quant_method": "fp8",
        "weight_block_size": [_BLOCK] * 2,
        "modules_to_not_convert": plain,
    }
    config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    start_afresh()


def write_data(path: Path) -> None:
    """Documents a little over the length limit, a token being a byte."""
    draw = random.Random(0)
    records = []
    for number in range(97):
        records.append({"prompt": f"{number:03}", "response": "".join(draw.choices("abcdefgh ", k=4200))})
    tiny.write_jsonl(path, records)


def train(flags: list[str], metrics: Path, kill_after: int | None) -> int:
    """Run `train` on the example, until it ends or `metrics` has `kill_after` rows. Returns its exit status."""
    command = [sys.executable, "-m", "draftline", "train", f"--config={_RECIPE}"]
    command += ["--target-ranks=0", "--drafter-ranks=1", "--batches-per-step=1", "--steps=5", *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as run:
        while run.poll() is None:
            time.sleep(0.2)
            if kill_after and metrics.exists() and metrics.read_text().count("\n") >= kill_after:
                run.kill()
    return run.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, required=True, help="for the target and the data, which are kept")
    parser.add_argument("--out", type=Path, required=True, help="a new run folder")
    parser.add_argument("--kill-after", type=int, help="end the run after this step, without saving")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments, flags = parser.parse_known_args()
    target = arguments.folder / "target"
    data = arguments.folder / "chat.jsonl"
    metrics = arguments.out / "metrics.jsonl"
    if not data.exists():
        write_target(target)
        write_data(data)

    paths = [f"--target={target}", f"--data={data}", f"--out={arguments.out}"]
    exit_status = train([*paths, *flags], metrics, arguments.kill_after)
    if not metrics.exists():  # `train` has said why
        sys.exit(exit_status)
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    last = rows[-1]
    results = {"flags": flags, "exit_status": exit_status, "losses": [row["loss"] for row in rows], "last_step": last}
    is_colocated = "target_waiting" not in last
    if is_colocated:
        projected = min(5 * last["target_tokens_per_second"], 3 * last["drafter_tokens_per_second"])
        results["projected_5_and_3_tokens_per_second"] = projected
    report(results, arguments.json)


if __name__ == "__main__":
    main()
