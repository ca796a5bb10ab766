"""Small sizes of the real architectures, and two that exist only here, to show that the code assumes nothing."""

from dataclasses import dataclass

from draftline.drafter.arch.convolution import Convolution
from draftline.drafter.arch.correlator import CorrelatorSizes
from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dspark import DSpark
from draftline.drafter.arch.lilicorr import LiLiCorr

DSPARK = DSpark(markov_rank=12)
DSPARK_ON_DFLASH = DSpark(markov_rank=12, sample_from_anchor=False)


def lilicorr(num_candidates, width=24, **convolutions):
    return LiLiCorr(CorrelatorSizes(num_candidates, width, num_heads=2, factor_dim=20), **convolutions)


@dataclass(frozen=True)
class EverySlot(DFlash):
    """Slot j >= 0 predicts the token at anchor + j + 1."""

    first_draft_slot = 0


@dataclass(frozen=True)
class OnlyConvolutions(DFlash):
    """Has wrappers, and no modules on the backbone's output."""

    def make_wrapper(self, spec):
        return Convolution(spec.hidden_size, 2, 16)
