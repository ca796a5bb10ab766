"""What an architecture may put around each attention and MLP sublayer, in its eager and its fused form.

Q rows of blocks, H hidden size. A wrapper sits inside the residual branch, after the norm:

    stream + leave(sublayer(enter(norm(stream))))
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from draftline.kernels.rows import Rows


class FusedWrapping:
    """A wrapper's forward and backward passes, written out. This base class stands for no wrapper.

    An instance serves one sublayer on one pass, and keeps what its backward pass needs. The methods are called in
    their order here, and all their tensors are [Q, H]. In FP8 a wrapper is given plain rows, and quantises those that
    it hands to the sublayer's matmuls, in `enter` and `leave_backward`.
    """

    def enter(self, normed: Rows) -> Rows:
        """From the normed stream to the sublayer's input."""
        return normed

    def leave(self, output: Tensor) -> Tensor:
        """From the sublayer's output to what is added to the stream."""
        return output

    def leave_backward(self, grad_update: Rows) -> Rows:
        """From the gradient of what was added to the stream to that of the sublayer's output."""
        return grad_update

    def enter_backward(self, grad_input: Tensor) -> Tensor:
        """From the gradient of the sublayer's input to that of the normed stream."""
        return grad_input


class SublayerWrapper(nn.Module, ABC):
    """The weights around one sublayer. It may mix the slots of a block."""

    @abstractmethod
    def forward(self, normed: Tensor, sublayer: Callable[[Tensor], Tensor], block_size: int) -> Tensor:
        """From the normed stream [Q, H] to what is added to the stream [Q, H], in plain PyTorch."""

    @abstractmethod
    def fused(self, gradients: Mapping[Tensor, Tensor], block_size: int, fp8: bool) -> FusedWrapping:
        """The same function for one pass of the fused step. It adds to `gradients`, which are by parameter."""
