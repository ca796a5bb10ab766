"""A target's checkpoint: its config, tokenizer and special tokens, its adapter, and its weight files on demand."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from draftline.config import TargetOptions
from draftline.data.chat.tokens import Chat
from draftline.errors import InputError
from draftline.system.hub import find_adapter, locate, locate_target
from draftline.target.adapter import Adapter
from draftline.target.quantisation import name_scheme
from draftline.target.shards import StoredTensor, read_headers, read_json

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(eq=False)
class Source:
    """Where a target comes from. Only `shards` and `tensors` need its weights."""

    name: str  # as the user gave it, or as its adapter names it
    folder: Path
    config: Any  # the whole transformers config
    trust_remote_code: bool = False
    adapter: Adapter | None = None

    @classmethod
    def open(cls, options: TargetOptions) -> "Source":
        """Find the target and its adapter, and read their configs."""
        name = options.target
        folder = locate_target(name)
        adapter = None
        if folder is None:
            adapter = _open_adapter_given_as_target(options)
            name = str(adapter.base_name)
            folder = _locate_base(adapter)
        elif options.adapter:
            adapter = Adapter.open(options.adapter)
        config = _read_config(name, folder, options.trust_remote_code)
        return cls(name, folder, config, options.trust_remote_code, adapter)

    @cached_property
    def text(self) -> Any:
        """The language model's config, also inside a vision-language wrapper.

        Where layers have settings of their own, as Gemma 4's head sizes, these are the first layer's.
        """
        text = self.config.get_text_config(decoder=True)
        if text.is_heterogeneous:
            return text.per_layer_config[0]
        return text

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
        is_named = self.adapter is not None and self.adapter.folder.samefile(self.folder)
        if not is_named and (beside := find_adapter(self.folder)):
            raise InputError(
                f"The target {self.name} has a LoRA adapter beside its weights ({beside.name}). To apply it, give "
                f"--adapter {self.name}. If it is merged already, move the adapter's files away."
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
        return read_json(self.folder / name)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer. An adapter's own vocabulary and chat template come before the base's."""
        tokenizer = self._load_tokenizer(self.name, self.folder)
        template = tokenizer.chat_template or _read_template(self.folder)
        if self.adapter is not None:
            folder = self.adapter.folder
            if any((folder / name).is_file() for name in _VOCABULARY_FILES):
                tokenizer = self._load_tokenizer(self.adapter.name, folder)
                template = tokenizer.chat_template or template
            else:
                template = _read_template(folder) or template
        tokenizer.chat_template = template
        return tokenizer

    def _load_tokenizer(self, name: str, folder: Path) -> Any:
        try:
            return AutoTokenizer.from_pretrained(folder, config=self.config, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot load the tokenizer of {name}: {str(error).splitlines()[0]} Put its files beside the weights."
            ) from error

    def check_token(self, token: int) -> None:
        """Refuse a token id that the embedding has no row for. A tokenizer may know such tokens, unused."""
        if token >= self.text.vocab_size:
            raise InputError(
                f"The text has token {token} ({self.tokenizer.decode([token])!r}), but the embedding of {self.name} "
                f"has only {self.text.vocab_size} rows. Remove that token from the data and the chat template, or "
                "give the tokenizer that belongs to these weights."
            )

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Every token that ends an answer."""
        entries = [
            self.read_json("generation_config.json").get("eos_token_id"),
            getattr(self.text, "eos_token_id", None),
            self.tokenizer.eos_token_id,
        ]
        if self.adapter is not None:
            entries.append(read_json(self.adapter.folder / "generation_config.json").get("eos_token_id"))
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


def _open_adapter_given_as_target(options: TargetOptions) -> Adapter:
    """The adapter that --target names, once it is known to say what its base is."""
    adapter = Adapter.open(options.target)
    if options.adapter:
        raise InputError(f"--target {adapter.name} is an adapter too. Give its base there, or leave out --adapter.")
    if adapter.base_name is None:
        raise InputError(f"{adapter.name} is a LoRA adapter that does not name its base. {_name_both(adapter)}")
    revision = adapter.settings.get("revision")
    if revision not in (None, "main"):
        raise InputError(
            f"{adapter.name} is a LoRA adapter for revision {revision} of {adapter.base_name}. {_name_both(adapter)}"
        )
    return adapter


def _locate_base(adapter: Adapter) -> Path:
    try:
        return locate(str(adapter.base_name), "base model", weights=False)
    except InputError as error:
        raise InputError(f"{adapter.name} is a LoRA adapter. {error} {_name_both(adapter)}") from error


def _name_both(adapter: Adapter) -> str:
    return f"To say where the base is, give --target BASE --adapter {adapter.name}."


def _read_config(name: str, folder: Path, trust_remote_code: bool) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The target {name} comes with its own model code. "
                "Read that code, then allow it with --trust-remote-code."
            ) from error
        raise InputError(
            f"transformers cannot read the config of {name}: {str(error).splitlines()[0]} "
            "Check the folder, or upgrade transformers."
        ) from error
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Give a causal language model.")
    return config


def _read_template(folder: Path) -> Any:
    """A chat template that no tokenizer brings: an adapter's, or that of a vision-language model's processor."""
    path = folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        if template:
            return template
    return None
