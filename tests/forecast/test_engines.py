"""Where engines and drafters go for a target of 235B weights, 22B of them active, whose folder has only a config."""

from dataclasses import replace

import pytest
from transformers import Qwen3MoeConfig

from draftline.api import plan, train
from draftline.commands import train as command
from draftline.config import PlanConfig, TrainConfig
from draftline.distributed.layout import Layout
from draftline.engine.vllm_arguments import divide_gpus
from draftline.errors import InputError
from draftline.forecast import estimate
from draftline.forecast.engines import why_not_decodable
from draftline.system.gpus import GPUS
from draftline.target.exported.start import EngineGpus, choose_engine_gpus, describe_export
from draftline.target.source import Source
from tests import tiny
from tests.engine.exporting import value_of

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 12,  # few and wide, which is quicker to build
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 1024,
    "num_experts_per_tok": 96,
    "dtype": "bfloat16",
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


def save(folder, **changes):
    Qwen3MoeConfig(**SHAPE | changes).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def huge(tmp_path_factory, data):
    return {"target": save(tmp_path_factory.mktemp("huge"), quantization_config=FP8), "data": data, "steps": 1000}


def ranks(layout):
    return layout.target_ranks, layout.drafter_ranks


def test_a_target_of_235_gb_gets_half_of_each_node(huge, caplog):
    caplog.set_level("INFO", "draftline")
    forecast = plan(PlanConfig(**huge, card="h200", gpus=16, drafter_ranks=8, token_budget=49152))
    assert "would take 218 GiB in fp8" in caplog.text and "features will come from vLLM" in caplog.text
    best = forecast.recommended
    assert ranks(best) == (8, 8) and forecast.target_precision == "fp8"
    assert 220 / 4 < best.target_memory_gib < 126
    assert "--nproc-per-node 4" in forecast.notes[-1]
    assert not next(layout for layout in forecast.layouts if ranks(layout) == (2, 14)).fits
    # 22B active weights, at no more than an H200's 1,400 TFLOP/s.
    min_hours = 1000 * 8 * 49152 * 2 * 22e9 / 1.4e15 / 3600
    assert min_hours < forecast.stages.features.gpu_hours < 3 * min_hours


def test_a_target_that_needs_a_whole_node_shares_it(data, tmp_path):
    config = PlanConfig(target=save(tmp_path), data=data, card="h200", gpus=8, token_budget=16384)
    forecast = plan(replace(config, tensor_parallel=8))
    assert ranks(forecast.recommended) == (0, 8) and "8 GPU(s) that it shares" in forecast.notes[-1]
    too_few = plan(replace(config, gpus=2))
    assert too_few.recommended is None and "does not fit" in too_few.notes[0]


def test_a_packed_target_goes_to_vllm_even_on_one_gpu(data, tmp_path, caplog):
    caplog.set_level("INFO", "draftline")
    target = save(tmp_path, num_experts=128, quantization_config=AWQ)
    forecast = plan(PlanConfig(target=target, data=data, card="h200", gpus=1))
    assert "is quantised by awq" in caplog.text
    assert ranks(forecast.recommended) == (0, 1) and "Features come from vLLM" in forecast.notes[-1]


@pytest.mark.parametrize(("world_size", "wanted"), [(None, Layout(0, 4, 4)), (8, Layout(0, 8, 4))])
def test_train_starts_only_drafter_ranks(huge, tmp_path, monkeypatch, world_size, wanted):
    monkeypatch.setattr(command, "describe_device", lambda device: GPUS["h200"])
    monkeypatch.setattr(command.torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(estimate, "free_disk", lambda folder: 1 << 40)
    monkeypatch.setattr(command, "check_exportable", lambda config, source: None)  # this target has no weights
    monkeypatch.setattr(command, "_launch", lambda plan, trackers: plan)
    config = TrainConfig(**huge, out=tmp_path / "run", device="cpu")
    if world_size:
        variables = {"RANK": 0, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
    else:
        config = replace(config, target_ranks=4)
    chosen = train(config)
    assert (chosen.layout, chosen.config.features) == (wanted, "vllm")


def test_the_closing_measurement_is_left_out_only_for_what_does_not_fit(huge, target):
    assert "does not fit one h200" in why_not_decodable(Source.open(PlanConfig(**huge)), GPUS["h200"])
    assert why_not_decodable(Source.open(PlanConfig(**huge | {"target": target})), GPUS["h200"]) is None


def test_engines_take_the_gpus_after_the_ranks(huge, tmp_path):
    names = list("abcdefgh")
    assert choose_engine_gpus(names, num_ranks=8, num_wanted=0) == EngineGpus(names, is_shared=True)
    gpus = choose_engine_gpus(names, num_ranks=2, num_wanted=6)
    export = describe_export(Source.open(PlanConfig(**huge)), GPUS["h200"], "fp8", (1, 5, 9), 4096)
    tensor_parallel = export.gpus_per_copy(len(gpus.names), None, is_shared=gpus.is_shared)
    assert divide_gpus(gpus.names, tensor_parallel) == [list("cdef")]
    assert value_of("--tensor-parallel-size", export.arguments(tmp_path, tensor_parallel, is_shared=False)) == "4"
    with pytest.raises(InputError, match="--tensor-parallel 3 cannot be used"):
        export.gpus_per_copy(6, 3, is_shared=False)
