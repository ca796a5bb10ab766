"""What experts cost on the fast path, beyond the matmuls of the active weights that costs.py counts.

Each expert's rows are padded to whole tiles, and every routed row goes through memory between the kernels.
"""

import math
from typing import Any

from draftline.kernels.routing import TILE_ROWS
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import DTYPES
from draftline.target.fast.features import TOKENS_AT_A_TIME

_FLOPS_PER_WEIGHT = 2
_MATRICES_PER_EXPERT = 3
_ACCESSES = 2  # a routed row's activation and its output are each written and read
_QUANTISE_BYTES = 2  # in FP8, the activation is written and read once more
_ROUTING_SECONDS = 80e-6  # of a layer's small kernels


def routing_seconds(text: Any, num_layers: int, precision: str, device: DeviceSpec, num_tokens: int) -> float:
    """That time on a GPU, for the language model whose config is `text`. It is 0 for one without experts."""
    if not hasattr(text, "moe_intermediate_size"):
        return 0.0
    num_pieces = math.ceil(num_tokens / TOKENS_AT_A_TIME)
    num_routed = num_tokens / num_pieces * text.num_experts_per_tok
    # An expert's last tile is half empty on average, and one with few rows still takes a whole tile.
    num_padded = max(num_routed + text.num_experts * TILE_ROWS / 2, text.num_experts * TILE_ROWS)

    expert_weights = _MATRICES_PER_EXPERT * text.hidden_size * text.moe_intermediate_size
    padding_flops = _FLOPS_PER_WEIGHT * expert_weights * (num_padded - num_routed)
    row_bytes = _ACCESSES * (text.hidden_size + text.moe_intermediate_size) * DTYPES[precision].itemsize
    if precision == "fp8":
        row_bytes += _QUANTISE_BYTES * text.moe_intermediate_size

    seconds = padding_flops / (1e12 * device.tflops[precision])
    seconds += num_padded * row_bytes / device.bandwidth
    return num_pieces * num_layers * (seconds + _ROUTING_SECONDS)
