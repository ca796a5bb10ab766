"""Digests that tell one target from another."""

import hashlib
import json

import torch
from safetensors import safe_open

from draftline.target.source import Source


def format_1_fingerprint(source: Source) -> str:
    """Tells fine-tunes of one model apart from a row of each tensor, however the shards are cut."""
    samples = {}
    for shard in source.shards:
        with safe_open(shard, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                stored = file.get_slice(key)
                shape = stored.get_shape()
                sample = stored[shape[0] // 2 : shape[0] // 2 + 1] if shape else file.get_tensor(key)
                samples[key] = shape, hashlib.sha256(sample.flatten().view(torch.uint8).numpy()).hexdigest()
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()
