"""Tensors of more than 2^31 elements, where a 32-bit index wraps. The last rows must equal the reference's."""

import pytest
import torch

from draftline.kernels import backend
from draftline.kernels.adamw import Update, adamw, sum_squares
from draftline.kernels.block_attention import DenseAttention, Spans
from draftline.kernels.delta import convolve
from draftline.kernels.gates import gated
from draftline.kernels.linear import accumulate
from draftline.kernels.norm import add_norm, norm_backward
from draftline.kernels.rope import Rotation, norm_rope, norm_rope_backward
from draftline.kernels.rows import quantise, transpose
from draftline.kernels.softmax import cross_entropy, distil
from draftline.kernels.span_attention import SpanAttention
from draftline.kernels.swiglu import swiglu, swiglu_backward
from tests.helpers import error

pytestmark = pytest.mark.gpu
SIZE = 2**31 + 2**24


def rows_of(width):
    return torch.randn(SIZE // width // 16 * 16, width, device="cuda", dtype=torch.bfloat16)


def ones(size):
    return torch.ones(size, device="cuda")


def turns(x):
    return Rotation(x[:, :64].float().cos(), x[:, :64].float().sin())


def rope_backward(x):
    heads = x.unflatten(1, (-1, 128))
    out = torch.empty_like(heads)
    norm_rope_backward(heads.abs(), heads, ones(128), 1e-6, turns(x), ones(128), out)
    return out


def tail(rows):
    return rows.part(slice(-32, None)).widen()


OPERATIONS = {
    "quantise": (5120, lambda x: tail(quantise(x))),
    "transpose": (5120, lambda x: transpose(*quantise(x)).values[:, -32:].T.float().sign()),
    "accumulate": (5120, lambda x: (total := x.float(), accumulate(total, x))[0]),
    "norm": (5120, lambda x: tail(add_norm(x, x, ones(5120), 1e-6, True)[1])),
    "norm backward": (5120, lambda x: tail(norm_backward(x.abs(), x, ones(5120), 1e-6, ones(5120), x, True)[1])),
    "swiglu": (34816, lambda x: tail(swiglu(x, True))),
    "swiglu backward": (34816, lambda x: tail(swiglu_backward(x[:, :17408].contiguous(), x, True))),
    "rope": (4096, lambda x: norm_rope(x.unflatten(1, (-1, 128)), ones(128), 1e-6, turns(x))),
    "rope backward": (4096, rope_backward),
    "gates": (6144, lambda x: tail(gated(*[x.unflatten(1, (-1, 128))] * 2, ones(128), 1e-6, True))),
    "convolve": (
        6144,
        lambda x: convolve(x.unflatten(1, (-1, 128)), ones((4, 48, 128)), torch.arange(len(x)).cuda() % 16, True),
    ),
    "softmax": (248320, lambda x: cross_entropy(x, ones(len(x)).long(), 248320, False).values),
    "distil": (248320, lambda x: distil(x, x.roll(1, 1), ones(len(x)).long(), 248320, False, True).values),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_rows(name, monkeypatch):
    width, operation = OPERATIONS[name]
    x = rows_of(width)
    last = x[-32:].clone()
    found = operation(x)[-32:]
    monkeypatch.setattr(backend, "DEVICES", set())
    assert error(found, operation(last)) < 0.02


def test_adamw(monkeypatch):
    flats = [torch.rand(SIZE, device="cuda") for _ in range(4)]
    flats.append(torch.empty(SIZE, device="cuda", dtype=torch.bfloat16))
    last, update = [flat[-999:].clone() for flat in flats], Update(0.1, 0.1, 0.9, 0.95, 3, 0.5)
    assert sum_squares(flats[3]).item() == pytest.approx(SIZE / 3, rel=1e-3)
    adamw(*flats, update)
    monkeypatch.setattr(backend, "DEVICES", set())
    adamw(*last, update)
    for flat, wanted in zip(flats, last, strict=True):
        torch.testing.assert_close(flat[-999:], wanted)


def test_attention():
    def results(kind, query, key):
        """Blocks of 16 that see 16 keys of context and themselves."""
        first = 16 + torch.arange(0, len(query), 16, device="cuda", dtype=torch.int32)[:, None].expand(-1, 16)
        inputs = [part.detach().requires_grad_() for part in (query, key, key)]
        mixed = kind(Spans(first * 0, first * 0 + 16, first, first + 16), len(key))(*inputs)
        return [part[-32:].clone() for part in (mixed, *torch.autograd.grad(mixed, inputs, query))]

    query = rows_of(4096).unflatten(1, (32, 128))
    key = torch.randn(16 + len(query), 8, 128, device="cuda", dtype=torch.bfloat16)
    wanted = results(DenseAttention, query[-32:].float(), torch.cat([key[:16], key[-32:]]).float())
    assert max(map(error, results(SpanAttention, query, key), wanted)) < 0.02
