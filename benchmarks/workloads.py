"""The shapes that are measured. docs/performance.md describes them."""

from dataclasses import dataclass, replace

import numpy as np
from transformers import Qwen3_5TextConfig

from draftline.data.schedule import Batch, assemble
from draftline.drafter.spec import AttentionPattern, DrafterSpec


@dataclass(frozen=True)
class Workload:
    """A drafter, and a batch of documents of equal length."""

    spec: DrafterSpec
    num_documents: int
    length: int
    anchors: int  # in each document

    def batch(self) -> Batch:
        """Random tokens, all supervised."""
        random = np.random.RandomState(0)
        rows = random.randint(self.spec.vocab_size, size=(self.num_documents, self.length))
        batch = assemble([(tokens, np.ones(self.length, bool)) for tokens in rows], rows.size)
        anchors = [start + np.sort(random.permutation(self.length - 1)[: self.anchors]) for start in batch.bounds[:-1]]
        return replace(batch, anchors=np.concatenate(anchors))

    def tflop(self) -> float:
        """Count the matmuls of a plain forward and backward pass, attention aside. What we skip still counts."""
        spec = self.spec
        num_layers = len(spec.patterns)
        per_slot = 6 * num_layers * (2 * spec.query_size + 2 * spec.key_size + 3 * spec.intermediate_size)
        per_block = spec.block_size * per_slot + spec.num_drafts * 4 * spec.vocab_size
        per_token = 4 * spec.feature_size + 6 * num_layers * 2 * spec.key_size
        return self.num_documents * spec.hidden_size * (self.anchors * per_block + self.length * per_token) / 1e12


_FLAGSHIP = DrafterSpec(
    hidden_size=5120,
    intermediate_size=17408,
    num_heads=32,
    num_key_heads=8,
    head_dim=128,
    vocab_size=248320,
    patterns=(AttentionPattern(2048, True),) * 4 + (AttentionPattern(None, False),),
    block_size=16,
    taps=(1, 16, 31, 46, 61),
    num_target_layers=64,
    mask_token=7,
    rope_theta=1e7,
    max_positions=262144,
)
_SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_heads": 8, "num_key_heads": 4, "head_dim": 64}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_heads": 4, "num_key_heads": 2, "head_dim": 16}

WORKLOADS = {
    "D": Workload(_FLAGSHIP, 1, 4096, 512),
    "Q": Workload(
        replace(_FLAGSHIP, **_SMALL, vocab_size=49152, patterns=(AttentionPattern(None, False),) * 5), 16, 256, 64
    ),
    "tiny": Workload(replace(_FLAGSHIP, **_TINY, vocab_size=512), 1, 128, 16),
}

_FLAGSHIP_TARGET = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
}
_TINY_TARGET = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "vocab_size": 512,
}


def target_config(tiny: bool) -> Qwen3_5TextConfig:
    """Qwen3.6-27B's language model, or a small one of the same make."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    sizes = _TINY_TARGET if tiny else _FLAGSHIP_TARGET
    return Qwen3_5TextConfig(**sizes, head_dim=256, max_position_embeddings=262144, rope_parameters=rope)
