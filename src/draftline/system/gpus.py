"""What a forecast needs to know of a device, and those figures for cards that the user can name."""

from dataclasses import dataclass

_SUSTAINED = 0.7  # of the nominal TFLOP/s and, below, of the nominal GB/s: what an H100 keeps up
_STREAMED = 0.88
_LINKED = 0.7  # an assumption


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    memory: int  # bytes
    tflops: dict[str, float]  # of a large product, sustained, for each number format that the card has
    bandwidth: float  # bytes a second, read plus written
    link: float  # bytes a second to another card of the node, one way
    is_gpu: bool = True


def _nominal(
    name: str, gib: float, fp32: float, bf16: float, has_fp8: bool, bandwidth: float, link: float
) -> DeviceSpec:
    tflops = {"fp32": fp32, "bf16": bf16} | ({"fp8": 2 * bf16} if has_fp8 else {})
    sustained = {precision: round(_SUSTAINED * rate, 1) for precision, rate in tflops.items()}
    return DeviceSpec(name, int(gib * 2**30), sustained, _STREAMED * bandwidth * 1e9, _LINKED * link * 1e9)


GPUS = {
    card.name: card
    for card in (
        _nominal("a100-40gb", 39.5, 19.5, 312, False, 1555, 300),
        _nominal("a100", 79.2, 19.5, 312, False, 2039, 300),
        _nominal("h100", 79.2, 67, 989, True, 3350, 450),
        _nominal("h200", 139.8, 67, 989, True, 4800, 450),
        _nominal("b200", 178.3, 75, 2250, True, 7700, 900),
        _nominal("l40s", 44.4, 91, 362, True, 864, 32),
        _nominal("4090", 23.6, 82, 165, True, 1008, 32),
        _nominal("5090", 31.3, 104, 209, True, 1792, 64),
    )
}
