"""Every setting that changes a stored drafter's function is applied, or refused by its name."""

import json
from dataclasses import replace

import pytest

from draftline.drafter.arch.dflash2 import DFlash2
from draftline.drafter.spec import AttentionPattern
from draftline.errors import InputError
from draftline.formats.zlab import read_spec, to_config
from tests.helpers import make_spec

SPEC = make_spec("mixed")
ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture
def read(tmp_path):
    def read_config(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_spec(str(tmp_path))

    return read_config


def zlab_config(section=None, **top_level):
    config = to_config(SPEC) | top_level
    config["dflash_config"].update(section or {})
    return config


def speculators_config(model_type="dflash", backbone=None, **outer):
    inner = to_config(SPEC) | (backbone or {})
    for key in ("architectures", "dflash_config", "block_size", "mask_token_id", "target_layer_ids", "is_causal"):
        del inner[key]
    required = {"speculators_model_type": model_type, "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": 259}
    return {**required, "transformer_layer_config": inner, **outer}


@pytest.mark.parametrize(
    ("key", "harmless", "harmful"),
    [
        ("partial_rotary_factor", 1.0, 0.25),
        ("rotary_dim", 16, 8),
        ("use_gemma_norm", False, True),
        ("add_swa_attention_sink_bias", False, True),
        ("is_neox_style", True, False),
        ("target_hidden_size", 64, 128),
        ("eagle_aux_hidden_state_layer_ids", [1, 3], [2, 3]),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_wherever_it_stands(read, key, harmless, harmful):
    def configs(value):
        setting = {key: value}
        return [
            zlab_config(**setting),
            zlab_config(setting),
            zlab_config({key: harmless}, **setting),
            speculators_config(**setting),
            speculators_config(backbone=setting),
        ]

    for config in configs(harmless):
        assert read(config).taps == SPEC.taps
    for config in configs(harmful):
        with pytest.raises(InputError, match=key):
            read(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (zlab_config(rope_parameters=ROPE | {"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (zlab_config(rope_parameters=ROPE | {"rope_type": "longrope"}), "rope_type = longrope"),
        (
            zlab_config(rope_parameters={"full_attention": ROPE, "sliding_attention": {"rope_theta": 9.0}}),
            "rope_parameters that differ by layer type",
        ),
        (zlab_config({"rope_theta": 9.0}), "rope_theta in dflash_config"),
        (zlab_config({"rope_parameters": {"rope_theta": 9.0}}), "rope_parameters in dflash_config"),
        (zlab_config({"rope_scaling": YARN}), "rope_scaling in dflash_config"),
        (zlab_config(layer_types=["full_attention", "chunked_attention"]), "chunked_attention"),
        (speculators_config("eagle3"), "eagle3"),
    ],
)
def test_attention_that_is_not_computed_is_refused(read, config, message):
    with pytest.raises(InputError, match=message):
        read(config)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (zlab_config({"rope_theta": 500, "rope_parameters": ROPE, "rope_scaling": None}), {}),
        (zlab_config(rope_parameters=ROPE | {"mrope_section": [4, 2, 2]}), {}),  # for text it is plain RoPE
        (zlab_config(is_causal=None), {}),  # dflash_config still says that it is
        (zlab_config(logit_scale=0.5), {"logit_scale": 0.5}),
        (zlab_config(rope_scaling=YARN), {"rope_scaling": YARN}),
        (
            zlab_config(
                rope_parameters=dict.fromkeys(["full_attention", "sliding_attention"], YARN | {"rope_theta": 9})
            ),
            {"rope_theta": 9.0, "rope_scaling": YARN},
        ),
        (
            zlab_config(  # no layer is of the second type
                layer_types=["full_attention"] * 2,
                rope_parameters={"full_attention": {"rope_theta": 9}, "sliding_attention": ROPE},
            ),
            {"rope_theta": 9.0, "patterns": (AttentionPattern(None, True),) * 2},
        ),
        (
            zlab_config({"use_swa": True, "swa_window_size": 7}, layer_types=["full_attention"] * 2),
            {"patterns": (AttentionPattern(7, True),) * 2},
        ),
        (
            speculators_config("dflash2", selector_rank=12),
            {
                "architecture": DFlash2(selector_rank=12),
                "block_size": 8,
                "patterns": (AttentionPattern(9, False), AttentionPattern(None, False)),
            },
        ),
    ],
)
def test_a_setting_that_is_computed_is_applied(read, config, changes):
    assert read(config) == replace(SPEC, **changes)
