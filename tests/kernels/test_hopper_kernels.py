"""The kernels that only Hopper runs: SwiGLU in a matmul's epilogue, and attention through tensor descriptors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("triton")

from draftline.kernels import span_attention, tiles
from draftline.kernels.block_attention import DenseAttention, Spans
from draftline.kernels.rows import Rows, quantise, reference_rows
from draftline.kernels.swiglu_matmul import fuses_swiglu, swiglu_matmul
from draftline.target.fast import mlp
from draftline.target.fast.parts import LayerSettings
from tests.helpers import error

pytestmark = pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def hopper(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(tiles, "describe_gpu", lambda device: tiles.Gpu(3, 0, is_hopper=True))
    elif not tiles.describe_gpu(device).is_hopper:
        pytest.skip("needs a Hopper GPU")


def rounded(matrix):
    """FP8 rows, without the interpreter's slow program for each row."""
    return reference_rows(matrix, matrix.dtype, fp8=True)


def test_swiglu_in_the_epilogue_is_as_accurate_as_one_rounding(device, monkeypatch):
    monkeypatch.setattr("draftline.kernels.swiglu_matmul._GROUP_M", 2)
    num_rows, width, hidden_size = (3000, 17408, 5120) if device.type == "cuda" else (130, 384, 144)
    x = torch.randn(num_rows, hidden_size, device=device) * torch.logspace(-2, 1, num_rows, device=device)[:, None]
    x[5] = 0
    weight = torch.randn(2, width, hidden_size, device=device) * hidden_size**-0.5
    weight[1, 128:256] *= 20  # so that a row's tiles have different scales
    weight[0, ::3] *= 4
    inputs = rounded(x)
    weight = rounded(weight.flatten(0, 1))
    gate, up = (inputs.widen() @ weight.widen().T).chunk(2, 1)
    exact = F.silu(gate) * up
    wanted = rounded(exact)

    found = swiglu_matmul(inputs, weight)
    assert (found.scales == wanted.scales).float().mean() > 0.97
    assert not found.widen()[5].any()
    normalised = exact / wanted.scales[:, None]  # every row counts alike
    for cols in (slice(128), slice(128, 256), slice(256, None)):
        found_error = error((found.widen() / wanted.scales[:, None])[:, cols], normalised[:, cols])
        assert found_error < 1.05 * error(wanted.values.float()[:, cols], normalised[:, cols])


def test_only_wide_fp8_mlps_take_the_fused_matmul(device):
    def weight(width, hidden_size):
        return rounded(torch.ones(2 * width, hidden_size, device=device))

    assert fuses_swiglu(weight(128, 4096))
    assert not fuses_swiglu(weight(144, 4096))
    assert not fuses_swiglu(weight(128, 576))
    assert not fuses_swiglu(weight(128, 4096).with_one_scale())
    assert not fuses_swiglu(Rows(weight(128, 4096).widen()))


def test_the_mlp_gives_the_same_through_the_fused_matmul(device, monkeypatch):
    module = nn.Module()
    module.gate_proj = nn.Linear(4096, 128, bias=False, device=device)
    module.up_proj = nn.Linear(4096, 128, bias=False, device=device)
    module.down_proj = nn.Linear(128, 16, bias=False, device=device)
    monkeypatch.setattr("draftline.target.fast.parts.quantise", lambda matrix, fp8: rounded(matrix))
    layer = mlp.DenseMlp(module, LayerSettings(fp8=True, eps=1e-6, norm_offset=0))
    num_rows = 1024 if device.type == "cuda" else 3  # over few rows, the error of two FP8 roundings varies widely
    normed = quantise(torch.randn(num_rows, 4096, device=device))
    with monkeypatch.context() as patch:
        patch.setattr(mlp, "fuses_swiglu", lambda weight: False)
        wanted = layer(normed, torch.bfloat16)
    monkeypatch.delattr(mlp, "swiglu")
    assert error(layer(normed, torch.bfloat16), wanted) < 0.03


@pytest.mark.parametrize("head_dim", [128, 256])
def test_attention_masks_the_tiles_on_both_sides_of_those_seen_whole(device, head_dim, monkeypatch):
    num_context = 300
    block_size = 16
    context_starts = [0, 30, 70, 70, 290]
    context_ends = [200, 230, 71, 300, 300]
    own_starts = num_context + block_size * torch.arange(5)
    per_block = torch.stack([torch.tensor(context_starts), torch.tensor(context_ends), own_starts, own_starts + 16])
    spans = Spans(*per_block[:, :, None].repeat(1, 1, block_size).to(device, torch.int32))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    query = torch.randn(80, 4, head_dim, device=device, dtype=dtype)
    key, value = torch.randn(380, 2, 2, head_dim, device=device, dtype=dtype).unbind(1)  # with gaps between rows
    wanted = DenseAttention(spans, 380)(query.float(), key.float(), value.float())
    wanted_lse = reference_lse(query, key, spans)

    monkeypatch.delattr(span_attention, "span_attention_forward_kernel")
    found = span_attention.SpanAttention(spans, 380)(query.requires_grad_(), key, value)
    assert error(found, wanted) < (0.01 if device.type == "cuda" else 1e-5)
    assert error(found.grad_fn.saved_tensors[-1], wanted_lse) < 1e-5


def reference_lse(query, key, spans):
    """The log-sum-exp [queries, heads] that the backward pass reads, in base 2."""
    keys = torch.arange(len(key), device=key.device)
    context_start, context_end, own_start, own_end = (bound.flatten()[:, None, None] for bound in spans)
    is_visible = ((context_start <= keys) & (keys < context_end)) | ((own_start <= keys) & (keys < own_end))
    scores = torch.einsum("qhd,khd->qhk", query.double(), key.double().repeat_interleave(2, 1)) * key.shape[2] ** -0.5
    return scores.masked_fill(~is_visible, -torch.inf).logsumexp(2) / torch.tensor(2.0).log()
