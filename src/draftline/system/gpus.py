"""The memory and speeds of a device, and a table of them for the GPUs that `plan --card` can name."""

from dataclasses import dataclass

# Shares of the data sheet's figures. The first two are what an H100 sustains, and the third is an assumption.
_SUSTAINED_TFLOPS_SHARE = 0.7
_SUSTAINED_BANDWIDTH_SHARE = 0.88
_SUSTAINED_LINK_SHARE = 0.7


@dataclass(frozen=True)
class DeviceSpec:
    """What a forecast needs to know of a GPU or a CPU."""

    name: str
    memory: int  # bytes
    tflops: dict[str, float]  # sustained in a large matmul, for each precision that the device has
    bandwidth: float  # bytes a second, read plus written
    link: float  # bytes a second to another GPU of the node, one way
    is_gpu: bool = True


def _from_data_sheet(
    name: str, *, gib: float, tflops: dict[str, float], memory_gb_s: int, link_gb_s: int
) -> DeviceSpec:
    return DeviceSpec(
        name=name,
        memory=int(gib * 2**30),
        tflops={precision: round(_SUSTAINED_TFLOPS_SHARE * rate, 1) for precision, rate in tflops.items()},
        bandwidth=_SUSTAINED_BANDWIDTH_SHARE * memory_gb_s * 1e9,
        link=_SUSTAINED_LINK_SHARE * link_gb_s * 1e9,
    )


_AMPERE_TFLOPS = {"fp32": 19.5, "bf16": 312.0}
_HOPPER_TFLOPS = {"fp32": 67.0, "bf16": 989.0, "fp8": 1978.0}
_TABLE = (
    _from_data_sheet("a100-40gb", gib=39.5, tflops=_AMPERE_TFLOPS, memory_gb_s=1555, link_gb_s=300),
    _from_data_sheet("a100", gib=79.2, tflops=_AMPERE_TFLOPS, memory_gb_s=2039, link_gb_s=300),
    _from_data_sheet("h100", gib=79.2, tflops=_HOPPER_TFLOPS, memory_gb_s=3350, link_gb_s=450),
    _from_data_sheet("h200", gib=139.8, tflops=_HOPPER_TFLOPS, memory_gb_s=4800, link_gb_s=450),
    _from_data_sheet(
        "b200", gib=178.3, tflops={"fp32": 75, "bf16": 2250, "fp8": 4500}, memory_gb_s=7700, link_gb_s=900
    ),
    _from_data_sheet("l40s", gib=44.4, tflops={"fp32": 91, "bf16": 362, "fp8": 724}, memory_gb_s=864, link_gb_s=32),
    _from_data_sheet("4090", gib=23.6, tflops={"fp32": 82, "bf16": 165, "fp8": 330}, memory_gb_s=1008, link_gb_s=32),
    _from_data_sheet("5090", gib=31.3, tflops={"fp32": 104, "bf16": 209, "fp8": 418}, memory_gb_s=1792, link_gb_s=64),
)

GPUS = {gpu.name: gpu for gpu in _TABLE}  # by the names in `config.GPU_NAMES`
