"""Whatever a checkpoint holds that changes the function is applied, or refused by name."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from draftline.errors import InputError
from draftline.target.features import check_checkpoint, load_target, takes_fast_path
from draftline.target.hf.model import load_model
from tests.helpers import CPU, error, make_batch
from tests.target.checkpoints import edited_copy, fp8_copies, open_source, read_tensors

TAPS = (0, 2)
BATCH = make_batch((9, 5), 16, 0)
PROJECTION = "model.layers.1.self_attn.o_proj"
FP8 = {"quantization_config": {"quant_method": "fp8"}}


def features(folder):
    target = load_target(open_source(folder), TAPS, CPU, "fp32", BATCH)
    out = torch.empty(len(BATCH.tokens), 128)
    target.write_features(BATCH, out)
    return out[: BATCH.bounds[1]]


def assert_computes_as(folder, plain):
    """Our features and our model's logits for `folder` are what transformers alone gives for `plain`."""
    tokens = torch.tensor(BATCH.tokens[None, : BATCH.bounds[1]])
    wanted = AutoModelForCausalLM.from_pretrained(plain)(tokens, output_hidden_states=True)
    assert error(features(folder), torch.cat([wanted.hidden_states[tap + 1][0] for tap in TAPS], 1)) < 1e-5
    assert error(load_model(open_source(folder), CPU, torch.float32)(tokens).logits, wanted.logits) < 1e-5


def assert_refused(folder, match):
    with pytest.raises(InputError, match=match):
        features(folder)
    with pytest.raises(InputError, match=match):
        load_model(open_source(folder), CPU, torch.float32)


def compressed_tensors(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}
    return {"quantization_config": settings}


def modelopt(algorithm):
    return {"hf_quant_config.json": {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}}


PER_TENSOR = {"block": (None, None), "scale_name": "weight_scale", "scale_shape": torch.squeeze}
PER_CHANNEL = {"block": (1, None), "scale_name": "weight_scale"}
FP8_FORMS = {
    "per tensor": PER_TENSOR | {"config": FP8},
    "partial blocks": {
        "block": (48, 24),
        "scale_name": "weight_scale_inv",
        "config": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 24]}},
    },
    "compressed-tensors per channel": PER_CHANNEL | {"config": compressed_tensors(strategy="channel")},
    "compressed-tensors blocks": {
        "block": (16, 32),
        "scale_name": "weight_scale",
        "config": compressed_tensors(strategy="block", block_structure=[16, 32]),
    },
    "modelopt": PER_TENSOR | {"config": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}},
    "modelopt's file alone": PER_TENSOR | {"files": modelopt("FP8")},
    "modelopt per channel": PER_CHANNEL
    | {"scale_shape": torch.flatten, "files": modelopt("FP8_PER_CHANNEL_PER_TOKEN")},
    "modelopt blocks": {
        "block": (128, 128),
        "scale_name": "weight_scale",
        "scale_shape": lambda scales: scales[:, None, :, None],
        "files": modelopt("FP8_PB_WO"),
    },
}


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *(("llama", form) for form in FP8_FORMS if form != "modelopt blocks"),
        ("qwen3_5_wrapped", "modelopt blocks"),
        ("qwen3_moe", "per tensor"),
        ("qwen3_moe", "partial blocks"),
        ("gemma2", "compressed-tensors blocks"),
        ("deepseek_v3", "partial blocks"),
        ("glm4_moe", "per tensor"),
    ],
)
def test_fp8_equals_its_dequantised_copy(targets, tmp_path, family, form):
    fp8, dequantised = fp8_copies(targets(family), tmp_path, **FP8_FORMS[form])
    assert open_source(fp8).quantisation == "fp8"
    assert takes_fast_path(open_source(fp8)) == (family in ("llama", "qwen3_5_wrapped", "qwen3_moe"))
    assert_computes_as(fp8, dequantised)


def test_microscaling_exponents_are_applied(target, tmp_path):
    values = torch.randn(64, 64).to(torch.float8_e4m3fn)
    exponents = torch.randint(120, 126, (64, 2), dtype=torch.uint8)
    weight = values.float() * 2.0 ** (exponents.repeat_interleave(32, 1) - 127.0)
    stored = {f"{PROJECTION}.weight": values, f"{PROJECTION}.weight_scale_inv": exponents}
    plain = edited_copy(target, tmp_path / "plain", {f"{PROJECTION}.weight": weight})
    assert_computes_as(edited_copy(target, tmp_path / "fp8", stored, FP8), plain)


IN_FP8 = {"weight": torch.ones(64, 64).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.01)}
PACKED = {"weight": None, "qweight": torch.ones(64, 8, dtype=torch.int32), "scales": torch.ones(1, 64)}
NVFP4 = {"weight": torch.ones(64, 32, dtype=torch.uint8), "weight_scale": torch.ones(64, 4).to(torch.float8_e4m3fn)}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("tensors", "settings", "match"),
    [
        ({"weight": IN_FP8["weight"]}, None, r"o_proj\.weight .* has no scale"),
        (IN_FP8 | {"weight_scale": torch.ones(2, 4)}, None, r"weight_scale .* has shape \[2, 4\]"),
        (IN_FP8 | {"weight_scale": torch.ones(1, 64)}, None, r"weight_scale .* has shape \[1, 64\]"),
        (IN_FP8 | {"weight_scale_2": torch.tensor(2.0)}, None, "weight_scale_2"),
        (IN_FP8 | {"weight_zero_point": torch.ones(1)}, None, "weight_zero_point"),
        (IN_FP8 | {"pre_quant_scale": torch.ones(64)}, None, "pre_quant_scale"),
        (IN_FP8, {"quant_method": "rotated"}, "quantised by rotated"),
        ({"weight_scale": torch.tensor(0.01)}, None, "weight_scale"),
        ({"weight": torch.ones(64, 64, dtype=torch.int8)}, None, "integer weights"),
        (NVFP4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (PACKED, None, "qweight"),
        (PACKED, {"quant_method": "awq", "bits": 4}, "quantised by awq"),
        (PACKED, {"quant_method": "gptq", "bits": 4}, "quantised by gptq"),
        ({"bias": torch.ones(64)}, None, r"o_proj\.bias"),
        ({"lora_A.weight": torch.ones(4, 64)}, None, "lora_A.*Merge the adapter"),
        ({"weight": torch.ones(64, 32)}, None, "other shapes.*o_proj"),
        ({"weight": None}, None, "lacks weights.*o_proj"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(targets, tmp_path, family, tensors, settings, match):
    stored = {f"{PROJECTION}.{name}": tensor for name, tensor in tensors.items()}
    folder = edited_copy(targets(family), tmp_path / "copy", stored, {"quantization_config": settings})
    assert_refused(folder, match)


def test_refusals_need_only_the_headers(target, tmp_path):
    check_checkpoint(open_source(target))
    with pytest.raises(InputError, match=r"o_proj\.bias"):
        check_checkpoint(open_source(edited_copy(target, tmp_path / "copy", {f"{PROJECTION}.bias": torch.ones(64)})))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_what_has_no_effect_is_passed_over(targets, tmp_path, family):
    inert = [
        "mtp.fc.weight",
        "model.visual.blocks.0.attn.qkv.weight",
        "v_head.summary.weight",
        "model.layers.4.eh_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.v_proj.v_scale",
    ]
    tensors = dict.fromkeys(inert, torch.ones(2))
    tensors[f"{PROJECTION}.bias"] = torch.zeros(64)
    tensors[f"{PROJECTION}.weight_zero_point"] = torch.zeros(1)
    tensors["lm_head.weight"] = read_tensors(targets(family))["model.embed_tokens.weight"]
    config = {"pretraining_tp": 2, "quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": {}}}
    if family == "llama":
        config |= {"sliding_window": 4, "use_sliding_window": False, "partial_rotary_factor": 1.0, "logit_scale": 1}
    assert_computes_as(edited_copy(targets(family), tmp_path / "copy", tensors, config), targets(family))


def test_a_scheme_that_only_transformers_knows_is_left_to_it(targets, tmp_path):
    exponents = torch.full((64, 2), 124, dtype=torch.uint8)
    values = torch.randn(64, 64).to(torch.float8_e4m3fn)
    stored = {f"{PROJECTION}.weight": values, f"{PROJECTION}.weight_scale_inv": exponents}
    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "dequantize": True}
    folder = edited_copy(targets("qwen3"), tmp_path / "mxfp8", stored, {"quantization_config": settings})
    plain = edited_copy(targets("qwen3"), tmp_path / "plain", {f"{PROJECTION}.weight": values.float() / 8})
    assert_computes_as(folder, plain)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "sliding_window", 256),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "residual_multiplier", 0.22),
        ("qwen3", "partial_rotary_factor", 0.5),
        ("qwen3", "attn_logit_softcapping", 50.0),
        ("qwen3_5", "sliding_window", 256),
    ],
)
def test_a_config_key_that_the_family_ignores_is_refused_by_name(targets, tmp_path, family, key, value):
    assert_refused(edited_copy(targets(family), tmp_path / "copy", config={key: value}), f"{key} = {value}")


def test_the_index_decides_which_files_are_read(targets, tmp_path):
    original = targets("gemma2")
    tensors = read_tensors(original)
    index = {"model.safetensors.index.json": {"metadata": {}, "weight_map": dict.fromkeys(tensors, "a.safetensors")}}
    folder = edited_copy(original, tmp_path / "copy", {f"{PROJECTION}.weight": torch.ones(64, 64)}, files=index)
    save_file(tensors, folder / "a.safetensors")
    assert_computes_as(folder, original)
