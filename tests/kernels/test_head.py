"""Each loss through the chunked head, against its formula in float64 with all logits at once."""

import pytest
import torch
import torch.nn.functional as F

from draftline.kernels.head import Head, LowRankBias, top_k
from draftline.kernels.muon import orthogonalise
from draftline.kernels.rows import quantise
from tests.helpers import error

LOSSES = ["ce", "kl", "lk"]


def reference_losses(loss, logits, teacher, labels):
    if loss == "ce":
        return F.cross_entropy(logits, labels, reduction="none")
    divergence = (teacher.softmax(1) * (teacher.log_softmax(1) - logits.log_softmax(1))).sum(1)
    overlap = torch.minimum(teacher.softmax(1), logits.softmax(1)).sum(1)
    share = torch.exp(-3 * overlap).detach()
    return divergence if loss == "kl" else share * divergence + (1 - share) * (1 - overlap)


def compare(device, loss, num_rows, vocab_size, dtype=torch.float32, fp8=False, sharpness=1.0, teacher_labels=False):
    """Relative errors of the losses and of their gradients."""
    torch.manual_seed(0)
    weight = (torch.randn(vocab_size, 64, device=device) / 4 + 0.3).to(dtype)  # real heads have a large common part
    labels = torch.randint(vocab_size, (num_rows,), device=device)
    labels[-1] = vocab_size - 1
    hidden, teacher = (torch.randn(2, num_rows, 64, device=device) * sharpness).to(dtype)
    hidden[::4] = (weight[labels[::4]] - 0.3) * 4 * sharpness  # rows that are right
    teacher[::2] = 0.7 * hidden[::2] + 0.3 * teacher[::2]
    head = Head(weight, fp8=fp8, loss=loss, teacher_labels=teacher_labels)
    head.rows_per_chunk = 16
    result = head(quantise(hidden, fp8), labels, quantise(teacher, fp8))

    leaf, taught = hidden.double().requires_grad_(), teacher.double() @ weight.double().T
    logits, labels = leaf @ weight.double().T, taught.argmax(1) if teacher_labels else labels
    losses = reference_losses(loss, logits, taught, labels)
    losses.sum().backward()
    if dtype == torch.float32 and not fp8:
        assert torch.equal(result.correct, logits.argmax(1) == labels) and result.correct.any()
        assert error(result.label_prob, logits.softmax(1).gather(1, labels[:, None])[:, 0]) < 1e-4
    return error(result.loss, losses), error(result.gradient, leaf.grad)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sharpness", [1.0, 30.0])  # the second saturates the softmax
def test_chunked_loss_equals_the_plain_one(device, loss, sharpness):
    assert max(compare(device, loss, 37, 9001, sharpness=sharpness)) < 1e-4


def test_labels_from_the_teacher(device):
    assert max(compare(device, "ce", 37, 301, teacher_labels=True)) < 1e-4


@pytest.mark.parametrize("loss", ["ce", "lk"])
def test_real_vocabulary_width(device, loss):
    assert max(compare(device, loss, 4, 248_320)) < 1e-4


@pytest.mark.parametrize("loss", LOSSES)
def test_fp8_with_a_vocabulary_that_needs_padding(device, loss):
    losses, gradient = compare(device, loss, 48, 1001, torch.float32 if device.type == "cpu" else torch.bfloat16, True)
    assert losses < 0.03 and gradient < 0.1


@pytest.mark.parametrize("loss", ["ce", "kl"])
@pytest.mark.parametrize("sharpness", [1.0, 100.0])  # at the second, the other tokens' probabilities underflow
def test_a_bias_and_log_probs_have_autograds_gradients(device, loss, sharpness):
    weight, bias_weight = torch.randn(2, 301, 64, device=device) / 4
    hidden, teacher, bias_inputs = torch.randn(3, 5, 64, device=device)
    labels, row_weights = torch.randint(301, (5,), device=device), torch.rand(5, device=device)
    hidden[0] = weight[labels[0]] * sharpness
    leaves = [tensor.double().requires_grad_() for tensor in (hidden, bias_inputs, bias_weight)]
    logits, taught = leaves[0] @ weight.double().T, teacher.double() @ weight.double().T
    head, rows = Head(weight, loss=loss, num_best=3), (quantise(hidden, False), labels, quantise(teacher, False))

    bias, grad_weight = LowRankBias(bias_inputs, bias_weight), torch.zeros_like(bias_weight)
    result, grad_logits = head.with_bias(*rows, bias, with_gradient=True)
    found = result.gradient * row_weights[:, None], bias.backward(grad_logits, row_weights, grad_weight), grad_weight
    losses = reference_losses(loss, logits + leaves[1] @ leaves[2].T, taught, labels)
    wanted = torch.autograd.grad(losses, leaves, row_weights.double(), retain_graph=True)
    assert error(result.loss, losses) < 1e-4 and all(error(*pair) < 1e-4 for pair in zip(found, wanted, strict=True))

    result, log_probs = head.with_log_probs(*rows, with_gradient=True)
    best, grad_best = logits.log_softmax(1).topk(3).values, torch.randn(5, 3, device=device)
    assert error(result.loss, reference_losses(loss, logits, taught, labels)) < 1e-4
    assert error(log_probs.values, best) < 1e-4
    assert error(log_probs.backward(grad_best), torch.autograd.grad(best, leaves[0], grad_best.double())[0]) < 1e-4


@pytest.mark.parametrize("vocab_size", [64, 272, 301, 4096])
def test_top_k_equals_pytorchs(vocab_size):
    logits = torch.randperm(5 * (vocab_size + 3)).view(5, -1).float()[:, :vocab_size]
    logits[0] = logits[0].sort().values  # the best tokens share a segment
    assert all(map(torch.equal, top_k(logits, 16), logits.topk(16)))


@pytest.mark.gpu
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("fp8", "allowed"), [(False, 0.03), (True, 0.1)])
def test_low_precision_at_the_real_width(loss, fp8, allowed):
    assert max(compare(torch.device("cuda"), loss, 48, 248_320, torch.bfloat16, fp8)) < allowed


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(3, 24, 70), (3, 70, 24)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(kind, shape):
    matrices = torch.randn(shape, device=kind) * torch.tensor([1e-6, 1, 1e3], device=kind)[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalise(matrices, torch.float32) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    assert error(middle, values.diag_embed()) < 1e-3 and 0.66 < values.min() < values.max() < 1.25
