"""How the optimizer treats each of a drafter's parameters."""

from enum import IntEnum

from draftline.drafter.model import Drafter


class Treatment(IntEnum):
    """The update rule of a parameter. The optimizer lays its buffers out in this order."""

    UNDECAYED = 0  # AdamW without weight decay
    DECAYED = 1  # AdamW
    MUON = 2


def choose_treatments(drafter: Drafter, optimizer: str) -> dict[str, Treatment]:
    """The treatment of each parameter, by name. Only linear maps are decayed, or go to Muon."""
    treatments = {}
    for name, parameter in drafter.named_parameters():
        if parameter.ndim != 2 or name.endswith(drafter.spec.architecture.lookup_tables):
            treatments[name] = Treatment.UNDECAYED
        elif optimizer == "muon":
            treatments[name] = Treatment.MUON
        else:
            treatments[name] = Treatment.DECAYED
    return treatments


def count_muon_matrices(name: str) -> int:
    """How many matrices Muon sees in a parameter, stacked along its rows: a gate and its up projection are two."""
    if "gate_up" in name:
        return 2
    return 1
