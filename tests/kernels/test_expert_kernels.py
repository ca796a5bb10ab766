"""Routing and the grouped matmuls, against a loop over tokens in float64."""

import pytest
import torch
import torch.nn.functional as F

from draftline.kernels import backend
from draftline.kernels.grouped_matmul import grouped_down, grouped_gate_up, interleave_gate_up
from draftline.kernels.routing import TILE_ROWS, choose_experts, combine, group_by_expert
from draftline.kernels.rows import quantise
from tests.helpers import error


def widen_fp8_quickly(monkeypatch):
    """The interpreter converts a matmul's FP8 operands bit by bit, which would take most of a minute."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(values, source, destination, rounding):
        if source != backend.tl.float8e4nv or destination != backend.tl.float16:
            return own(values, source, destination, rounding)
        return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(params=["fp32", "bf16", "fp8"])
def form(request, device, monkeypatch):
    """The dtype of results, whether operands are quantised, and the error allowed given those operands."""
    if device.type == "cuda" and request.param != "fp32":
        return torch.bfloat16, request.param == "fp8", 5e-3
    if request.param == "bf16":
        pytest.skip("the interpreter has no bf16 arithmetic")
    if "cpu" in backend.DEVICES:
        widen_fp8_quickly(monkeypatch)
    return torch.float32, request.param == "fp8", 1e-5


def uneven_logits(num_tokens, device):
    """For 5 experts. Nobody chooses the second, and everybody the fourth."""
    return torch.randn(num_tokens, 5, device=device) + torch.tensor([0, -20, 0, 9, 0], device=device)


@pytest.mark.parametrize("renormalise", [True, False])
def test_the_likeliest_experts_are_chosen(device, renormalise):
    logits = torch.randn(150, 12, device=device)
    wanted = logits.double().softmax(1).topk(3)
    weights = wanted.values
    if renormalise:
        weights = weights / weights.sum(1, keepdim=True)
    choices = choose_experts(logits, 3, renormalise)
    assert torch.equal(choices.experts.long(), wanted.indices)
    assert error(choices.weights, weights) < 1e-6


def test_a_tie_goes_to_the_lower_number(device):
    logits = torch.tensor([[0.0, 1, 3, 1, 1], [0, 0, 0, 0, 0], [-500, -500, -500, 500, -500]], device=device)
    assert choose_experts(logits, 2, True).experts.tolist() == [[2, 1], [0, 1], [3, 0]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_give_nan_weights_and_valid_rows(device):
    logits = torch.randn(4, 5, device=device)
    logits[1] = torch.nan
    logits[2, 3] = torch.inf
    routing = group_by_expert(choose_experts(logits, 2, True))
    assert routing.weights.isnan().any(1).tolist() == [False, True, True, False]
    assert routing.row_tokens[routing.rows].tolist() == [[0, 0], [1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("num_tokens", [1, TILE_ROWS, TILE_ROWS + 1])
def test_each_choice_has_its_own_row_in_a_tile_of_its_expert(device, num_tokens):
    choices = choose_experts(uneven_logits(num_tokens, device), 2, True)
    routing = group_by_expert(choices)
    assert len(routing.rows.unique()) == 2 * num_tokens
    assert torch.equal(routing.tile_experts[routing.rows // TILE_ROWS], choices.experts)
    assert routing.row_tokens[routing.rows].T.tolist() == [list(range(num_tokens))] * 2
    assert len((routing.rows // TILE_ROWS).unique()) == routing.num_tiles


def random_rows(num_rows, width, device, dtype, fp8):
    """Rows of unlike sizes, so that a scale of the wrong row shows."""
    sizes = 2 ** (3 * torch.rand(num_rows, 1, device=device) - 2)
    return quantise((sizes * torch.randn(num_rows, width, device=device)).to(dtype), fp8)


def check_grouped_matmuls(logits, top_k, hidden_size, width, form):
    dtype, fp8, allowed = form
    num_tokens, num_experts = logits.shape
    choices = choose_experts(logits, top_k, True)
    routing = group_by_expert(choices)
    x = random_rows(num_tokens, hidden_size, logits.device, dtype, fp8)
    gate_up = random_rows(num_experts * 2 * width, hidden_size, logits.device, dtype, fp8)
    down = random_rows(num_experts * hidden_size, width, logits.device, dtype, fp8)

    interleaved = quantise(interleave_gate_up(gate_up.widen().to(dtype).view(num_experts, -1, hidden_size)), fp8)

    h = grouped_gate_up(x, interleaved, width, routing, dtype)
    h_rows = quantise(h.nan_to_num(), fp8)
    y = grouped_down(h_rows, down, hidden_size, routing, dtype)

    all_h = h_rows.widen()
    for expert in choices.experts.unique().tolist():
        tokens, slots = (choices.experts == expert).nonzero().T
        rows = routing.rows[tokens, slots]
        expert_gate_up = gate_up.part(slice(expert * 2 * width, (expert + 1) * 2 * width)).widen().double()
        expert_down = down.part(slice(expert * hidden_size, (expert + 1) * hidden_size)).widen().double()
        gate, up = (x.widen()[tokens].double() @ expert_gate_up.T).chunk(2, 1)
        assert error(h[rows], F.silu(gate) * up) < allowed
        assert error(y[rows], all_h[rows].double() @ expert_down.T) < allowed


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")  # of the sigmoid
def test_grouped_matmuls_with_widths_that_fill_no_tile(device, form):
    check_grouped_matmuls(uneven_logits(TILE_ROWS + 9, device), 2, 144, 80, form)


@pytest.mark.gpu
@pytest.mark.parametrize(("num_experts", "width"), [(128, 768), (256, 512)])
@pytest.mark.parametrize("fp8", [False, True])
def test_grouped_matmuls_at_real_sizes(num_experts, width, fp8):
    logits = torch.randn(3001, num_experts, device="cuda").bfloat16()
    check_grouped_matmuls(logits, 8, 2048, width, (torch.bfloat16, fp8, 0.01))


@pytest.mark.parametrize("has_shared_expert", [False, True])
def test_combine_weights_and_sums_a_tokens_rows(device, has_shared_expert):
    routing = group_by_expert(choose_experts(torch.randn(7, 5, device=device), 3, True))
    routed = torch.full((len(routing.row_tokens), 1040), torch.nan, device=device)
    outputs = torch.randn(7, 3, 1040, device=device)
    routed[routing.rows] = outputs
    wanted = (routing.weights[:, :, None] * outputs).sum(1)
    shared = None
    shared_logits = None
    if has_shared_expert:
        shared = torch.randn(7, 1040, device=device)
        shared_logits = torch.randn(7, 1, device=device)
        wanted += shared_logits.sigmoid() * shared
    assert error(combine(routed, routing, shared, shared_logits), wanted) < 1e-6
