"""A LoRA adapter in PEFT's layout: its files, and what its config asks for. lora.py applies it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.errors import InputError
from draftline.system.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE_ADAPTER, locate_adapter
from draftline.target.shards import StoredTensor, read_headers, read_json

_SCALING_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}

# Settings that need no action. Any other that is switched on is refused, so a new PEFT variant is never half applied.
_PASSIVE_SETTING = re.compile(
    r"peft_type|peft_version|task_type|auto_mapping|base_model_name_or_path|revision|unsloth_\w+"  # provenance
    r"|inference_mode|lora_dropout|init_lora_weights|eva_config|runtime_config|merge_weights"  # training
    r"|megatron_core|qalora_group_size"  # always written, and read only with megatron_config or use_qalora
    r"|target_modules|exclude_modules|layers_to_transform|layers_pattern|modules_to_save|bias"  # shown by the keys
    r"|fan_in_fan_out|ensure_weight_tying"
)
# The others (PiSSA, OLoRA, LoftQ...) also change the base weights, in a way that the adapter does not store.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(eq=False)
class Adapter:
    """A LoRA adapter that is part of a target. Only `tensors` needs its weights."""

    name: str  # as the user gave it
    folder: Path
    settings: dict[str, Any]  # its adapter_config.json

    @classmethod
    def open(cls, name: str) -> "Adapter":
        """Find the adapter, and refuse it if its config asks for more than plain LoRA."""
        folder = locate_adapter(name, weights=False)
        adapter = cls(name, folder, read_json(folder / ADAPTER_CONFIG))
        adapter._check_is_plain_lora()
        adapter._check_scaling()
        return adapter

    @property
    def base_name(self) -> str | None:
        """The model that it was trained on, as its trainer named it."""
        return self.settings.get("base_model_name_or_path") or None

    @property
    def scaling_settings(self) -> dict[str, Any]:
        """The settings that decide the function together with the weights."""
        scaling = {}
        for key, default in _SCALING_DEFAULTS.items():
            value = self.settings.get(key)
            scaling[key] = default if value is None else value
        return scaling

    @property
    def rank(self) -> int:
        """The highest rank of any module."""
        scaling = self.scaling_settings
        return max([scaling["r"], *scaling["rank_pattern"].values()])

    def rank_of(self, module: str) -> int:
        """The rank of one module, which is named as in the adapter's keys."""
        scaling = self.scaling_settings
        return _match_pattern(scaling["rank_pattern"], module, scaling["r"])

    def scale_of(self, module: str) -> float:
        """What a module's B A is multiplied by: alpha / r, or alpha / √r with rsLoRA (Kalajdzievski, 2023)."""
        scaling = self.scaling_settings
        alpha = _match_pattern(scaling["alpha_pattern"], module, scaling["lora_alpha"])
        if scaling["use_rslora"]:
            return alpha / math.sqrt(self.rank_of(module))
        return alpha / self.rank_of(module)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """What the header of its weight file says, by stored key. The file is downloaded on first use."""
        path = locate_adapter(self.name, weights=True) / ADAPTER_WEIGHTS
        if not path.is_file():
            raise InputError(
                f"The adapter {self.name} has no {ADAPTER_WEIGHTS}. Download it again or, if its weights are pickled "
                "(adapter_model.bin), which draftline never opens, convert them to safetensors."
            )
        return read_headers([path])

    def refusal(self, what: str) -> InputError:
        """The error for something that PEFT applies and we do not."""
        return InputError(f"The adapter {self.name} has {what}, which draftline does not apply. {MERGE_ADAPTER}")

    def _check_is_plain_lora(self) -> None:
        if self.settings.get("peft_type") != "LORA":
            raise self.refusal(f"peft_type = {self.settings.get('peft_type')}")
        if self.settings.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
            raise self.refusal(f"init_lora_weights = {self.settings['init_lora_weights']}")
        for key, value in self.settings.items():
            if value and key not in _SCALING_DEFAULTS and not _PASSIVE_SETTING.fullmatch(key):
                raise self.refusal(f"{key} = {value}")

    def _check_scaling(self) -> None:
        """Refuse ranks, alphas and patterns that PEFT would not have written."""
        scaling = self.scaling_settings
        try:
            for pattern in [*scaling["rank_pattern"], *scaling["alpha_pattern"]]:
                re.compile(pattern)
            ranks = [scaling["r"], *scaling["rank_pattern"].values()]
            alphas = [scaling["lora_alpha"], *scaling["alpha_pattern"].values()]
            is_valid = min(ranks) >= 1 and all(math.isfinite(alpha) for alpha in alphas)
        except (AttributeError, TypeError, re.error):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{self.folder / ADAPTER_CONFIG} has no valid r, lora_alpha, rank_pattern or alpha_pattern. "
                "Save the adapter again with PEFT."
            )


def _match_pattern(values: dict[str, Any], module: str, default: Any) -> Any:
    """The value of the first regular expression that matches whole parts at the end of a module's name."""
    for pattern, value in values.items():
        if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
            return value
    return default
