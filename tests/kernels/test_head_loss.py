import pytest
import torch

from draftline.kernels.head_loss import HeadLoss, plain_head_loss
from draftline.kernels.rows import quantise
from tests.helpers import error


def compare(device, num_rows, num_words, dtype=torch.float32, fp8=False, sharpness=1.0):
    """Relative errors of the loss and of its gradient."""
    torch.manual_seed(0)
    head = (torch.randn(num_words, 64, device=device) / 4 + 0.3).to(dtype)  # real heads have a large common part
    labels = torch.randint(num_words, (num_rows,), device=device)
    labels[-1] = num_words - 1
    hidden = (torch.randn(num_rows, 64, device=device) * sharpness).to(dtype)
    hidden[::4] = (head[labels[::4]] - 0.3) * 4 * sharpness  # rows that are right
    weights = torch.rand(num_rows, device=device) * (torch.arange(num_rows, device=device) % 3 != 1)
    leaf = hidden.double().requires_grad_()
    loss = plain_head_loss(leaf, head.double(), labels, weights.double())
    loss.backward()
    result = HeadLoss(head, fp8=fp8, rows_per_chunk=16)(quantise(hidden, fp8), labels, weights)
    assert not result.gradient[weights == 0].any()
    if dtype == torch.float32 and not fp8:
        correct = ((hidden @ head.T).argmax(1) == labels)[weights > 0].sum()
        assert result.figures[1:].tolist() == pytest.approx(
            [weights.sum().item(), correct.item(), (weights > 0).sum().item()]
        )
    return error(result.figures[0], loss), error(result.gradient, leaf.grad)


@pytest.mark.parametrize("sharpness", [1.0, 30.0])  # the second saturates the softmax
def test_chunked_loss_equals_the_plain_one(device, sharpness):
    assert max(compare(device, 37, 9001, sharpness=sharpness)) < 1e-4


def test_real_vocabulary_width(device):
    assert max(compare(device, 4, 248_320)) < 1e-4


def test_fp8_with_a_vocabulary_that_needs_padding(device):
    loss, gradient = compare(device, 48, 1001, torch.float32 if device.type == "cpu" else torch.bfloat16, fp8=True)
    assert loss < 0.01 and gradient < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "allowed"), [(False, 0.02), (True, 0.08)])
def test_low_precision_at_the_real_width(fp8, allowed):
    assert max(compare(torch.device("cuda"), 48, 248_320, torch.bfloat16, fp8)) < allowed
