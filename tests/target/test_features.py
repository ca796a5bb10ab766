import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftline.config import TargetOptions
from draftline.errors import InputError, PreflightError
from draftline.target.fast import delta_net, families
from draftline.target.fast import features as fast
from draftline.target.features import check_servable, load_target
from draftline.target.hf import features as hf
from draftline.target.hf.model import load_model
from draftline.target.source import Source
from draftline.target.weights import Weights
from tests import tiny
from tests.helpers import CPU, error, make_batch

TAPS = (0, 2)
BATCH, PROBE = make_batch((70, 3, 1, 29, 66), 192, 0), make_batch((20, 5, 9), 40, 0, seed=1)
FAST = ("llama", "qwen3", "qwen3_5", "qwen3_5_wrapped", "qwen3_moe", "qwen3_5_moe")


def load(folder, device=CPU, precision="fp32"):
    return load_target(Source.open(TargetOptions(target=str(folder))), TAPS, device, precision, PROBE)


def packed(target, device=CPU, batch=BATCH):
    out = torch.full((len(batch.tokens), 128), torch.nan, device=device)
    target.write_features(batch, out)
    assert not out[batch.num_tokens :].any()
    return out[: batch.num_tokens].cpu()


@torch.no_grad()
def alone(folder, device=CPU, batch=BATCH, taps=TAPS):
    model, rows = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device), []
    for start, end in batch.extents():
        states = model(
            torch.tensor(batch.tokens[None, start:end], device=device), output_hidden_states=True
        ).hidden_states
        rows.append(torch.cat([states[tap + 1][0] for tap in taps], 1))
    return torch.cat(rows).cpu()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_packed_equals_alone(targets, family, device):
    if family not in FAST and fast.runs_triton(torch.empty(0)):
        pytest.skip("the transformers path has no kernels of ours")
    target = load(targets(family), device)
    assert isinstance(target, fast.FastTarget) == (family in FAST)
    found, wanted = packed(target, device), alone(targets(family), device)
    if device == CPU:
        assert error(found, wanted) < 1e-5
        return
    # With fla installed, transformers runs the delta rule in TF32. At a near tie, that gives a token another expert.
    errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
    allowed = 2e-2 if family == "qwen3_5" else 5e-3  # TF32 alone moves its worst token by 7e-3
    assert errors.quantile(0.8 if "moe" in family else 1) < allowed


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5"])
@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 1e-4, 0.03), ("fp8", 0.02, 0.3)])
def test_low_precision(targets, kind, family, precision, least, most):
    device = torch.device(kind)
    assert (
        least < error(packed(load(targets(family), device, precision), device), alone(targets(family), device)) < most
    )


def test_long_batches_go_through_in_pieces(targets, monkeypatch):
    monkeypatch.setattr(fast, "TOKENS_AT_A_TIME", 60)
    assert error(packed(load(targets("qwen3_5"))), alone(targets("qwen3_5"))) < 1e-5


@pytest.mark.parametrize(
    ("changes", "has_fast_path"),
    [
        ({"shard_size": "100KB"}, True),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}, True),
        ({"attention_bias": True}, True),
        ({"hidden_act": "gelu"}, False),
        ({"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, True),
    ],
)
def test_unusual_configs_stay_exact(tmp_path, changes, has_fast_path):
    target = load(tiny.save_target(tmp_path, "qwen3", **changes))
    assert isinstance(target, fast.FastTarget) == has_fast_path
    assert error(packed(target), alone(tmp_path)) < 1e-5


def test_nothing_after_the_last_tap_is_kept(targets):
    assert len(load(targets("qwen3")).layers) == 3
    names = [name for name, _ in load(targets("gemma2")).decoder.named_parameters()]
    assert any("layers.2." in name for name in names) and not any(
        "layers.3." in name or "head" in name for name in names
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_wrapped"])
def test_checkpoint_with_fp8_block_scales(tmp_path, family):
    published, widened = (Path(tiny.save_target(tmp_path / name, family)) for name in ("published", "widened"))
    stored, plain, skipped = {}, load_file(published / "model.safetensors"), ["lm_head"]
    for name, tensor in dict(plain).items():
        stored[name] = tensor
        if ".layers." in name and tensor.ndim == 2 and len(tensor) % 16:
            skipped.append(name.removesuffix(".weight"))
        elif ".layers." in name and tensor.ndim == 2:
            blocks = tensor.unflatten(0, (-1, 16)).unflatten(2, (-1, 32))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            values = (blocks / scales).to(torch.float8_e4m3fn)
            stored |= {name: values.view(tensor.shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
            plain[name] = (values.float() * scales).view(tensor.shape)
    save_file(stored | {"mtp.fc.weight": torch.zeros(2)}, published / "model.safetensors")
    save_file(plain, widened / "model.safetensors")
    config = json.loads((published / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [16, 32],
        "modules_to_not_convert": skipped,
    }
    (published / "config.json").write_text(json.dumps(config))

    assert error(packed(load(published)), alone(widened)) < 1e-5
    tokens, source = torch.tensor([[1, 2, 3]]), Source.open(TargetOptions(target=str(published)))
    wanted = AutoModelForCausalLM.from_pretrained(widened)(tokens).logits
    assert error(load_model(source, CPU, torch.float32)(tokens).logits, wanted) < 0.01


def test_a_head_with_a_bias_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "phi", ("PhiForCausalLM", "PhiConfig", tiny.SHAPE))
    with pytest.raises(InputError, match=r"\(phi\) has a bias"):
        check_servable(Source.open(TargetOptions(target=tiny.save_target(tmp_path, "phi"))), on_gpu=False)


class TestPreflightFindsPlantedFaults:
    @pytest.mark.parametrize(
        ("check", "spoil"),
        [
            ("features are finite", lambda out: out[3].fill_(torch.inf)),
            ("features are not zero", lambda out: out[:, 64:].zero_()),
            ("packed features equal plain ones", lambda out: out.copy_(out.roll(64, 1))),
        ],
    )
    @pytest.mark.parametrize(("family", "kind"), [("llama", fast.FastTarget), ("gemma3", hf.TransformersTarget)])
    def test_in_the_features(self, targets, monkeypatch, family, kind, check, spoil):
        sound = kind.write_features
        monkeypatch.setattr(kind, "write_features", lambda self, batch, out: (sound(self, batch, out), spoil(out)))
        with pytest.raises(PreflightError, match=check):
            load(targets(family))

    def test_norms_that_forget_to_add_one(self, targets, monkeypatch):
        forgetful = families.FAMILIES["qwen3_5_text"]._replace(norm_offset=0)
        monkeypatch.setitem(families.FAMILIES, "qwen3_5_text", forgetful)
        with pytest.raises(PreflightError, match="each fused layer equals the plain one"):
            load(targets("qwen3_5"), precision="fp8")

    def test_a_leak_that_fp8_rounding_would_hide(self, targets, monkeypatch):
        sound = delta_net.convolve

        def leaky(heads, taps, positions, unit):
            return sound(heads, taps, positions if unit else torch.arange(len(heads)), unit)

        monkeypatch.setattr(delta_net, "convolve", leaky)
        with pytest.raises(PreflightError, match="documents stay apart"):
            load(targets("qwen3_5"), precision="fp8")

    def test_a_wrong_final_norm(self, targets, monkeypatch):
        monkeypatch.setattr(Weights, "_final_norm", lambda *_: torch.nn.RMSNorm(64))
        with pytest.raises(PreflightError, match="borrowed norm and head"):
            load(targets("qwen3_5"))

    def test_an_untied_head_taken_for_tied(self, targets, monkeypatch):
        sound = Weights.read_shared
        monkeypatch.setattr(Weights, "read_shared", lambda *given: sound(*given)._replace(head=sound(*given).embedding))
        with pytest.raises(PreflightError, match="borrowed norm and head"):
            load(targets("qwen3"))
