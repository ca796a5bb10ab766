"""Open a stored drafter, whatever its format, and refuse one that we would compute differently from an engine."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftline.drafter.arch import ARCHITECTURES
from draftline.drafter.model import Drafter
from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.formats import gguf_drafter, speculators
from draftline.formats.gguf_file import is_gguf, open_gguf
from draftline.formats.tensors import read_tensors, stored_tensors
from draftline.formats.zlab_config import FORMAT_VERSION, Unsupported, check_supported, from_config
from draftline.system.files import check_version
from draftline.system.hub import locate
from draftline.target.source import Source

# What a drafter may store in place of borrowing its target's embedding and head. The last two reduce the vocabulary.
VOCABULARY_TENSORS = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")
_MASK_EMBEDDING = "mask_embedding.pt"


def _as_zlab_config(config: dict[str, Any]) -> dict[str, Any]:
    """Choose the format that `config` is in, and translate from it."""
    if speculators.recognises(config):
        return speculators.to_zlab_config(config)
    return config


def locate_drafter(name: str, *, weights: bool) -> Path:
    """The folder of the drafter `name`, which is such a folder, a run folder or a Hugging Face name."""
    folder = Path(name).expanduser()
    if not (folder / "run.json").is_file() or (folder / "config.json").exists():
        return locate(name, "drafter", weights=weights)
    if not (folder / "drafter").is_dir():
        raise InputError(f"The run {name} has no drafter/ folder. Resume the run until it has exported one.")
    return locate(str(folder / "drafter"), "drafter", weights=weights)


def name_for_vllm(name: str) -> str:
    """The drafter `name` as vLLM takes it: a Hugging Face name, or the absolute folder that has its config."""
    if is_gguf(name):
        raise InputError(f"vLLM does not read the GGUF drafter {name}. Export it with --format z-lab.")
    if Path(name).expanduser().exists():
        return str(locate_drafter(name, weights=False).absolute())
    return name


def read_spec(name: str) -> DrafterSpec:
    """Read the spec of the drafter `name`, a GGUF file or anything that `locate_drafter` takes, without its weights."""
    titles = " or ".join(architecture.title for architecture in ARCHITECTURES.values())
    remedy = f"Give a {titles} drafter, such as the drafter/ folder of a run."
    settings = "config.json"
    try:
        if is_gguf(name):
            settings = "metadata"
            return gguf_drafter.read_spec(open_gguf(name))
        return _read_folder_spec(name, remedy)
    except Unsupported as setting:
        raise InputError(f"The drafter {name} uses {setting}, which draftline does not compute. {remedy}") from setting
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The {settings} of {name} is damaged or incomplete ({error!r}). {remedy}") from error


def _read_folder_spec(name: str, remedy: str) -> DrafterSpec:
    folder = locate_drafter(name, weights=False)
    config = json.loads((folder / "config.json").read_bytes())
    check_version(config.get("draftline_format_version", 0), FORMAT_VERSION, folder)
    config = _as_zlab_config(config)
    class_names = [architecture.class_name for architecture in ARCHITECTURES.values()]
    if not config.get("architectures") or config["architectures"][0] not in class_names:
        raise InputError(f"The drafter {name} is a {config.get('architectures')}. {remedy}")
    spec = from_config(config)
    check_supported(config, spec)
    if (folder / _MASK_EMBEDDING).exists():
        raise Unsupported(_MASK_EMBEDDING)
    return spec


def read_weights(name: str, only: Collection[str] | None = None) -> dict[str, Tensor]:
    """Read the tensors of the drafter `name`, or `only` some, by their z-lab names."""
    if not is_gguf(name):
        return read_tensors(locate_drafter(name, weights=True), only)
    tensors = gguf_drafter.read_tensors(open_gguf(name))
    return {key: tensor for key, tensor in tensors.items() if only is None or key in only}


def check_fit(spec: DrafterSpec, source: Source) -> None:
    """Refuse a drafter whose shapes are not made for the target `source`."""
    text = source.text
    remedy = "Give the target it was trained for."
    for key, ours, theirs in (
        ("hidden_size", spec.hidden_size, text.hidden_size),
        ("vocab_size", spec.vocab_size, text.vocab_size),
        ("num_target_layers", spec.num_target_layers or text.num_hidden_layers, text.num_hidden_layers),
    ):
        if ours != theirs:
            raise InputError(f"The drafter has {key} {ours}, but {source.name} has {theirs}. {remedy}")
    if max(spec.taps) >= text.num_hidden_layers or spec.mask_token >= text.vocab_size:
        raise InputError(f"The drafter's target_layer_ids or mask_token_id lie outside {source.name}. {remedy}")


def load(name: str, device: torch.device, dtype: torch.dtype, *, whole_vocabulary: bool = False) -> Drafter:
    """Load the drafter `name`, with frozen weights. A stored tensor that it has no use for is refused.

    With `whole_vocabulary`, the `VOCABULARY_TENSORS` are passed over: the caller has compared them with the target's.
    """
    drafter = Drafter(read_spec(name), device, dtype).requires_grad_(False)
    _fill(drafter, name, read_weights(name), whole_vocabulary)
    return drafter


def load_as_stored(name: str, spec: DrafterSpec) -> Drafter:
    """Load the drafter `name`, whose spec has been read, on the CPU and in the number format of its matrices."""
    found = read_weights(name)
    dtype = torch.float32
    if "fc.weight" in found and found["fc.weight"].dtype in (torch.bfloat16, torch.float16):
        dtype = found["fc.weight"].dtype
    drafter = Drafter(spec, torch.device("cpu"), dtype).requires_grad_(False)
    _fill(drafter, name, found, whole_vocabulary=False)
    return drafter


def _fill(drafter: Drafter, name: str, found: dict[str, Tensor], whole_vocabulary: bool) -> None:
    """Move the tensors that were `found` in the drafter `name` into `drafter`."""
    for key, view in stored_tensors(drafter).items():
        if key not in found or found[key].shape != view.shape:
            raise InputError(
                f"The drafter {name} has no tensor {key} of shape {list(view.shape)}. "
                "Check that model.safetensors is there and belongs to its config.json."
            )
        view.copy_(found.pop(key))
    unused = set(found)
    if whole_vocabulary:
        unused -= set(VOCABULARY_TENSORS)
    if unused:
        raise InputError(
            f"The drafter {name} has tensors that draftline does not compute with: {', '.join(sorted(unused)[:4])}. "
            "Give a drafter that borrows its target's embedding and head."
        )
