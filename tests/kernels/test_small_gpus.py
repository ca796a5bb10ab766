"""fp32 attention on GPUs with little shared memory: its tiles fit, and compute the same."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from draftline.kernels import span_attention
from draftline.kernels.block_attention import DenseAttention, Spans


def test_the_widest_heads_fit_a_t4_and_an_ada_gpu(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", "75:256", "89:256"],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == 6


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_hopper_keeps_its_tiles(head_dim):
    assert set(span_attention._fp32_tilings(228 << 10, head_dim)) == {span_attention.Tiling(32, 32, 4, 1)}


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_smallest_tiles_give_the_references_gradients(device, monkeypatch):
    smallest = span_attention._fp32_tilings(64 << 10, 256)
    monkeypatch.setattr(span_attention, "_tilings", lambda *arguments: smallest)
    num_context = 21
    per_block = torch.tensor([[0, 3, 9], [5, 14, 21], [21, 25, 29], [25, 29, 33]], dtype=torch.int32, device=device)
    spans = Spans(*per_block[:, :, None].repeat(1, 1, 4))
    inputs = [torch.randn(rows, heads, 16, device=device) for rows, heads in ((12, 4), (33, 2), (33, 2))]
    grad_out = torch.randn_like(inputs[0])

    results = []
    for implementation in (span_attention.SpanAttention, DenseAttention):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        out = implementation(spans, num_context + 12)(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, grad_out)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
