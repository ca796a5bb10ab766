import pytest
import torch
import torch.nn.functional as F

from draftline.kernels.delta import Bounds, convolve, delta_rule, reference_convolve, reference_delta_rule
from draftline.kernels.delta_gates import GateWeights, delta_gates
from tests.helpers import error

LENGTHS = (150, 2, 1, 70)


def test_convolution_restarts_at_each_document(device):
    heads, taps = torch.randn(sum(LENGTHS), 5, 24, device=device)[:, 1:4], torch.randn(4, 3, 24, device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])
    kernel = taps.double().flatten(1).T[:, None]
    alone = [F.conv1d(F.pad(rows.T, (3, 0)), kernel, groups=72).T for rows in heads.double().flatten(1).split(LENGTHS)]
    wanted = F.silu(torch.cat(alone)).view_as(heads)
    assert error(convolve(heads, taps, positions, unit=False), wanted) < 1e-5
    assert error(convolve(heads, taps, positions, unit=True), F.normalize(wanted, dim=-1)) < 1e-5


def test_convolution_of_more_heads_than_one_program_takes(device):
    heads = torch.randn(7, 11, 16, device=device)
    taps = torch.randn(3, 11, 16, device=device)
    positions = torch.tensor([0, 1, 2, 3, 0, 1, 2], device=device)
    assert error(convolve(heads, taps, positions, True), reference_convolve(heads, taps, positions, True)) < 1e-5


def kernel_dtype(device):
    """The kernels take no fp32 on a GPU, and the interpreter has no bf16 arithmetic."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def allowed_error(device):
    return 0.01 if device.type == "cuda" else 1e-5


def bounds_of(lengths, device):
    bounds = torch.tensor((0, *lengths)).cumsum(0)
    return Bounds(bounds, bounds.to(device))


def random_inputs(num_rows, device, sizes=(2, 4, 16, 32)):
    """Query, key, value, decay and beta. The heads range from forgetting nothing to forgetting at once."""
    num_key_heads, num_heads, key_dim, value_dim = sizes
    dtype = kernel_dtype(device)
    query, key = F.normalize(torch.randn(2, num_rows, num_key_heads, key_dim, device=device), dim=-1).to(dtype)
    value = torch.randn(num_rows, num_heads, value_dim, device=device, dtype=dtype)
    decay = -torch.rand(num_rows, num_heads, device=device) * torch.logspace(-3, 1, num_heads, device=device)
    beta = torch.rand(num_rows, num_heads, device=device, dtype=dtype)
    return [query, key, value, decay, beta]


def loop_over_tokens(query, key, value, decay, beta, bounds):
    """The rule as it is defined, in float64."""
    _, num_key_heads, key_dim = key.shape
    _, num_heads, value_dim = value.shape
    query = query.double().repeat_interleave(num_heads // num_key_heads, 1)
    key = key.double().repeat_interleave(num_heads // num_key_heads, 1)
    outputs = []
    for row in range(len(value)):
        if row in bounds.host:
            state = key.new_zeros(num_heads, key_dim, value_dim)
        k = key[row, :, None]
        state = state * decay[row, :, None, None].exp()
        state = state + beta[row, :, None, None] * k.mT @ (value[row, :, None] - k @ state)
        outputs.append((query[row, :, None] @ state)[:, 0] * key_dim**-0.5)
    return torch.stack(outputs)


def test_recurrence_equals_a_loop_over_tokens(device):
    inputs = random_inputs(sum(LENGTHS), device)
    bounds = bounds_of(LENGTHS, device)
    assert error(delta_rule(*inputs, bounds), loop_over_tokens(*inputs, bounds)) < allowed_error(device)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(700,), (1500, 64, 128, 333, *LENGTHS)])  # one document has its own tiling
@pytest.mark.parametrize("sizes", [(16, 48, 128, 128), (2, 2, 64, 128), (2, 4, 128, 64), (1, 2, 32, 16)])
def test_each_head_is_right_over_long_and_short_documents(sizes, lengths):
    device = torch.device("cuda")
    inputs = random_inputs(sum(lengths), device, sizes)
    bounds = bounds_of(lengths, device)
    found = delta_rule(*inputs, bounds)
    wanted = loop_over_tokens(*inputs, bounds)
    assert max(map(error, found.unbind(1), wanted.unbind(1))) < 0.01


def test_a_repeated_key_is_overwritten_each_time(device):
    """Each token then recalls its own value. A power series for the inverse would have terms of 1e17 here."""
    _, key, value, decay, beta = random_inputs(130, device, (1, 1, 16, 16))
    key = torch.full_like(key, 0.25)
    found = delta_rule(key, key, value, torch.zeros_like(decay), torch.ones_like(beta), bounds_of([130], device))
    assert error(found, value / 4) < 2 * allowed_error(device)


def test_a_document_does_not_depend_on_its_neighbours(device):
    sizes = (1, 2, 16, 16)
    alone = random_inputs(70, device, sizes)
    before = random_inputs(37, device, sizes)
    after = random_inputs(64, device, sizes)
    after[2] *= 1e6
    packed = [torch.cat(parts) for parts in zip(before, alone, after, strict=True)]
    found = delta_rule(*packed, bounds_of([37, 70, 64], device))
    assert torch.equal(found[37:107], delta_rule(*alone, bounds_of([70], device)))


@pytest.mark.gpu
def test_more_documents_than_one_search_of_the_bounds_covers():
    device = torch.device("cuda")
    lengths = [1] * 129 + [66]
    inputs = random_inputs(sum(lengths), device, (1, 1, 16, 16))
    bounds = bounds_of(lengths, device)
    assert error(delta_rule(*inputs, bounds), reference_delta_rule(*inputs, bounds)) < allowed_error(device)


@pytest.mark.parametrize(("width", "num_heads"), [(200, 3), (512, 48)])
def test_gates_come_from_the_normed_rows(device, width, num_heads):
    dtype = kernel_dtype(device)
    hidden = 5 * torch.randn(70, 3, width, device=device, dtype=dtype)[:, 1]  # a tap is a view like this
    weights = GateWeights(
        norm=1 + torch.randn(width, device=device) / 4,
        projection=torch.randn(2 * num_heads, width, device=device, dtype=dtype) * width**-0.5,
        decay_rates=-1 - torch.rand(num_heads, device=device),
        decay_bias=torch.linspace(-25, 100, num_heads, device=device),  # where 1 + exp(x) rounds to 1, and overflows
    )
    normed = F.rms_norm(hidden.double(), [width], weights.norm.double(), 1e-6)
    b, a = (normed @ weights.projection.double().T).chunk(2, 1)
    wanted_decay = weights.decay_rates * F.softplus(a + weights.decay_bias)

    decay, beta = delta_gates(hidden, weights, 1e-6)
    assert error(beta, b.sigmoid()) < allowed_error(device)
    assert (decay / wanted_decay - 1).abs().max() < 3 * allowed_error(device)
