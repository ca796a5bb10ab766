"""A target's checkpoint: its config, tokenizer and special tokens, and its weight files once they are asked for."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from draftline.config import TargetOptions
from draftline.data.chat.tokens import Chat
from draftline.errors import InputError
from draftline.system.hub import MERGE_ADAPTER, find_adapter, locate
from draftline.target.quantisation import name_scheme
from draftline.target.shards import StoredTensor, read_headers


@dataclass(eq=False)
class Source:
    """Where a target comes from. Only `shards` and `tensors` need its weights."""

    name: str  # as the user gave it
    folder: Path
    config: Any  # the whole transformers config
    trust_remote_code: bool = False

    @classmethod
    def open(cls, options: TargetOptions) -> "Source":
        """Find the target and read its config."""
        folder = locate(options.target, "target", weights=False)
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"The target {options.target} comes with its own model code. "
                    "Read that code, then allow it with --trust-remote-code."
                ) from error
            raise InputError(
                f"transformers cannot read the config of {options.target}: {str(error).splitlines()[0]} "
                "Check the folder, or upgrade transformers."
            ) from error
        if config.is_encoder_decoder:
            raise InputError(f"{options.target} is an encoder-decoder model. Give a causal language model.")
        return cls(options.target, folder, config, options.trust_remote_code)

    @property
    def text(self) -> Any:
        """The language model's config, also inside a vision-language wrapper."""
        return self.config.get_text_config(decoder=True)

    @property
    def quantisation_config(self) -> dict[str, Any]:
        """What the checkpoint says of its quantisation, in config.json or in modelopt's file. Empty if nothing."""
        for config in (self.config, self.text):
            if settings := getattr(config, "quantization_config", None):
                return settings
        modelopt = self.read_json("hf_quant_config.json")
        return modelopt.get("quantization", modelopt)

    @property
    def quantisation(self) -> str | None:
        """How the weights are stored: None if plainly, "fp8" for FP8 with scales, or another scheme's name."""
        return name_scheme(self.quantisation_config)

    @cached_property
    def shards(self) -> list[Path]:
        """The weight files, downloaded on first use."""
        if adapter := find_adapter(self.folder):
            raise InputError(
                f"The target {self.name} has a LoRA adapter beside its weights ({adapter.name}), which draftline "
                f"does not apply. {MERGE_ADAPTER} If it is merged already, move the adapter's files away."
            )
        folder = locate(self.name, "target", weights=True)
        weight_map = self.read_json("model.safetensors.index.json").get("weight_map")
        names = ["model.safetensors"]
        if weight_map:
            names = sorted(set(weight_map.values()))
        for name in names:
            if not (folder / name).is_file():
                raise InputError(
                    f"The target {self.name} has no {name}. Download it again or, if its weights are pickled "
                    "(.bin), which draftline never opens, convert them to safetensors."
                )
        return [folder / name for name in names]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """What the shards' headers say, by each tensor's stored key."""
        return read_headers(self.shards)

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON file of the checkpoint as it is written. Empty if there is none."""
        path = self.folder / name
        if not path.exists():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Download it again.") from error

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot load the tokenizer of {self.name}: {str(error).splitlines()[0]} "
                "Put its files beside the weights."
            ) from error

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Every token that ends an answer."""
        entries = [
            self.read_json("generation_config.json").get("eos_token_id"),
            getattr(self.text, "eos_token_id", None),
            self.tokenizer.eos_token_id,
        ]
        tokens = []
        for entry in entries:
            if isinstance(entry, list):
                tokens.extend(entry)
            else:
                tokens.append(entry)
        return frozenset(token for token in tokens if token is not None)

    @cached_property
    def chat(self) -> Chat:
        """The chat template with its tokenizer."""
        if not self.tokenizer.chat_template:
            raise InputError(
                f"The target {self.name} has no chat template. Use its instruction-tuned version, "
                "or put the template that you serve it with into chat_template.jinja in its folder."
            )
        return Chat(self.tokenizer, self.stop_tokens)
