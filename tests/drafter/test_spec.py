from pathlib import Path

import pytest
from transformers import Qwen3_5TextConfig

from draftline.config import TargetOptions
from draftline.drafter.spec import AttentionPattern, choose_mask_token, design, spread_taps
from draftline.formats.zlab import to_config
from draftline.target.source import Source
from tests import tiny

PATTERNS = (AttentionPattern(2048, True),) * 5


def test_smollm2():
    spec = design(Source.open(TargetOptions(target=tiny.SMOLLM2)), PATTERNS, 16)
    assert (spec.num_heads, spec.num_key_heads, spec.head_dim, spec.intermediate_size) == (8, 4, 64, 1536)
    assert (spec.taps, spec.mask_token, spec.rope_theta) == ((0, 1, 2, 4, 8, 14, 20, 27), 16, 1e5)


def test_the_flagship_without_its_partial_rotary_factor(target):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    config = Qwen3_5TextConfig(hidden_size=5120, intermediate_size=17408, num_hidden_layers=64, rope_parameters=rope)
    spec = design(Source("27B", Path(target), config), PATTERNS, 16)
    assert (spec.num_heads, spec.num_key_heads, spec.head_dim, spec.intermediate_size) == (32, 8, 128, 17408)
    assert spec.taps == (1, 16, 31, 46, 61)
    assert to_config(spec)["rope_parameters"] == {"rope_type": "default", "rope_theta": 1e7}
    assert "partial" not in str(to_config(spec))


@pytest.mark.parametrize("num_layers", range(2, 12))
def test_taps_ascend_and_leave_out_the_last_layer(num_layers):
    taps = spread_taps(num_layers, 5)
    assert list(taps) == sorted(set(taps)) and 0 <= taps[0] <= taps[-1] < num_layers - 1


@pytest.mark.parametrize(("vocab_size", "wanted"), [(272, 259), (259, 257)])
def test_the_mask_token_is_in_the_table_and_ends_no_text(target, vocab_size, wanted):
    source = Source.open(TargetOptions(target=target))
    source.config.vocab_size = vocab_size
    assert choose_mask_token(source) == wanted
