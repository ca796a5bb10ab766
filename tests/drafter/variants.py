"""Architectures that exist only here, to show that the rest of the code asks the architecture and assumes nothing."""

from dataclasses import dataclass

from draftline.drafter.arch.convolution import Convolution
from draftline.drafter.arch.dflash import DFlash


@dataclass(frozen=True)
class EverySlot(DFlash):
    """Slot j >= 0 predicts the token at anchor + j + 1."""

    first_draft_slot = 0


@dataclass(frozen=True)
class OnlyConvolutions(DFlash):
    """Has wrappers, and no modules on the backbone's output."""

    def make_wrapper(self, spec):
        return Convolution(spec.hidden_size, 2, 16)
