"""Which rows count as correct when several logits share the maximum, as they often do in bf16."""

import pytest
import torch

from draftline.kernels.softmax import cross_entropy, distil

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
