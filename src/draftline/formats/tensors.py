"""A drafter's tensors under the names that files use, which are those of a Qwen3 model in transformers."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftline.drafter.model import Drafter
from draftline.errors import InputError
from draftline.system.files import new_folder, write_json

# Our modules within a layer, and the parts that each is stored as. All other parameters are stored under our names.
_STORED_AS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "output": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def stored_tensors(drafter: Drafter) -> dict[str, Tensor]:
    """Views of a drafter's parameters, by their stored names."""
    stored = {}
    for name, tensor in drafter.state_dict().items():
        path = name.split(".")
        if path[0] != "layers" or path[2] not in _STORED_AS:
            stored[name] = tensor
            continue
        _, layer, module, weight_or_bias = path
        parts = _STORED_AS[module]
        views = tensor.chunk(len(parts))
        if module == "qkv":  # its parts differ in size
            views = tensor.split(list(drafter.spec.qkv_sizes))
        for part, view in zip(parts, views, strict=True):
            stored[f"layers.{layer}.{part}.{weight_or_bias}"] = view
    return stored


def dtype_name(drafter: Drafter) -> str:
    return str(drafter.fc.weight.dtype).removeprefix("torch.")


def write_folder(drafter: Drafter, config: dict[str, Any], folder: Path) -> None:
    """Write model.safetensors and config.json to `folder`."""
    tensors = {name: view.to("cpu", copy=True) for name, view in stored_tensors(drafter).items()}
    with new_folder(folder) as staging:
        save_file(tensors, staging / "model.safetensors", {"format": "pt"})
        write_json(staging / "config.json", config)
        # safetensors creates files that only their owner can read, and a server often runs as another user.
        (staging / "model.safetensors").chmod((staging / "config.json").stat().st_mode)


def read_tensors(folder: Path, only: Collection[str] | None = None) -> dict[str, Tensor]:
    """Read the tensors of all safetensors files in `folder`, or `only` some. Names lose any "model." prefix."""
    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    name = key.removeprefix("model.")
                    if only is None or name in only:
                        found[name] = file.get_tensor(key)
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Copy or download it again.") from error
    return found
