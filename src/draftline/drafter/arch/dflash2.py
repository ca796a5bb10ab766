"""What DFlash2 adds to a drafter: short convolutions along the block, and a selector among each slot's best words."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.drafter.spec import Dflash2
from draftline.kernels.convolution import reference_convolve


class Convolution(nn.Module):
    """Two causal convolutions, before and after a sublayer, whose taps depend on the sublayer's input."""

    def __init__(self, hidden_size: int, shape: Dflash2) -> None:
        super().__init__()
        self.shape = shape
        self.base_kernel = nn.Parameter(torch.empty(2, shape.conv_kernel_size, hidden_size))
        num_groups = hidden_size // shape.conv_group_size
        self.kernel_projection = nn.Linear(hidden_size, 2 * shape.conv_kernel_size * num_groups, bias=False)

    def taps(self, normed: Tensor) -> Tensor:
        """What each row adds to the two base kernels: [rows, 2, taps, groups]."""
        return self.kernel_projection(normed).unflatten(1, (2, self.shape.conv_kernel_size, -1))

    def forward(self, rows: Tensor, side: int, taps: Tensor, block_size: int) -> Tensor:
        return reference_convolve(rows, self.base_kernel[side], taps[:, side], block_size)


class Selector(nn.Module):
    def __init__(self, hidden_size: int, vocab_size: int, shape: Dflash2) -> None:
        super().__init__()
        self.top_k = min(shape.selector_top_k, vocab_size)
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab_size, shape.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocab_size, shape.selector_rank))
        self.hidden_projection = nn.Linear(hidden_size, shape.selector_rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of `candidates` [rows, k], given the token before each row."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) * query[:, None]).sum(2, dtype=torch.float32)
