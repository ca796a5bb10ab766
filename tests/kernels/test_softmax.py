"""Ties between logits, which are common in bf16, and the probability of a given token."""

import pytest
import torch

from draftline.kernels.softmax import cross_entropy, distil, token_probs

VOCAB_SIZE = 17_000  # three of the kernels' tiles of 8,192 columns
PADDED_SIZE = 17_008

# The label, the columns that hold the row's maximum, and whether greedy decoding would choose the label.
TIES = [
    (5, [5], True),
    (5, [9], False),
    (5, [5, 6], True),
    (5, [4, 5], False),
    (0, [0, 1], True),
    (5, [5, 9000], True),
    (9000, [5, 9000], False),
    (9000, [8999, 9000], False),
    (9000, [9000, 9001, 16_999], True),
    (9000, [5, 9000, 16_999], False),
    (16_999, [9000, 16_999], False),
    (16_999, [16_999, VOCAB_SIZE], True),  # a padding column is no token
]


@pytest.mark.parametrize("loss", ["ce", "kl", "lk"])
def test_a_tie_goes_to_the_lowest_token_id(device, loss):
    logits = torch.rand(len(TIES), PADDED_SIZE, device=device)
    for row, (_, columns, _) in enumerate(TIES):
        logits[row, columns] = 2.0
    if device.type == "cuda":
        logits = logits.bfloat16()
    labels = torch.tensor([label for label, _, _ in TIES], device=device)
    expected = [is_chosen for _, _, is_chosen in TIES]
    assert (logits[:, :VOCAB_SIZE].argmax(1) == labels).tolist() == expected

    if loss == "ce":
        result = cross_entropy(logits, labels, VOCAB_SIZE, fp8=False)
    else:
        result = distil(logits, torch.randn_like(logits), labels, VOCAB_SIZE, fp8=False, lk=loss == "lk")
    assert result.correct.tolist() == expected


def test_token_probabilities_leave_out_the_padding_and_keep_the_logits(device):
    logits = 3 * torch.randn(3, PADDED_SIZE, device=device) + 100  # exp(100) overflows fp32
    logits[:, VOCAB_SIZE:] = 200
    if device.type == "cuda":
        logits = logits.bfloat16()
    tokens = torch.tensor([0, 9000, VOCAB_SIZE - 1], device=device)
    before = logits.clone()
    wanted = logits[:, :VOCAB_SIZE].double().softmax(1)[range(3), tokens]
    assert token_probs(logits, tokens, VOCAB_SIZE).tolist() == pytest.approx(wanted.tolist(), rel=1e-4, abs=0)
    assert torch.equal(logits, before)
