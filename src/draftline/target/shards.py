"""The tensors in a target's safetensors shards: where each one lies, and whether the language model uses it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.errors import InputError

# What a wrapper or an older layout may have put before the names of the decoder's parameters.
DECODER_PREFIXES = ("", "model.", "model.language_model.", "language_model.", "language_model.model.")

# Stored fingerprints leave out what these patterns match, so changing them needs a new format of the run folder.
_OTHER_COMPONENT = re.compile(
    r"(model\.|language_model\.)*"
    r"(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector"  # other modalities
    r"|mtp|mtp_\w+|medusa_head"  # multi-token prediction
    r"|v_head|value_head|score)\."  # left by reinforcement learning
)
_RECOMPUTED_BUFFER = re.compile(r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$")
_ACTIVATION_SCALE = re.compile(
    r"[._](input_scale|input_scale_ub|input_zero_point|activation_scale)$"
    r"|(attn|attention|_proj)\.(q_scale|k_scale|v_scale|kv_scale|prob_scale|output_scale|k_zero_point|v_zero_point)$"
)
_LAYER_NUMBER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")


class StoredTensor(NamedTuple):
    """A tensor's entry in the header of its shard."""

    key: str
    shard: Path
    dtype: str  # safetensors' name, such as "BF16" or "F8_E4M3"
    shape: tuple[int, ...]
    start: int  # of its bytes in the file
    end: int

    def read(self) -> Tensor:
        """The tensor as it is stored, on the host."""
        # Opened for each tensor, so that the mapped pages do not add up in this process.
        with safe_open(self.shard, "pt") as file:
            return file.get_tensor(self.key)


def read_headers(shards: Sequence[Path]) -> dict[str, StoredTensor]:
    """Every tensor in `shards`, by its key. No weights are read."""
    tensors = {}
    for shard in shards:
        try:
            with safe_open(shard, "pt"):  # checks the header, and that the file is as long as the header says
                pass
        except SafetensorError as error:
            raise InputError(f"{shard} is damaged ({error}). Download it again.") from error
        # The library does not tell where a tensor's bytes lie.
        with shard.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_size))
            data_start = file.tell()
        header.pop("__metadata__", None)
        for key, entry in header.items():
            start, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            tensors[key] = StoredTensor(key, shard, entry["dtype"], shape, data_start + start, data_start + end)
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file that lies beside the shards, as it is written. Empty if there is none."""
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Download it again.") from error


def is_activation_scale(key: str) -> bool:
    """Whether a stored tensor only says how an engine rounds activations or its KV cache."""
    return _ACTIVATION_SCALE.search(key) is not None


def is_unused(key: str, num_layers: int | None) -> bool:
    """Whether a stored tensor is known to have no effect on the language model's logits."""
    if _OTHER_COMPONENT.match(key) or _RECOMPUTED_BUFFER.search(key) or is_activation_scale(key):
        return True
    # DeepSeek and GLM store their multi-token prediction head as a layer after the last.
    layer = _LAYER_NUMBER.match(key)
    return layer is not None and num_layers is not None and int(layer[1]) >= num_layers
