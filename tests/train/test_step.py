import pytest
import torch

from draftline.drafter.spec import AttentionPattern, Dflash2
from draftline.forecast.memory import MemoryPlan, StepShape
from draftline.kernels.backend import runs_triton
from tests.helpers import error, make_batch, make_spec, make_step

BATCH = make_batch((30, 7, 24), 64, 11)
DFLASH2 = Dflash2(2, 16, 8, 100)


def outcome(spec, device, batch=BATCH, **options):
    step, gradients = make_step(spec, device, **options)
    step.run(batch)
    return {"totals": step.totals, **gradients}


def worst(found, wanted):
    return max(error(found[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize(("num_layers", "dflash2"), [(1, None), (3, None), (2, DFLASH2)])
def test_fused_step_equals_autograd(device, num_layers, dflash2):
    spec = make_spec(
        patterns=(AttentionPattern(9, True), AttentionPattern(None, False), AttentionPattern(None, True))[:num_layers],
        dflash2=dflash2,
    )
    attention = "triton" if runs_triton(torch.empty(0, device=device)) else "sdpa"
    assert worst(outcome(spec, device, attention=attention), outcome(spec, device, eager=True)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"memory_plan": MemoryPlan(20, 0)},
        {"memory_plan": MemoryPlan(60, 1)},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "eager": True},
        {"num_anchors": 40, "memory_plan": MemoryPlan(50, 0)},  # two of its four passes would only pad
    ],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dflash2", [None, DFLASH2])
def test_saving_memory_changes_nothing(options, kind, dflash2):
    spec, device = make_spec(dflash2=dflash2), torch.device(kind)
    assert worst(outcome(spec, device, **options), outcome(spec, device, eager=True)) < 1e-4


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dflash2", "allowed"), [(None, 0.3), (DFLASH2._replace(selector_top_k=272), 0.5)])
def test_fp8_is_close_and_follows_the_weights(kind, dflash2, allowed):
    """Random convolutions magnify any rounding threefold, bf16's too."""
    spec, device = make_spec(dflash2=dflash2), torch.device(kind)
    steps = [make_step(spec, device, torch.bfloat16, fp8=True), make_step(spec, device, eager=True)]
    for step, _ in steps:
        step.drafter.layers[1].down.weight.data *= -2
        step.weights_changed()
        step.run(BATCH)
    assert error(steps[0][0].totals[0], steps[1][0].totals[0]) < 0.02
    assert 0.02 < worst(steps[0][1], steps[1][1]) < allowed


def test_batches_add_up_and_one_without_anchors_adds_nothing():
    step, gradients = make_step(make_spec())
    for batch in (BATCH, make_batch((30, 7), 64, 0), BATCH):
        step.run(batch)
    once = outcome(make_spec(), torch.device("cpu"))
    assert worst({"totals": step.totals, **gradients}, {name: 2 * value for name, value in once.items()}) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("attention", "dflash2", "allowed"),
    [
        ("triton", None, 0.05),
        ("flex", None, 0.05),
        ("sdpa", None, 0.05),
        ("triton", DFLASH2._replace(selector_top_k=272), 0.15),
    ],
)
def test_graph_follows_new_batches_without_compiling_or_waiting(attention, dflash2, allowed):
    spec, device = make_spec(head_dim=64, dflash2=dflash2), torch.device("cuda")
    sizes = {"token_budget": 512, "num_anchors": 64}
    step, gradients = make_step(spec, device, torch.bfloat16, attention=attention, gradient_checkpointing=True, **sizes)
    reference, wanted = make_step(spec, device, eager=True, **sizes)
    for seed, lengths in enumerate([(300, 200), (40, 41, 400), (60,)]):
        batch = make_batch(lengths, 512, 64, seed)
        reference.run(batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                step.run(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert list(step.graphs) == [(1, True), (1, False)]
    assert error(step.totals[0], reference.totals[0]) < 0.005 and worst(gradients, wanted) < allowed


def test_less_memory_means_smaller_passes_and_only_then_recomputing():
    spec = make_spec(
        hidden_size=5120, intermediate_size=17408, vocab_size=248320, patterns=(AttentionPattern(None, True),) * 5
    )
    shape, chosen = StepShape(spec, 4096, 16384 * 6, "bf16"), []
    for free in range(40 << 30, 0, -(1 << 27)):
        memory_plan = shape.choose_memory_plan(free, None)
        assert memory_plan == MemoryPlan(4096, 5) or shape.activation_bytes(memory_plan) < free
        chosen.append(memory_plan)
    assert list(dict.fromkeys(chosen)) == [(16384, 0), (8192, 0), (4096, 0), (4096, 2), (4096, 3), (4096, 4), (4096, 5)]
    assert shape.choose_memory_plan(0, False).num_recomputed == 0
