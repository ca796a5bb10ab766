"""Features of a random model of Qwen3.6-27B's shape, by transformers and by our fast path, in one run.

On a GPU transformers needs fla: pip install fla-core einops. Without a GPU, a tiny size runs.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextModel

from benchmarks.measuring import DEVICE, milliseconds, peak_gib, profile, report, start_afresh
from benchmarks.workloads import target_config
from draftline.data.schedule import assemble
from draftline.drafter.spec import spread_taps
from draftline.kernels.delta import fla_kernel
from draftline.target.fast.features import FastTarget
from draftline.target.fast.layers import FusedLayer
from draftline.target.hf.model import tapped
from draftline.target.preflight import relative_error

_ON_GPU = DEVICE.type == "cuda"
_CONFIG = target_config(tiny=not _ON_GPU)
_TAPS = spread_taps(_CONFIG.num_hidden_layers, 5)

# Each workload's number of documents, and their length.
_SHAPES = {"T": (2, 80), "short documents": (4, 20)}
if _ON_GPU:
    _SHAPES = {"T": (2, 4096), "short documents": (16, 500)}
_TOKENS = {name: np.random.RandomState(0).randint(_CONFIG.vocab_size, size=shape) for name, shape in _SHAPES.items()}


def random_model() -> Any:
    """A random language model, with the same weights every time."""
    torch.manual_seed(0)
    with DEVICE:
        return Qwen3_5TextModel._from_config(_CONFIG, dtype=torch.bfloat16).eval()


def tokens_per_second(tokens: np.ndarray, work: Callable[[], Any]) -> int:
    """The rate of `work`, which goes through `tokens` once."""
    return round(1000 * tokens.size / milliseconds(work, repeats=4, warm_up=2)[0])


def measure_transformers() -> tuple[dict[str, Any], torch.Tensor]:
    """transformers' figures, and its features [tokens, taps, hidden] for workload T."""
    model = random_model()
    figures = {}
    for name, tokens in _TOKENS.items():
        rows = torch.from_numpy(tokens).to(DEVICE)
        work = partial(model, rows, use_cache=False, output_hidden_states=True)
        figures[name] = {"tokens_per_second": tokens_per_second(tokens, work), "peak_gib": peak_gib()}

    outputs: dict[int, torch.Tensor] = {}
    with tapped(model.layers, _TAPS, outputs.__setitem__):
        model(torch.from_numpy(_TOKENS["T"]).to(DEVICE), use_cache=False)
    features = torch.stack(list(outputs.values()), 2).flatten(0, 1)
    return figures, features.cpu()


def fused_target(precision: str) -> FastTarget:
    """The random model as fused layers. Each plain layer is freed once it is fused."""
    model = random_model()
    layers = []
    for layer in model.layers[: _TAPS[-1] + 1]:
        layers.append(FusedLayer(layer, _CONFIG, fp8=precision == "fp8"))
        layer.to("meta")
    return FastTarget(model.embed_tokens.weight.detach(), model.rotary_emb, layers, _TAPS)


def measure_ours(precision: str, peer: dict[str, Any], wanted: torch.Tensor) -> dict[str, Any]:
    """The fast path's figures, set against the `peer`'s figures and its features `wanted`."""
    target = fused_target(precision)
    figures = {}
    for name, tokens in _TOKENS.items():
        start_afresh()
        batch = assemble([(row, np.ones(len(row), bool)) for row in tokens], tokens.size)
        out = torch.empty(tokens.size, len(_TAPS) * _CONFIG.hidden_size, device=DEVICE, dtype=torch.bfloat16)
        work = partial(target.write_features, batch, out)
        rate = tokens_per_second(tokens, work)
        gain = round(rate / peer[name]["tokens_per_second"], 2)
        figures[name] = {"tokens_per_second": rate, "times_transformers": gain, "peak_gib": peak_gib()}
        if name == "T":
            errors = relative_error(out.view(wanted.shape), wanted.to(DEVICE)).mean(0)
            figures[name]["error_by_tap"] = [round(error, 4) for error in errors.tolist()]
            figures[name]["profile_ms"] = profile(work)
        del work, out  # or they would count towards the next workload's peak
    return figures


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if _ON_GPU and not fla_kernel():
        parser.error("fla is missing, and transformers without it is no fair peer. pip install fla-core einops")
    peer, features = measure_transformers()
    results = {"transformers": peer}
    for precision in ("bf16", "fp8"):
        start_afresh()
        results[precision] = measure_ours(precision, peer, features)
    report(results, arguments.json)


if __name__ == "__main__":
    main()
