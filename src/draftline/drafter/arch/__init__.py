"""The drafter architectures, one module each, and the one place that chooses among them.

To add one, subclass `dflash.DFlash` in a new module, override what differs (`protocol.Architecture` says what can),
list it here, and add its name to the choices of `--architecture` in config/commands.py.
"""

from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.arch.dspark import DSpark
from draftline.drafter.arch.lilicorr import LiLiCorr
from draftline.drafter.arch.protocol import Architecture

ARCHITECTURES: dict[str, type[Architecture]] = {
    DFlash.name: DFlash,
    DFlash2.name: DFlash2,
    DSpark.name: DSpark,
    LiLiCorr.name: LiLiCorr,
}
DEFAULT_ARCHITECTURE = DFlash()
