import pytest
import torch

from draftline.distributed.group import RankGroup
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.formats.tensors import stored_tensors
from draftline.train.optimizer import Optimizer, assign_owners
from tests.helpers import error, make_drafter, make_spec


def pieces(tensors):
    """Gates and up projections apart, as Muon takes them."""
    return {
        (name, index): piece
        for name, tensor in tensors.items()
        for index, piece in enumerate(tensor.chunk(2 if "gate_up" in name else 1))
    }


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_updates_equal_pytorchs_optimizers_after_averaging_and_clipping(kind):
    drafter = make_drafter(make_spec(intermediate_size=83, architecture=DFlash2(2, 8, 12, 4)))
    start = {name: value.clone() for name, value in drafter.state_dict().items()}
    optimizer = Optimizer(drafter, RankGroup(), kind, 0.95)
    optimizer.start(start)
    theirs = {key: value.clone().requires_grad_() for key, value in pieces(start).items()}
    matrices = [value for (name, _), value in theirs.items() if value.ndim == 2 and "codebook" not in name]
    others = [value for value in theirs.values() if not any(value is matrix for matrix in matrices)]
    references = [
        torch.optim.AdamW(others, 0.01, (0.9, 0.95), weight_decay=0),
        torch.optim.AdamW(matrices, 0.01, (0.9, 0.95), weight_decay=0.01)
        if kind == "adamw"
        else torch.optim.Muon(matrices, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    torch.manual_seed(0)
    for size in (1.0, 0.001, 0.02):  # clipped or not
        for gradient in optimizer.gradients.values():
            gradient += size * torch.randn_like(gradient)
        for key, gradient in pieces(optimizer.gradients).items():
            theirs[key].grad = gradient / 7
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0).item()
        assert optimizer.reduce().sqrt().item() / 7 == pytest.approx(norm, rel=1e-4)
        optimizer.update(0.01, 7, norm)
        for reference in references:
            reference.step()
    before, after = pieces(start), pieces(drafter.state_dict())
    # PyTorch's Muon orthogonalises in bf16.
    assert max(error(after[key] - before[key], theirs[key] - before[key]) for key in theirs) < (
        0.04 if kind == "muon" else 1e-4
    )


def muon_changes(device, dtype):
    """What two updates do to each master weight. The MLP's matrices have a side that the fused kernels do not take."""
    spec = make_spec(hidden_size=32, intermediate_size=83)
    start = make_drafter(spec).state_dict()
    optimizer = Optimizer(make_drafter(spec, device, dtype), RankGroup(), "muon", 0.95)
    optimizer.start(start)
    generator = torch.Generator().manual_seed(0)
    for learning_rate, weight in ((0.01, 7), (0.03, 2)):  # a CUDA graph must see these change
        for gradient in optimizer.gradients.values():
            gradient += torch.randn(gradient.shape, generator=generator).to(device)
        optimizer.update(learning_rate, weight, 0.5)
    return {name: parts["master"].cpu() - start[name] for name, parts in optimizer.state.items()}


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_muon_in_half_precision_follows_fp32(device):
    wanted = muon_changes(torch.device("cpu"), torch.float32)
    found = muon_changes(device, torch.bfloat16)
    errors = {name: error(found[name], wanted[name]) for name in wanted}
    assert max(errors.values()) < 0.04
    assert max(errors["fc.weight"], errors["layers.1.qkv.weight"]) < 0.004


def test_owners_get_whole_parameters_in_even_shares():
    sizes = {name: tensor.numel() for name, tensor in stored_tensors(make_drafter(make_spec())).items()}
    shares = assign_owners(sizes, 3)
    assert sorted(name for share in shares for name in share) == sorted(sizes)
    assert max(sum(sizes[name] for name in share) for share in shares) < 0.37 * sum(sizes.values())
