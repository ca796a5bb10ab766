"""Quantised checkpoints are priced from the config at the size that their tensors have."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.errors import InputError
from draftline.forecast.costs import TargetCost
from draftline.system.gpus import GPUS
from draftline.target.features import check_checkpoint, why_not_builtin
from draftline.target.hf.model import load_model
from tests.helpers import CPU, error
from tests.target.checkpoints import edited_copy, open_source, read_tensors


def groups(*, ignore=(), **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ["lm_head", *ignore]}


def quantised(base, tmp_path, settings):
    return open_source(edited_copy(base, tmp_path / "copy", config={"quantization_config": settings}))


@pytest.mark.parametrize(
    ("family", "settings", "part", "bits"),
    [
        ("qwen3", {"quant_method": "awq", "bits": 4, "group_size": 32}, "_proj", 4 + 20 / 32),
        ("qwen3", {"quant_method": "gptq", "bits": 8, "group_size": 32}, "_proj", 8 + 24 / 32),
        ("qwen3", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "_proj", 4.5),
        ("qwen3", {"quant_method": "fp8", "weight_block_size": [16, 16]}, "_proj", 8.125),
        ("qwen3", groups(type="int", num_bits=8, group_size=32, ignore=["re:.*self_attn.*"]), ".mlp.", 8.5),
        ("qwen3_moe", groups(type="float", num_bits=4, group_size=16), "_proj", 4.5),
        (
            "mistral3",
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["language_model.model.layers.*.self_attn*"]},
            ".mlp.",
            4.5,
        ),
        (
            "gpt_oss",
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            ".experts.",
            4.25,
        ),
    ],
)
def test_each_scheme_has_its_real_size(targets, tmp_path, family, settings, part, bits):
    wanted = 0
    for key, tensor in read_tensors(targets(family)).items():
        if part in key and "bias" not in key:
            wanted += tensor.numel() * bits / 8
        else:
            wanted += tensor.nbytes
    source = quantised(targets(family), tmp_path, settings)
    (source.folder / "model.safetensors").unlink()
    assert TargetCost(source, 2, "bf16", GPUS["h100"]).stored_bytes == wanted


def test_packed_layers_take_their_stored_size_in_memory(targets, tmp_path):
    def resident_bytes(bits):
        settings = {"quant_method": "gptq", "bits": bits, "group_size": 32}
        source = quantised(targets("qwen3"), tmp_path / str(bits), settings)
        return TargetCost(source, 2, "bf16", GPUS["h100"]).resident_bytes

    num_weights = 3 * 64 * (2 * 64 + 2 * 32 + 3 * 128)
    assert resident_bytes(8) - resident_bytes(4) == num_weights * (4 + 4 / 32) / 8


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        (groups(type="float", num_bits=4, group_size=16), "compressed-tensors"),
    ],
)
def test_what_we_cannot_run_is_known_without_its_weights(target, tmp_path, settings, name):
    assert why_not_builtin(open_source(target)) is None
    source = quantised(target, tmp_path, settings)
    (source.folder / "model.safetensors").unlink()
    assert f"is quantised by {name}, which" in why_not_builtin(source)
    with pytest.raises(InputError, match=f"{name}.*bf16 or FP8 checkpoint"):
        check_checkpoint(source)


def test_mxfp4_experts_are_dequantised(targets, tmp_path):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])
    packed = {}
    plain = {}
    for key, weight in read_tensors(targets("gpt_oss")).items():
        if weight.ndim == 3:
            num_experts, num_inputs, num_outputs = weight.shape
            codes = torch.randint(16, (num_experts, num_outputs, num_inputs // 32, 32))
            packed[key] = None
            packed[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            packed[f"{key}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
            plain[key] = (values[codes] / 32).flatten(2).transpose(1, 2)
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    source = open_source(edited_copy(targets("gpt_oss"), tmp_path / "mxfp4", packed, config))
    check_checkpoint(source)
    wanted = AutoModelForCausalLM.from_pretrained(edited_copy(targets("gpt_oss"), tmp_path / "plain", plain))
    tokens = torch.tensor([[1, 2, 3]])
    assert error(load_model(source, CPU, torch.float32)(tokens).logits, wanted(tokens).logits) < 1e-5
