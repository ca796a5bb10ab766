"""Write a random checkpoint that is too large to hold in memory at once."""

import json
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import TypeVar

from safetensors.torch import save_file
from torch import Tensor

Like = TypeVar("Like")


def write_shards(
    folder: Path, parameters: Mapping[str, Like], stored: Callable[[str, Like], dict[str, Tensor]], per_shard: int
) -> dict[str, str]:
    """Write the shards and their index, and return each key's shard. `stored` makes one parameter's tensors."""
    weight_map: dict[str, str] = {}
    for start in range(0, len(parameters), per_shard):
        shard = f"model-{start // per_shard:05}.safetensors"
        tensors = {}
        for name, like in islice(parameters.items(), start, start + per_shard):
            tensors |= stored(name, like)
        save_file(tensors, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return weight_map
