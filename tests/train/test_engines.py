"""Whole runs with --features vllm: on a server that computes real hidden states, and on a GPU with vLLM itself."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from draftline.api import train
from draftline.commands import train as command
from draftline.config import TrainConfig
from draftline.engine.vllm_process import EngineFailed, find_vllm
from draftline.errors import InputError
from draftline.run.result import ClosingScore
from draftline.train import score
from tests import tiny
from tests.engine.exporting import ExportingEngine, value_of
from tests.helpers import SMALL_RUN, read_losses, read_metrics

SIZES_THAT_VLLM_HAS = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.04}
WIDTH = tiny.SHAPE["intermediate_size"]
OPTIONS = SMALL_RUN | {"layers": 1, "steps": 24, "validate_every": 12, "loss": "kl", "checkpoint_every": 2}


@pytest.fixture
def engine(target, tmp_path):
    with closing(ExportingEngine(target, tmp_path / "engine")) as engine:
        yield engine
    assert not engine.stand_in.survivors()


@pytest.fixture
def unmeasured(monkeypatch):
    monkeypatch.setattr(command, "score", lambda job, source: ClosingScore())


def with_engine(config, engine, out):
    return replace(config, features="vllm", vllm=engine.stand_in.executable, out=out)


def figures(folder):
    """Each step's loss, and each validation's."""
    return [row[key] for row in read_metrics(folder) for key in ("loss", "validation_loss") if key in row]


def test_a_dead_engine_ends_the_run_and_either_source_resumes_it(target, data, tmp_path, engine, unmeasured):
    builtin = TrainConfig(**OPTIONS, target=target, data=data, out=tmp_path / "builtin")
    train(builtin)
    config = with_engine(builtin, engine, tmp_path / "run")
    engine.fault = "die"
    engine.faulty = [55]  # beyond what is asked for before the first checkpoint
    with pytest.raises(EngineFailed, match=r"died while computing features: ValueError: Free memory.*vllm-features"):
        train(config)
    assert 2 <= len(read_losses(config.out)) < 24

    shutil.copytree(config.out, tmp_path / "copy")
    train(config)
    train(replace(builtin, out=tmp_path / "copy"))
    for folder in (config.out, tmp_path / "copy"):
        assert figures(folder) == pytest.approx(figures(builtin.out), rel=1e-4)
    assert len(engine.folders()) == 2 and not any(folder.exists() for folder in engine.folders())


def test_ranks_share_their_nodes_engine_and_a_restart_renews_it(
    target, data, tmp_path, engine, unmeasured, warm_children
):
    options = OPTIONS | {"steps": 3, "loss": "ce", "batches_per_step": 2}
    builtin = TrainConfig(**options, target=target, data=data, out=tmp_path / "builtin")
    train(builtin)
    engine.fault = "die"
    engine.faulty = [0]
    train(replace(with_engine(builtin, engine, tmp_path / "run"), drafter_ranks=2, max_restarts=1))
    assert figures(tmp_path / "run") == pytest.approx(figures(builtin.out), rel=1e-4)
    assert len(engine.folders()) == 2 and not any(folder.exists() for folder in engine.folders())


def test_a_target_that_only_vllm_reads_trains_and_is_not_loaded(target, data, tmp_path, engine, monkeypatch, caplog):
    packed = shutil.copytree(target, tmp_path / "packed")
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    config = TrainConfig(**OPTIONS | {"steps": 1}, target=packed, data=data, out=tmp_path / "run")
    with pytest.raises(InputError, match="--features vllm"):
        train(config)

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setattr(score, "load_model", lambda *arguments: pytest.fail("the target was loaded"))
    caplog.set_level("INFO", "draftline")
    result = train(replace(with_engine(config, engine, config.out), engine_args="--max-num-seqs 7"))
    assert result.acceptance_length is None and "draftline eval --engine vllm" in caplog.text
    (launch,) = engine.stand_in.launches()
    assert not launch["environment"]["PYTORCH_CUDA_ALLOC_CONF"]
    assert launch["arguments"][1] == str(packed) and launch["arguments"][-6:-4] == ["--max-num-seqs", "7"]


def test_an_adapter_is_loaded_and_asked_for(target, data, tmp_path, engine, unmeasured):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 12, "lora_alpha": 12}))
    module = "base_model.model.model.layers.0.mlp.down_proj"
    factors = {f"{module}.lora_A.weight": torch.zeros(12, WIDTH), f"{module}.lora_B.weight": torch.zeros(64, 12)}
    save_file(factors, adapter / "adapter_model.safetensors")
    config = TrainConfig(**OPTIONS | {"steps": 1}, target=target, adapter=adapter, data=data, out="unused")
    config = with_engine(config, engine, tmp_path / "run")
    with pytest.raises(InputError, match="not in fp32"):
        train(config)
    assert not (tmp_path / "run").exists()
    train(replace(config, target_precision="bf16"))
    arguments = engine.stand_in.launches()[0]["arguments"]
    name, folder = value_of("--lora-modules", arguments).split("=")
    assert (folder, value_of("--max-lora-rank", arguments)) == (str(adapter), "16")
    assert {body["model"] for body in engine.bodies} == {name}


def test_without_vllm_nothing_is_written(target, data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *arguments, **options: None)
    with pytest.raises(InputError, match=r"it was not found\. Install"):
        train(TrainConfig(**OPTIONS, target=target, data=data, out=tmp_path / "run", features="vllm"))
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_real_vllm_gives_the_built_in_losses(data, tmp_path, unmeasured):
    if find_vllm(None) is None:
        pytest.skip("needs vLLM")
    target = tiny.save_target(tmp_path / "target", "llama", **SIZES_THAT_VLLM_HAS)
    options = OPTIONS | {"device": "cuda", "precision": "bf16", "steps": 12, "eager": True}
    builtin = TrainConfig(**options, target=target, data=data, out=tmp_path / "builtin")
    train(builtin)
    train(replace(builtin, features="vllm", engine_args="--enforce-eager", out=tmp_path / "run"))
    assert figures(tmp_path / "run") == pytest.approx(figures(builtin.out), rel=0.02)
