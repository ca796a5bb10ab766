import pytest
import torch
import torch.nn.functional as F

from draftline.kernels.delta import Bounds, convolve, delta_rule, fla_kernel
from tests.helpers import CPU, error

LENGTHS = (150, 2, 1, 70)


def test_convolution_restarts_at_each_document(device):
    heads, taps = torch.randn(sum(LENGTHS), 5, 24, device=device)[:, 1:4], torch.randn(4, 3, 24, device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])
    kernel = taps.double().flatten(1).T[:, None]
    alone = [F.conv1d(F.pad(rows.T, (3, 0)), kernel, groups=72).T for rows in heads.double().flatten(1).split(LENGTHS)]
    wanted = F.silu(torch.cat(alone)).view_as(heads)
    assert error(convolve(heads, taps, positions, unit=False), wanted) < 1e-5
    assert error(convolve(heads, taps, positions, unit=True), F.normalize(wanted, dim=-1)) < 1e-5


@pytest.mark.parametrize("kind", ["reference", pytest.param("fla", marks=pytest.mark.gpu)])
def test_recurrence_equals_a_loop_over_tokens(kind):
    if kind == "fla" and not fla_kernel():
        pytest.skip("needs fla")
    device, dtype = (CPU, torch.float32) if kind == "reference" else (torch.device("cuda"), torch.bfloat16)
    key_heads, heads, dim = (2, 6, 16) if kind == "reference" else (16, 48, 128)
    query, key = F.normalize(torch.randn(2, sum(LENGTHS), key_heads, dim, device=device), dim=-1).to(dtype)
    value, beta = torch.randn(sum(LENGTHS), heads, dim).to(query), torch.rand(sum(LENGTHS), heads).to(query)
    decay = -torch.rand(sum(LENGTHS), heads, device=device) * torch.logspace(-3, 1, heads, device=device)
    bounds, wanted = torch.tensor((0, *LENGTHS)).cumsum(0), []
    for row in range(sum(LENGTHS)):
        if row in bounds:
            state = torch.zeros(heads, dim, dim, dtype=torch.float64, device=device)
        q, k = (part[row].double().repeat_interleave(heads // key_heads, 0)[:, None] for part in (query, key))
        state = state * decay[row, :, None, None].exp()
        state = state + beta[row, :, None, None] * k.mT @ (value[row, :, None] - k @ state)
        wanted.append((q @ state)[:, 0] * dim**-0.5)
    found = delta_rule(query, key, value, decay, beta, Bounds(bounds, bounds.to(device)))
    assert error(found, torch.stack(wanted)) < (1e-5 if kind == "reference" else 0.02)
