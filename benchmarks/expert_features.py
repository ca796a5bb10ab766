"""Features of a random model of Qwen3-30B-A3B's shape by our fast path, against vLLM's plain prefill.

    python -m benchmarks.expert_features --checkpoint FOLDER --out DIR

Both sides load one checkpoint and get the same documents, so they route alike. It is written to FOLDER unless it is
there already, and takes 29 GiB in FP8 and 57 in bf16. The sides run one after the other. Ours is loaded as `train`
loads it, and stops at the last tap; vLLM runs all the layers. Without a GPU, a tiny size runs.
"""

import argparse
import json
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks import engine_features
from benchmarks.measuring import DEVICE, now, peak_gib, profile, report, start_afresh
from benchmarks.shards import write_shards
from draftline.config import TargetOptions
from draftline.data.schedule import Batch, assemble
from draftline.kernels.rows import quantise
from draftline.target.fast import experts
from draftline.target.features import FeatureSource, load_target
from draftline.target.source import Source
from draftline.target.weights import Weights

_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_TINY = {"vocab_size": 512, "hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16, "head_dim": 16}

# A scale for each row of weights and each token, as in our own FP8.
_FP8_NUMBERS = {"type": "float", "num_bits": 8, "symmetric": True}
_FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _FP8_NUMBERS | {"strategy": "channel", "dynamic": False},
            "input_activations": _FP8_NUMBERS | {"strategy": "token", "dynamic": True},
        }
    },
}

_WEIGHT_STD = 0.02
# With a smaller embedding, random attention soon makes a document's tokens alike, and a few experts get them all.
_EMBEDDING_STD = 4.0
_TENSORS_PER_SHARD = 1024
_WARM_UP_BATCHES = 2  # as in engine_features.py, which times vLLM


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", required=True, type=Path)
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the logs and the figures")
    parser.add_argument("--sides", nargs="*", choices=("draftline", "vllm"), default=["draftline", "vllm"])
    parser.add_argument("--precision", choices=("bf16", "fp8"), default="fp8", help="also of a new checkpoint")
    parser.add_argument("--layers", type=int, default=48, help="of a new checkpoint")
    parser.add_argument("--token-budget", type=int, default=49152)
    parser.add_argument("--batches", type=int, default=4, help="that are timed for each workload")
    parser.add_argument("--max-length", type=int, default=4096, help="of the long documents; mixed ones reach half")
    parser.add_argument("--vllm", help="its executable, as for `train`")
    parser.add_argument("--engine-args", default="")
    if DEVICE.type != "cuda":
        parser.set_defaults(sides=["draftline"], layers=8, token_budget=512, max_length=256)
    return parser.parse_args()


def random_tensors(name: str, shape: tuple[int, ...], fp8: bool) -> dict[str, Tensor]:
    """What a checkpoint stores for one parameter."""
    if "norm" in name:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    weight = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    weight *= _EMBEDDING_STD if "embed" in name else _WEIGHT_STD
    if not fp8 or "_proj" not in name:
        return {name: weight.cpu()}
    values, scales = quantise(weight)
    return {name: values.cpu(), f"{name}_scale": scales[:, None].cpu()}


def write_checkpoint(folder: Path, num_layers: int, fp8: bool) -> None:
    """Write a seeded random model, with each expert's matrices stored apart, as Qwen publishes them."""
    config = _CONFIG | {"num_hidden_layers": num_layers}
    if DEVICE.type != "cuda":
        config |= _TINY
    if fp8:
        config["quantization_config"] = _FP8_CONFIG
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    source = Source.open(TargetOptions(target=str(folder)))
    source.tensors = {}  # none is stored yet
    shapes = Weights(source).expected_shapes()

    torch.manual_seed(0)
    write_shards(folder, shapes, partial(random_tensors, fp8=fp8), _TENSORS_PER_SHARD)


def make_workloads(options: argparse.Namespace, vocab_size: int) -> dict[str, list[Batch]]:
    """The batches of each workload, those for warming up first."""
    random = np.random.RandomState(0)
    length = options.max_length
    workloads: dict[str, list[Batch]] = {"long documents": [], "mixed documents": []}
    for _ in range(_WARM_UP_BATCHES + options.batches):
        rows = random.randint(vocab_size, size=(options.token_budget // length, length))
        documents = [(tokens, np.ones(length, bool)) for tokens in rows]
        workloads["long documents"].append(assemble(documents, options.token_budget))
        mixed = engine_features.random_batch(random, options.token_budget, length // 2, vocab_size)
        workloads["mixed documents"].append(mixed)
    return workloads


def busiest_expert(target: FeatureSource, batch: Batch, out: Tensor) -> float:
    """The tokens of a layer's busiest expert over those of an average one, as a mean over the layers."""
    with mock.patch.object(experts, "group_by_expert", wraps=experts.group_by_expert) as spy:
        target.write_features(batch, out)
    counts = torch.stack([call.args[0].counts for call in spy.call_args_list]).float()
    return round((counts.amax(1) / counts.mean(1)).mean().item(), 2)


def measure_ours(peer: engine_features.Benchmark, workloads: dict[str, list[Batch]]) -> dict[str, Any]:
    """The fast path's figures, for the `peer`'s checkpoint and taps."""
    options = peer.options
    taps = sorted(set(peer.taps))
    began = time.perf_counter()
    target = load_target(peer.source, taps, DEVICE, options.precision, peer.probe)
    figures: dict[str, Any] = {"load_seconds": round(time.perf_counter() - began, 1), "layers": taps[-1] + 1}
    width = len(taps) * peer.source.text.hidden_size
    out = torch.empty(options.token_budget, width, device=DEVICE, dtype=torch.bfloat16)
    for name, batches in workloads.items():
        start_afresh()
        for batch in batches[:_WARM_UP_BATCHES]:
            target.write_features(batch, out)
        began = now()
        for batch in batches[_WARM_UP_BATCHES:]:
            target.write_features(batch, out)
        rate = options.batches * options.token_budget / (now() - began)
        figures[name] = {"tokens_per_second": round(rate), "peak_gib": peak_gib()}
        figures[name]["busiest_expert"] = busiest_expert(target, batches[0], out)
    figures["profile_ms"] = profile(lambda: target.write_features(workloads["long documents"][0], out))
    return figures


def measure_vllm(peer: engine_features.Benchmark, workloads: dict[str, list[Batch]]) -> dict[str, Any]:
    figures = {}
    with ExitStack() as stack:
        server = peer.start_plain(stack)
        for name, batches in workloads.items():
            peer.batches = batches
            figures[name] = {"tokens_per_second": round(peer.time_plain(server))}
    return figures


def main() -> None:
    options = parse_arguments()
    if options.token_budget % options.max_length:
        raise SystemExit("--token-budget must be a multiple of --max-length.")
    if not options.checkpoint.exists():
        write_checkpoint(options.checkpoint, options.layers, options.precision == "fp8")
    options.target = str(options.checkpoint)
    options.random_27b = False
    peer = engine_features.Benchmark(options)
    workloads = make_workloads(options, peer.source.text.vocab_size)

    results = {}
    if "draftline" in options.sides:
        results["draftline"] = measure_ours(peer, workloads)
        start_afresh()
    if "vllm" in options.sides:
        results["vllm"] = measure_vllm(peer, workloads)
    if len(results) == 2:
        for name in workloads:
            ours = results["draftline"][name]
            ours["times_vllm"] = round(ours["tokens_per_second"] / results["vllm"][name]["tokens_per_second"], 2)
    report(results, options.out / "figures.json")


if __name__ == "__main__":
    main()
