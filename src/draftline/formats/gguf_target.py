"""What a drafter's GGUF file takes from its target, which is a checkpoint or the target's own GGUF file.

llama.cpp sizes a DFlash drafter's logits by the drafter's token list, and finds the mask token there. It tokenizes
text with the target alone.
"""

import re
from typing import Any, NamedTuple

from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.formats.gguf_file import GgufFile
from draftline.target.source import Source

_PREFIX = "tokenizer.ggml."
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class GgufTarget(NamedTuple):
    """The target's part of a drafter's file."""

    tokenizer_keys: dict[str, Any]
    has_mrope: bool  # llama.cpp then gives the drafter too four positions for each token


def describe_target(target: Source | GgufFile) -> GgufTarget:
    """Copy the keys of a GGUF target, or derive them from a checkpoint's tokenizer."""
    if isinstance(target, GgufFile):
        tokenizer_keys = {key: value for key, value in target.keys.items() if key.startswith(_PREFIX)}
        sections = _model_key(target, "rope.dimension_sections") or []
        return GgufTarget(tokenizer_keys, any(sections))
    rope = getattr(target.text, "rope_parameters", None) or {}
    return GgufTarget(_tokenizer_keys(target), "mrope_section" in rope)


def check_gguf_fit(spec: DrafterSpec, target: GgufFile) -> int:
    """Refuse a drafter whose shapes are not made for `target`. Return the target's number of layers."""
    remedy = "Give the target it was trained for."
    if _model_key(target, "target_layers"):
        raise InputError(f"{target.path} is a drafter. {remedy}")
    num_layers = (_model_key(target, "block_count") or 0) - (_model_key(target, "nextn_predict_layers") or 0)
    for key, ours, theirs in (
        ("hidden_size", spec.hidden_size, _model_key(target, "embedding_length")),
        ("vocab_size", spec.vocab_size, len(target.keys.get(f"{_PREFIX}tokens", ()))),
        ("num_target_layers", spec.num_target_layers or num_layers, num_layers),
    ):
        if ours != theirs:
            raise InputError(f"The drafter has {key} {ours}, but {target.path} has {theirs}. {remedy}")
    if max(spec.taps) >= num_layers or spec.mask_token >= spec.vocab_size:
        raise InputError(f"The drafter's target_layer_ids or mask_token_id lie outside {target.path}. {remedy}")
    return num_layers


def _model_key(file: GgufFile, name: str) -> Any:
    return file.keys.get(f"{file.keys.get('general.architecture')}.{name}")


def _tokenizer_keys(source: Source) -> dict[str, Any]:
    """The vocabulary, with all that llama.cpp compares between two models: its kind, the tokens, BOS and EOS."""
    import gguf

    tokenizer = source.tokenizer
    tokens, token_types = _token_table(source)
    merges = gguf.SpecialVocab(source.folder, load_merges=True).merges
    kind = _vocabulary_kind(source, tokens, merges)
    keys: dict[str, Any] = {"model": kind, "tokens": tokens, "token_type": token_types}
    if kind != "llama":
        keys["merges"] = merges
    # Only the converter's table of hashes knows a pre-tokenizer's name. llama.cpp refuses a name that it does not
    # know and warns without one, though it never runs a drafter's.
    keys["pre"] = "default"

    added_to_text = tokenizer.encode("")
    for role, token in (("bos", tokenizer.bos_token_id), ("eos", tokenizer.eos_token_id)):
        keys[f"add_{role}_token"] = token in added_to_text
        if token is not None:
            keys[f"{role}_token_id"] = token
    return {_PREFIX + name: value for name, value in keys.items()}


def _token_table(source: Source) -> tuple[list[str], list[int]]:
    """The text and the type of each row of the embedding table, also of those that only pad it."""
    from gguf import TokenType

    texts = {token: text for text, token in source.tokenizer.get_vocab().items()}
    added = source.tokenizer.added_tokens_decoder
    tokens = []
    token_types = []
    for token in range(source.text.vocab_size):
        if token not in texts:
            token_type = TokenType.UNUSED
        elif token in added and added[token].special:
            token_type = TokenType.CONTROL
        elif token in added:
            token_type = TokenType.USER_DEFINED
        elif _BYTE_TOKEN.fullmatch(texts[token]):
            token_type = TokenType.BYTE
        else:
            token_type = TokenType.NORMAL
        tokens.append(texts.get(token, f"[PAD{token}]"))
        token_types.append(int(token_type))
    return tokens, token_types


def _vocabulary_kind(source: Source, tokens: list[str], merges: list[str]) -> str:
    """llama.cpp's name for it: "gpt2" is byte-level BPE, and "llama" is SentencePiece, which needs no merges."""
    if not merges:
        return "llama"
    if source.config.model_type.startswith("gemma4"):
        return "gemma4"
    if "<0x0A>" in tokens:
        return "llama"
    return "gpt2"
