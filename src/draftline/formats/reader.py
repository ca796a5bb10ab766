"""Open a stored drafter, whatever its format, and refuse one that we would compute differently from an engine."""

import json
from typing import Any

import torch

from draftline.drafter.arch import ARCHITECTURES
from draftline.drafter.model import Drafter
from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.formats import speculators
from draftline.formats.tensors import read_tensors, stored_tensors
from draftline.formats.zlab_config import FORMAT_VERSION, Unsupported, check_supported, from_config
from draftline.system.files import check_version
from draftline.system.hub import locate
from draftline.target.source import Source

# What a drafter may store in place of borrowing its target's embedding and head. The last two reduce the vocabulary.
VOCABULARY_TENSORS = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")


def _as_zlab_config(config: dict[str, Any]) -> dict[str, Any]:
    """Choose the format that `config` is in, and translate from it."""
    if speculators.recognises(config):
        return speculators.to_zlab_config(config)
    return config


def read_spec(name: str) -> DrafterSpec:
    """Read the spec of the drafter `name`, a folder or a Hugging Face name, without its weights."""
    folder = locate(name, "drafter", weights=False)
    titles = " or ".join(architecture.title for architecture in ARCHITECTURES.values())
    class_names = [architecture.class_name for architecture in ARCHITECTURES.values()]
    remedy = f"Give a {titles} drafter, such as the drafter/ folder of a run."
    try:
        config = json.loads((folder / "config.json").read_bytes())
        check_version(config.get("draftline_format_version", 0), FORMAT_VERSION, folder)
        config = _as_zlab_config(config)
        if not config.get("architectures") or config["architectures"][0] not in class_names:
            raise InputError(f"The drafter {name} is a {config.get('architectures')}. {remedy}")
        spec = from_config(config)
        check_supported(config, spec)
        if (folder / "mask_embedding.pt").exists():
            raise Unsupported("mask_embedding.pt")
    except Unsupported as setting:
        raise InputError(f"The drafter {name} uses {setting}, which draftline does not compute. {remedy}") from setting
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The config.json of {name} is damaged or incomplete ({error!r}). {remedy}") from error
    return spec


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
    found = read_tensors(locate(name, "drafter", weights=True))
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
    return drafter
