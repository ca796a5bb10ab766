import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from draftline.drafter.arch.correlator import CorrelatorSizes
from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.arch.dspark import DSpark
from draftline.drafter.arch.lilicorr import LiLiCorr
from draftline.drafter.objective import LossOptions
from draftline.drafter.spec import AttentionPattern
from draftline.forecast.memory import MemoryPlan, StepShape
from draftline.kernels import head
from draftline.kernels.backend import runs_triton
from tests.drafter.variants import DSPARK, DSPARK_ON_DFLASH, EverySlot, OnlyConvolutions, lilicorr
from tests.helpers import CPU, error, make_batch, make_spec, make_step

BATCH = make_batch((30, 7, 24), 64, 11)
DFLASH2 = DFlash2(2, 16, 8, 100)
DFLASH2_ALL_CANDIDATES = DFlash2(2, 16, 8, 272)  # so that rounding cannot change which tokens are candidates
LILICORR = lilicorr(64)


def outcome(spec, device, batch=BATCH, **options):
    step, gradients = make_step(spec, device, **options)
    step.run(batch)
    return {"totals": step.totals, **gradients}


def worst(found, wanted):
    return max(error(found[name], wanted[name]) for name in wanted)


def scale_errors(found, wanted):
    """How far each gradient's projection on its reference is from 1. Rounding noise is nearly orthogonal to it."""
    errors = []
    for name, reference in wanted.items():
        projection = (found[name].double() * reference).sum() / reference.double().square().sum()
        errors.append(abs(projection.item() - 1))
    return torch.tensor(errors)


@pytest.mark.parametrize(("num_layers", "architecture"), [(1, DFlash()), (3, DFlash()), (2, DFLASH2)])
def test_fused_step_equals_autograd(device, num_layers, architecture):
    spec = make_spec(
        patterns=(AttentionPattern(9, True), AttentionPattern(None, False), AttentionPattern(None, True))[:num_layers],
        architecture=architecture,
    )
    attention = "triton" if runs_triton(torch.empty(0, device=device)) else "sdpa"
    assert worst(outcome(spec, device, attention=attention), outcome(spec, device, eager=True)) < 1e-4


@pytest.mark.parametrize("architecture", [EverySlot(), OnlyConvolutions(), DSPARK, DSPARK_ON_DFLASH])
def test_the_fused_step_follows_any_architecture(architecture):
    spec = make_spec(architecture=architecture)
    assert worst(outcome(spec, CPU), outcome(spec, CPU, eager=True)) < 1e-4
    fp8 = outcome(spec, CPU, dtype=torch.bfloat16, fp8=True)
    assert scale_errors(fp8, outcome(spec, CPU, eager=True)).median() < 0.1


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", [DSPARK, LILICORR, lilicorr(64, conv_kernel_size=None)])
def test_passes_and_chunks_change_nothing_for_a_loss_in_chunks(kind, architecture, monkeypatch):
    spec, device, loss = make_spec(architecture=architecture), torch.device(kind), LossOptions("lk", "dpace")
    wanted = outcome(spec, device, eager=True, loss=loss)
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, kind, 1)  # 16 rows, so that a pass of 6 blocks is two chunks
    assert worst(outcome(spec, device, memory_plan=MemoryPlan(30, 1), loss=loss), wanted) < 1e-4


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("fp8", "allowed"), [(False, 0.03), (True, 0.15)])
@pytest.mark.parametrize(
    ("architecture", "loss"), [(DSPARK, "ce"), (DSPARK, "kl"), (lilicorr(12), "ce"), (lilicorr(12), "kl")]
)
def test_a_loss_in_chunks_is_close_in_low_precision(kind, fp8, allowed, architecture, loss):
    """FP8 pads these 12 tokens. All are LiLiCorr's candidates, but rounding swaps some of their ranks."""
    spec, device = make_spec(architecture=architecture, vocab_size=12, mask_token=11), torch.device(kind)
    batch = make_batch((30, 7, 24), 64, 32)
    batch.tokens[:] %= 12
    options = {"batch": batch, "num_anchors": 32, "loss": LossOptions(loss)}
    found, wanted = outcome(spec, device, dtype=torch.bfloat16, fp8=fp8, **options), outcome(spec, device, **options)
    assert error(found["totals"][0], wanted["totals"][0]) < 0.02
    errors = scale_errors(found, wanted)
    assert errors.median() < allowed and errors.quantile(0.9) < 3 * allowed


class DeviceOnly(TorchDispatchMode):
    """Fails on an operation that has a tensor on the host, which a CUDA graph would not follow."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for value in torch.utils._pytree.tree_leaves((args, kwargs, result)):
            assert not (isinstance(value, torch.Tensor) and value.is_cpu), operation
        return result


@pytest.mark.parametrize("architecture", [DSPARK, lilicorr(8)])
@pytest.mark.parametrize(
    ("fp8", "loss"), [(False, LossOptions("ce", "dpace")), (True, LossOptions("lk", "decay", "argmax"))]
)
def test_a_step_never_reads_a_value_on_the_host(architecture, fp8, loss, monkeypatch):
    """Meta tensors have no values, so waiting for the device or taking a shape from the data fails, as in a capture."""
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "meta", 1)
    spec = make_spec(architecture=architecture, patterns=(AttentionPattern(9, True),))
    options = {"fp8": fp8, "loss": loss, "num_anchors": 4, "memory_plan": MemoryPlan(80, 0)}
    step, _ = make_step(spec, torch.device("meta"), torch.bfloat16, **options)
    with DeviceOnly():
        step._compute(1, backward=True)
        step._compute(1, backward=False)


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
@pytest.mark.parametrize("architecture", [DFlash(), DFLASH2])
def test_saving_memory_changes_nothing(options, kind, architecture):
    spec, device = make_spec(architecture=architecture), torch.device(kind)
    assert worst(outcome(spec, device, **options), outcome(spec, device, eager=True)) < 1e-4


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("architecture", "allowed"), [(DFlash(), 0.3), (DFLASH2_ALL_CANDIDATES, 0.5)])
def test_fp8_is_close_and_follows_the_weights(kind, architecture, allowed):
    """Random convolutions magnify any rounding threefold, bf16's too."""
    spec, device = make_spec(architecture=architecture), torch.device(kind)
    steps = [make_step(spec, device, torch.bfloat16, fp8=True), make_step(spec, device, eager=True)]
    for step, _ in steps:
        step.drafter.layers[1].down.weight.data *= -2
        step.weights_changed()
        step.run(BATCH)
    assert error(steps[0][0].totals[0], steps[1][0].totals[0]) < 0.02
    assert 0.02 < worst(steps[0][1], steps[1][1]) < allowed
    errors = scale_errors(steps[0][1], steps[1][1])
    assert errors.median() < 0.1 and errors.max() < 0.6 * allowed


def test_batches_add_up_and_one_without_anchors_adds_nothing():
    step, gradients = make_step(make_spec())
    for batch in (BATCH, make_batch((30, 7), 64, 0), BATCH):
        step.run(batch)
    once = outcome(make_spec(), torch.device("cpu"))
    assert worst({"totals": step.totals, **gradients}, {name: 2 * value for name, value in once.items()}) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("attention", "architecture", "allowed"),
    [
        ("triton", DFlash(), 0.05),
        ("flex", DFlash(), 0.05),
        ("sdpa", DFlash(), 0.05),
        ("triton", DFLASH2_ALL_CANDIDATES, 0.15),
    ],
)
def test_graph_follows_new_batches_without_compiling_or_waiting(attention, architecture, allowed):
    spec, device = make_spec(head_dim=64, architecture=architecture), torch.device("cuda")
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
    errors = scale_errors(gradients, wanted)
    assert errors.median() < 0.015 and errors.max() < allowed / 2


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [DSpark(64), LiLiCorr(CorrelatorSizes(8, 32, factor_dim=32))])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_graph_of_a_loss_in_chunks_equals_its_launches(architecture, fp8, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cuda", 160 * 32)  # two chunks
    spec, device = make_spec(head_dim=64, vocab_size=32, mask_token=31, architecture=architecture), torch.device("cuda")
    options = {"token_budget": 512, "num_anchors": 64, "attention": "triton", "fp8": fp8}
    (step, gradients), (reference, wanted) = (make_step(spec, device, torch.bfloat16, **options) for _ in range(2))
    reference.graphs = {}
    for seed, lengths in enumerate([(300, 200), (60,)]):
        batch = make_batch(lengths, 512, 64, seed)
        batch.tokens[:] %= 32
        step.run(batch)
        reference.run(batch)
    assert step.graphs and error(step.totals, reference.totals) < 1e-3 and worst(gradients, wanted) < 0.02


def test_less_memory_means_smaller_passes_and_only_then_recomputing():
    spec = make_spec(
        hidden_size=5120, intermediate_size=17408, vocab_size=248320, patterns=(AttentionPattern(None, True),) * 5
    )
    shape, chosen = StepShape(spec, 4096, 16384 * 6, "bf16"), []
    for free in range(40 << 30, 0, -(1 << 27)):
        memory_plan = shape.choose_memory_plan(free, None)
        assert memory_plan == MemoryPlan(4096, 5) or shape.activation_bytes(memory_plan) < free
        chosen.append(memory_plan)
    smaller_passes = [(16384, 0), (12288, 0), (8192, 0), (6144, 0), (4096, 0)]
    assert list(dict.fromkeys(chosen)) == [*smaller_passes, (4096, 2), (4096, 3), (4096, 4), (4096, 5)]
    assert shape.choose_memory_plan(0, False).num_recomputed == 0
