"""A drafter takes its target's RoPE scaling, and every format gives it to its engine in the form that that reads."""

import json
import math
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from draftline.api import export, train
from draftline.commands import train as command
from draftline.config import ExportConfig, TargetOptions, TrainConfig
from draftline.drafter.spec import design
from draftline.errors import InputError
from draftline.formats import zlab
from draftline.formats.warm_start import read_initial_spec
from draftline.run.result import ClosingScore
from draftline.target.source import Source
from tests import tiny
from tests.drafter.test_function import assert_equals_dflash
from tests.helpers import CPU, MODES, SMALL_RUN, error, make_batch, make_drafter, make_spec, make_step

ORIGINAL = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
each_scaling = pytest.mark.parametrize("scaling", [LINEAR, YARN, LLAMA3], ids=lambda scaling: scaling["rope_type"])


def source_with(target, rope, max_positions=1024):
    source = Source.open(TargetOptions(target=target))
    source.config.rope_parameters = {"rope_theta": 500.0} | rope
    source.config.max_position_embeddings = max_positions
    return source


def export_as(format, drafter, target, folder):
    zlab.export(drafter, folder / "drafter")
    return export(ExportConfig(drafter=folder / "drafter", format=format, out=folder / format, target=target))


def engine_rotation(rope, head_dim):
    """The frequencies and the factor on cos and sin, by the formulas that vLLM applies to a config's settings."""
    base = rope["rope_theta"]
    factor = rope["factor"]
    pairs = torch.arange(head_dim // 2, dtype=torch.float64)
    plain = base ** (-2 * pairs / head_dim)
    if rope["rope_type"] == "linear":
        return plain / factor, 1.0
    if rope["rope_type"] == "llama3":
        turns = rope[ORIGINAL] * plain / math.tau
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        return torch.lerp(plain / factor, plain, kept.clamp(0, 1)), 1.0

    def pair_that_turns(times):
        return head_dim / 2 * math.log(rope[ORIGINAL] / math.tau / times, base)

    first = max(0, math.floor(pair_that_turns(32)))
    last = min(head_dim - 1, math.ceil(pair_that_turns(1)))
    stretched = (pairs - first) / (last - first)
    return torch.lerp(plain, plain / factor, stretched.clamp(0, 1)), 1 + 0.1 * math.log(factor)


@pytest.mark.parametrize(
    ("rope", "wanted"),
    [
        (LINEAR, LINEAR),
        (LLAMA3, LLAMA3),
        (YARN | {"type": "yarn", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}, YARN),
        (YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 16, "truncate": False}, YARN),
        (YARN | {"factor": None}, YARN),
        ({"rope_type": "yarn", "factor": 2}, YARN | {"factor": 2.0, ORIGINAL: 1024}),
        ({"full_attention": LINEAR, "sliding_attention": {"rope_type": "default"}}, LINEAR),
        ({"rope_type": "dynamic", "factor": 2.0}, {}),
        ({"rope_type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.0] * 8}, {}),
    ],
)
def test_a_new_drafter_takes_what_every_engine_applies(target, rope, wanted):
    spec = design(source_with(target, rope), MODES["mixed"], 5)
    assert (spec.rope_scaling, spec.max_positions) == (wanted, 1024)


@pytest.mark.parametrize(
    ("own", "of_target", "positions", "wanted", "wanted_positions"),
    [
        ({}, YARN, 4096, YARN, 4096),
        (LINEAR, LLAMA3, 512, LLAMA3, 1024),
        (YARN | {"attention_factor": 1.5}, {}, 1024, YARN, 1024),
        ({"rope_type": "yarn", "factor": 4.0}, {}, 4096, YARN | {ORIGINAL: 1024}, 4096),
    ],
)
def test_an_initial_checkpoint_reaches_as_far_as_its_target(
    target, tmp_path, own, of_target, positions, wanted, wanted_positions
):
    zlab.export(make_drafter(make_spec(rope_scaling=own, rope_theta=77.0)), tmp_path / "first")
    spec = read_initial_spec(str(tmp_path / "first"), source_with(target, of_target, positions))
    assert (spec.rope_scaling, spec.max_positions, spec.rope_theta) == (wanted, wanted_positions, 77)


@each_scaling
@pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_fused_and_the_eager_step_apply_it(device, scaling):
    def gradient(spec, eager):
        step, gradients = make_step(spec, device, eager=eager)
        step.run(make_batch([30, 25], 64, 12))
        return torch.cat([value.flatten() for value in gradients.values()])

    spec = make_spec("full causal", rope_scaling=scaling, patterns=MODES["full causal"][:1])
    fused = gradient(spec, eager=False)
    assert error(fused, gradient(spec, eager=True)) < 2e-3
    assert error(fused, gradient(replace(spec, rope_scaling={}), eager=True)) > 1e-2


@each_scaling
def test_the_dflash_package_computes_the_export(tmp_path, scaling):
    drafter = make_drafter(make_spec("full causal", rope_scaling=scaling))
    zlab.export(drafter, tmp_path / "drafter")
    assert_equals_dflash(tmp_path / "drafter", drafter)


@each_scaling
@pytest.mark.parametrize("format", ["z-lab", "speculators"])
def test_a_config_gives_an_engine_the_trained_rotation(target, tmp_path, format, scaling):
    drafter = make_drafter(make_spec(rope_scaling=scaling))
    path = export_as(format, drafter, target, tmp_path).path
    assert zlab.load(str(path), CPU, torch.float32).spec == drafter.spec
    stored = json.loads((path / "config.json").read_text())
    stored = stored.get("transformer_layer_config", stored)
    config = transformers.Qwen3Config(**stored)
    assert config.max_position_embeddings == 1024
    as_transformers_4_reads_it = stored["rope_scaling"] | {"rope_theta": stored["rope_theta"]}
    for rope in (config.rope_parameters, as_transformers_4_reads_it):
        frequencies, scale = engine_rotation(rope, config.head_dim)
        torch.testing.assert_close(drafter.frequencies, frequencies.float(), rtol=1e-5, atol=0)
        assert drafter.rotation_scale == pytest.approx(scale)


@pytest.mark.parametrize(
    ("scaling", "wanted"),
    [
        (LINEAR, {"type": "linear", "factor": 4}),
        (YARN, {"type": "yarn", "factor": 4, "original_context_length": 256}),
        (LLAMA3, {}),  # llama.cpp aborts on a type that it does not know
    ],
)
def test_a_gguf_file_has_llama_cpps_keys_or_divisors(target, tmp_path, scaling, wanted):
    drafter = make_drafter(make_spec(rope_scaling=scaling))
    path = export_as("gguf", drafter, target, tmp_path).path
    assert zlab.load(str(path), CPU, torch.float32).spec == drafter.spec
    reader = gguf.GGUFReader(path)
    prefix = "dflash.rope.scaling."
    found = {key.removeprefix(prefix): field.contents() for key, field in reader.fields.items() if prefix in key}
    assert (found, reader.fields["dflash.context_length"].contents()) == (wanted, 1024)
    divisors = [tensor.data.tolist() for tensor in reader.tensors if tensor.name == "rope_freqs.weight"]
    if wanted:
        assert not divisors
    else:
        scaled, _ = engine_rotation(scaling | {"rope_theta": 500}, 16)
        plain = 500 ** -(torch.arange(8) / 8)
        assert divisors == [pytest.approx((plain / scaled).tolist(), rel=1e-5)]


def test_scaling_that_an_engine_would_ignore_is_refused(target, targets, tmp_path):
    with pytest.raises(InputError, match="M-RoPE"):
        export_as("gguf", make_drafter(make_spec(rope_scaling=LLAMA3)), targets("qwen3_5"), tmp_path)
    assert not (tmp_path / "gguf").exists()
    drafter = make_drafter(make_spec(rope_scaling=YARN | {"attention_factor": 1.5}))
    with pytest.raises(InputError, match=r"vLLM would not draft.*attention_factor"):
        export_as("speculators", drafter, target, tmp_path)


def test_a_second_stage_learns_long_documents_under_the_targets_scaling(data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(command, "score", lambda job, source: ClosingScore())
    short_target = tiny.save_target(tmp_path / "short", max_position_embeddings=256)
    first = train(TrainConfig(**SMALL_RUN, target=short_target, data=data, out=tmp_path / "first", steps=1))

    long_target = tiny.save_target(tmp_path / "long", rope_parameters=YARN | {"rope_theta": 10000.0})
    rows = list(tiny.conversations(3))
    for number, row in enumerate(rows):
        row["messages"][0]["content"] += f" {number}" * 270
    long_data = tiny.write_jsonl(tmp_path / "long.jsonl", rows)
    options = {"init_from": first.drafter, "max_length": 1024, "steps": 2, "device": "cpu", "precision": "fp32"}
    with caplog.at_level("INFO", "draftline"):
        second = train(TrainConfig(**options, target=long_target, data=long_data, out=tmp_path / "second"))
    assert caplog.text.count("RoPE scaling changes from none to {'rope_type': 'yarn'") == 1

    drafter = zlab.load(str(second.drafter), CPU, torch.float32)
    assert (drafter.spec.rope_scaling, drafter.spec.max_positions) == (YARN, 1024)
    validation = json.loads(Path(tmp_path, "second", "validation.json").read_text())
    assert list(validation["by_context"]) == ["1024"]
