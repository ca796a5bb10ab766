"""Every attention kernel against a mask written out key by key."""

import pytest
import torch

from draftline.drafter.blocks import make_blocks, visible_spans
from draftline.drafter.spec import AttentionPattern
from draftline.kernels import block_attention
from draftline.kernels.backend import runs_triton
from draftline.kernels.block_attention import DenseAttention, FlexAttention, PerBlockAttention, flex_kernel
from draftline.kernels.compiling import compile_fixed
from draftline.kernels.span_attention import SpanAttention
from tests.helpers import CPU, error, make_batch

PATTERNS = [
    AttentionPattern(None, False),
    AttentionPattern(None, True),
    AttentionPattern(40, True),
    AttentionPattern(3, False),
]


class Case:
    def __init__(self, pattern, device, lengths=(101, 9, 37), num_anchors=11, block_size=5, heads=(4, 2, 16)):
        self.num_context = sum(lengths) + 3
        self.num_keys = self.num_context + (num_anchors + 2) * block_size
        batch = make_batch(lengths, self.num_context, num_anchors)
        blocks = make_blocks(batch, num_anchors + 2, block_size, torch.zeros(256, 1))  # two blocks only pad
        self.spans = visible_spans(
            blocks.anchors.to(device), blocks.positions.to(device), block_size, self.num_context, pattern
        )
        self.mask = torch.zeros(self.num_keys - self.num_context, self.num_keys, dtype=torch.bool)
        window = pattern.window or 10**9
        for query in range(len(self.mask)):
            block, slot = divmod(query, block_size)
            anchor = blocks.anchors[block].item()
            start = max(bound for bound in batch.bounds if bound <= anchor) if block < num_anchors else anchor
            self.mask[query, [key for key in range(start, anchor) if anchor + slot - key < window]] = True
            for other in range(slot + 1 if pattern.causal else block_size):
                self.mask[query, self.num_context + block * block_size + other] = abs(slot - other) < window
        torch.manual_seed(0)
        self.query, self.gradient = torch.randn(2, len(self.mask), heads[0], heads[2], device=device)
        self.key, self.value = torch.randn(2, self.num_keys, heads[1], heads[2], device=device)

    def obvious(self, query, key, value):
        key, value = (rows.repeat_interleave(query.shape[1] // key.shape[1], 1) for rows in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[2] ** -0.5
        return torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(~self.mask.to(key.device), -torch.inf).softmax(-1), value
        )

    def results(self, attend, dtype):
        inputs = [
            rows.to(dtype).requires_grad_() for rows in (self.query.clone(), self.key.clone(), self.value.clone())
        ]
        mixed = attend(*inputs)
        return mixed, *torch.autograd.grad(mixed, inputs, self.gradient.to(dtype))

    def worst_error(self, attend, dtype=torch.float32):
        """Of the values and the three gradients."""
        return max(map(error, self.results(attend, dtype), self.results(self.obvious, torch.float64)))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_dense_and_per_block(pattern, monkeypatch):
    case = Case(pattern, CPU)
    assert case.worst_error(DenseAttention(case.spans, case.num_keys)) < 1e-5
    assert case.worst_error(PerBlockAttention(case.spans, case.num_keys, pattern.window or 101)) < 1e-5
    monkeypatch.setattr(block_attention, "_GATHERED_PER_CHUNK", 5000)
    assert case.worst_error(PerBlockAttention(case.spans, case.num_keys, pattern.window or 101)) < 1e-5


@pytest.mark.parametrize(
    ("pattern", "heads"), [*((pattern, (4, 2, 16)) for pattern in PATTERNS), (PATTERNS[2], (6, 1, 16))]
)
def test_triton_kernel(device, pattern, heads):
    case = Case(pattern, device, heads=heads)
    if not runs_triton(case.key):
        pytest.skip("its reference is the dense mask")
    assert case.worst_error(SpanAttention(case.spans, case.num_keys)) < 1e-5


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("pattern", [*PATTERNS, AttentionPattern(300, True)])
def test_flex_values_and_tiles(pattern):
    """PyTorch has no backward pass for flex attention on a CPU, and reads the tiles only when compiled."""
    case = Case(pattern, CPU, lengths=(520, 9, 137), num_anchors=110)
    attention = FlexAttention(case.spans, case.num_keys)
    assert error(attention(case.query, case.key, case.value), case.obvious(case.query, case.key, case.value)) < 1e-5
    tiles, kept = attention.block_mask, torch.zeros_like(case.mask)
    for row in range(tiles.kv_indices.shape[2]):
        queries = slice(128 * row, 128 * row + 128)
        for column in tiles.kv_indices[0, 0, row, : tiles.kv_num_blocks[0, 0, row]].tolist():
            kept[queries, 128 * column : 128 * column + 128] = case.mask[queries, 128 * column : 128 * column + 128]
        for column in tiles.full_kv_indices[0, 0, row, : tiles.full_kv_num_blocks[0, 0, row]].tolist():
            kept[queries, 128 * column : 128 * column + 128] = True
    assert torch.equal(kept, case.mask)
    assert tiles.sparsity() > 20


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flex", "triton 64", "triton 128", "sdpa"])
def test_gpu_kernels_in_bf16(kind):
    compiled = compile_fixed(flex_kernel)
    for pattern in (*PATTERNS, AttentionPattern(300, True)):
        heads = (8, 2, 128 if kind == "triton 128" else 64)
        case = Case(pattern, torch.device("cuda"), (900, 9, 137), num_anchors=110, block_size=10, heads=heads)
        if kind == "flex":
            attention = FlexAttention(case.spans, case.num_keys, compiled)
        else:
            attention = (
                PerBlockAttention(case.spans, case.num_keys, 900)
                if kind == "sdpa"
                else SpanAttention(case.spans, case.num_keys)
            )
        assert case.worst_error(attention, torch.bfloat16) < 0.02
