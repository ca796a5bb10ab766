"""Which optimizer updates each of a drafter's parameters."""

from torch import Tensor


def treatment_of(name: str, parameter: Tensor, kind: str) -> str:
    """Norms, convolution kernels and codebooks are no linear maps."""
    if parameter.ndim != 2 or not name.endswith(".weight"):
        return "undecayed"
    return "muon" if kind == "muon" else "decayed"
