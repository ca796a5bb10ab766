"""Digests that tell one target from another.

They are computed from the checkpoint's own files and never from what transformers makes of them, so an upgrade of
transformers leaves them unchanged. Run folders and answer files store them: what goes into one must not change.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import xxhash
from safetensors import safe_open

from draftline.errors import InputError
from draftline.system.hardware import count_cores
from draftline.target.adapter import Adapter
from draftline.target.shards import StoredTensor, is_unused
from draftline.target.source import Source

# Config keys that leave the language model's function alone. A key that is not known here counts as changing it.
_INERT_KEY = re.compile(
    r"_.*|name_or_path|model_name|architectures|auto_map|producer|version|\w+_version|unsloth_\w+"  # provenance
    r"|dtype|torch_dtype|use_cache|cache_implementation|return_dict|pretraining_tp|transformers\.js_config"  # running
    r"|output_(attentions|hidden_states|router_logits)"
    r"|initializer_range|gradient_checkpointing|router_aux_loss_coef|\w*dropout|\w+_pdrop|id2label|label2id"  # training
    r"|\w+_token_id|\w+_token_index|do_sample|temperature|top_p|max_length"  # tokenising and sampling
    r"|vision_config|audio_config|mtp_\w+|num_nextn_predict_layers"  # other components
)
_CHUNK_BYTES = 64 << 20  # one thread's task, so that a large embedding is shared among threads
_READ_BYTES = 1 << 20  # small enough to be hashed while it is still in the core's cache
_MAX_THREADS = 16

_fingerprints: WeakKeyDictionary[Source, str] = WeakKeyDictionary()


class _Chunk(NamedTuple):
    """A stretch of one tensor's bytes."""

    key: str
    shard: Path
    start: int
    end: int


class _Parts(NamedTuple):
    """The digests that make up a fingerprint."""

    config: str
    weights: str = ""
    adapter: str = ""


def fingerprint(source: Source) -> str:
    """A digest of the function that the target computes, as "<config digest>-<weights digest>".

    It covers every config key that can change the function, and every byte of the weights that the language model
    uses. Names, paths, the order of keys and how the shards are cut do not matter. Computed once for each `Source`.
    A target with an adapter has a third part, "-<adapter digest>".
    """
    if source not in _fingerprints:
        parts = [_config_digest(source), _weights_digest(source)]
        if source.adapter is not None:
            parts.append(_adapter_digest(source.adapter))
        _fingerprints[source] = "-".join(parts)
    return _fingerprints[source]


def describe_difference(earlier: str, current: str) -> str:
    """How two unequal fingerprints differ, in words that follow "the target has"."""
    before = _Parts(*earlier.split("-"))
    now = _Parts(*current.split("-"))
    differences = []
    if before.weights != now.weights:
        differences.append("other weights")
    if before.config != now.config:
        differences.append("other settings in config.json")
    if before.adapter != now.adapter:
        differences.append("another --adapter")
    return " and ".join(differences)


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _config_digest(source: Source) -> str:
    files = [source.read_json("config.json"), source.read_json("hf_quant_config.json")]
    return _digest(_canonical(files))


def _canonical(value: Any) -> Any:
    """A JSON value without its inert keys, and with 10000.0 spelt as 10000."""
    if isinstance(value, dict):
        return {key: _canonical(inner) for key, inner in value.items() if not _INERT_KEY.fullmatch(key)}
    if isinstance(value, list):
        return [_canonical(inner) for inner in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _weights_digest(source: Source) -> str:
    config = source.read_json("config.json")
    text_config = config.get("text_config") or config
    num_layers = text_config.get("num_hidden_layers")
    used = [tensor for tensor in source.tensors.values() if not is_unused(tensor.key, num_layers)]
    return _tensors_digest(used)


def _adapter_digest(adapter: Adapter) -> str:
    scaling = adapter.scaling_settings
    for key in ("rank_pattern", "alpha_pattern"):  # the first match counts, so their order matters
        scaling[key] = list(map(list, scaling[key].items()))
    return _digest([_canonical(scaling), _tensors_digest(list(adapter.tensors.values()))])


def _tensors_digest(used: Sequence[StoredTensor]) -> str:
    chunks = _cut_into_chunks(used)
    with ThreadPoolExecutor(min(count_cores(), _MAX_THREADS)) as pool:
        chunk_digests = list(pool.map(_hash_chunk, chunks))

    contents: dict[str, list[Any]] = {tensor.key: [tensor.dtype, tensor.shape] for tensor in used}
    for chunk, digest in zip(chunks, chunk_digests, strict=True):
        contents[chunk.key].append(digest)
    return _digest(contents)


def _cut_into_chunks(tensors: Sequence[StoredTensor]) -> list[_Chunk]:
    """Chunks in the order of the files, which suits a disk. The cuts count from each tensor's own start."""
    chunks = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.shard, tensor.start)):
        for start in range(tensor.start, tensor.end, _CHUNK_BYTES):
            chunks.append(_Chunk(tensor.key, tensor.shard, start, min(start + _CHUNK_BYTES, tensor.end)))
    return chunks


def _hash_chunk(chunk: _Chunk) -> str:
    """XXH3 of a chunk. Reading and hashing both release the GIL.

    Reads into one buffer take no page faults, unlike a memory map, whose faults also contend among threads.
    """
    digest = xxhash.xxh3_128()
    remaining = chunk.end - chunk.start
    buffer = memoryview(bytearray(min(remaining, _READ_BYTES)))
    with chunk.shard.open("rb", buffering=0) as file:
        file.seek(chunk.start)
        while remaining:
            num_read = file.readinto(buffer[:remaining])
            if not num_read:
                raise InputError(f"{chunk.shard} became shorter while it was read. Try again once it is whole.")
            digest.update(buffer[:num_read])
            remaining -= num_read
    return digest.hexdigest()


def format_1_fingerprint(source: Source) -> str:
    """The digest that format 1 stores. It covers only the middle row of each tensor, however the shards are cut."""
    samples: dict[str, Any] = {}
    if source.adapter is not None:  # format 1 knew no adapters, so nothing that it stored may match
        samples["adapter"] = _adapter_digest(source.adapter)
    for shard in source.shards:
        with safe_open(shard, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                stored = file.get_slice(key)
                shape = stored.get_shape()
                if shape:
                    middle = shape[0] // 2
                    sample = stored[middle : middle + 1]
                else:
                    sample = file.get_tensor(key)
                sample_bytes = sample.flatten().view(torch.uint8).numpy()
                samples[key] = [shape, hashlib.sha256(sample_bytes).hexdigest()]
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()
