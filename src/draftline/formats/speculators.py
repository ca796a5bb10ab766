"""The layout of the speculators library, which vLLM reads. Its tensors have z-lab's names; only its config differs."""

import json
from pathlib import Path
from typing import Any

from draftline.drafter.arch import ARCHITECTURES
from draftline.drafter.model import Drafter
from draftline.drafter.spec import DrafterSpec
from draftline.formats.engines import MIXED_CAUSALITY, has_mixed_causality
from draftline.formats.tensors import dtype_name, write_folder
from draftline.formats.zlab_config import to_config
from draftline.system.files import json_text
from draftline.system.hub import repeatable_name
from draftline.system.progress import log
from draftline.target.source import Source

_DEFAULTS = {"block_size": 8, "sliding_window_non_causal": False}


def recognises(config: dict[str, Any]) -> bool:
    return "speculators_model_type" in config


def to_zlab_config(config: dict[str, Any]) -> dict[str, Any]:
    """The z-lab config of the function that the speculators library trains, unless the backbone has `is_causal`."""
    model_type = config["speculators_model_type"]
    if model_type not in ARCHITECTURES:
        return {"architectures": [model_type]}  # for the reader to refuse by that name
    architecture = ARCHITECTURES[model_type]
    backbone = config["transformer_layer_config"]

    # Every outer key is carried over, so that one that changes the function is applied or refused as in z-lab's.
    section = {**_DEFAULTS, **architecture.speculators_defaults, **config}
    section["target_layer_ids"] = [layer - 1 for layer in config["aux_hidden_state_layer_ids"]]
    is_causal = backbone.get("is_causal")  # None: only sliding layers are causal
    if is_causal is None and section["sliding_window_non_causal"]:
        is_causal = False
    return backbone | {
        "architectures": [architecture.class_name],
        "dflash_config": section,
        "use_sliding_window": bool(backbone.get("sliding_window")),
        "is_causal": is_causal,
    }


def obstacles(spec: DrafterSpec) -> list[str]:
    """Name each setting of `spec` that this layout cannot hold, or that vLLM would misread from it."""
    found = []
    if spec.architecture.speculators_layout() is None:
        found.append(f"the {spec.architecture.title} architecture, for which speculators has no model type")
    if has_mixed_causality(spec):
        found.append(f"{MIXED_CAUSALITY} (vLLM applies sliding_window_non_causal to every layer)")
    if spec.logit_scale != 1:
        found.append(f"output_multiplier = {spec.logit_scale}")
    if spec.logit_cap:
        found.append(f"final_logit_softcapping = {spec.logit_cap}")
    return found


def export(drafter: Drafter, target: Source, folder: Path) -> None:
    """Write `drafter`, which has no `obstacles`, to `folder`, in the number format that it has."""
    if drafter.spec.architecture.first_draft_slot == 0:
        log.warning("vLLM 0.26 ignores sample_from_anchor in this layout. Use a later version, or --format z-lab.")
    write_folder(drafter, _to_config(drafter.spec, target, dtype_name(drafter)), folder)


def _to_config(spec: DrafterSpec, target: Source, dtype: str) -> dict[str, Any]:
    """Every key is written, because the library and vLLM have different defaults for several."""
    layout = spec.architecture.speculators_layout()
    assert layout is not None
    # vLLM makes its own config from this one alone, so `is_causal` and the dtype must stand in it too.
    backbone = to_config(spec) | {"dtype": dtype}
    version = backbone.pop("draftline_format_version")
    for key in ("architectures", "block_size", "mask_token_id", "target_layer_ids"):
        del backbone[key]
    # There must be no outer `model_type`: only without one does vLLM look for `speculators_config`.
    return {
        "architectures": [layout.class_name],
        "speculators_model_type": spec.architecture.name,
        "draftline_format_version": version,
        "dtype": dtype,
        "block_size": spec.block_size,
        "mask_token_id": spec.mask_token,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in spec.taps],
        "draft_vocab_size": spec.vocab_size,
        "target_hidden_size": None,
        "sliding_window_non_causal": not spec.patterns[0].causal,
        "sample_from_anchor": spec.architecture.first_draft_slot == 0,
        **layout.keys,
        "transformer_layer_config": backbone,
        "speculators_config": {
            "algorithm": spec.architecture.name,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": spec.num_drafts}],
            "verifier": {
                "name_or_path": repeatable_name(target.name),
                "architectures": target.config.architectures or [],
            },
        },
    }


def public_versions(folder: Path) -> dict[str, bytes]:
    """The config of the export in `folder` as it may be published: a target that is a local folder is not named."""
    config = json.loads((folder / "config.json").read_bytes())
    verifier = config["speculators_config"]["verifier"]
    if Path(verifier["name_or_path"]).is_absolute():
        verifier["name_or_path"] = None
    return {"config.json": json_text(config).encode()}
