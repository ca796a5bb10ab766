"""Real vLLM with `--tensor-parallel 2`, as far as one GPU allows.

vLLM wants a GPU for each worker of a node, and NCCL one for each rank of a host. So a wrapper starts the copy as two
nodes, each with a host name of its own, and both on the first GPU. draftline is told that there are two GPUs.
"""

import shlex
import socket

import pytest
import torch

from draftline.api import regenerate
from draftline.config import RegenerateConfig, TrainConfig
from draftline.engine import vllm_arguments
from draftline.engine.vllm_process import find_vllm
from draftline.system.hardware import describe_device, pick_device
from draftline.target.exported.start import EngineGpus, connected, describe_export, running_engines
from draftline.target.features import load_target
from draftline.target.request import LoadRequest
from draftline.target.source import Source
from tests import tiny
from tests.generate.greedy import assert_greedy
from tests.generate.test_vllm import write_prompts
from tests.helpers import make_batch

pytestmark = pytest.mark.gpu

HIDDEN_SIZE = 256
TAPS = (1, 3)
WRAPPER = """#!/bin/sh
export CUDA_VISIBLE_DEVICES={gpu} NCCL_IB_DISABLE=1 VLLM_ALLREDUCE_USE_SYMM_MEM=0
nodes="--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --disable-custom-all-reduce"
NCCL_HOSTID=second {vllm} "$@" $nodes --node-rank 1 --headless &
NCCL_HOSTID=first exec {vllm} "$@" $nodes --node-rank 0
"""


@pytest.fixture
def options(tmp_path):
    executable = find_vllm(None) or pytest.skip("needs vLLM")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (gpu,) = vllm_arguments.visible_gpus(1)
    wrapper = tmp_path / "vllm"
    wrapper.write_text(WRAPPER.format(gpu=gpu, port=port, vllm=shlex.quote(str(executable))))
    wrapper.chmod(0o755)
    return {
        "target": tiny.save_target(tmp_path / "target", hidden_size=HIDDEN_SIZE, head_dim=64, initializer_range=0.04),
        "vllm": str(wrapper),
        "tensor_parallel": 2,
        "engine_args": "--enforce-eager --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 100000000",
    }


def test_two_workers_export_the_built_in_features(options, tmp_path):
    config = TrainConfig(**options, data="unread", out="unwritten")
    source = Source.open(config)
    device = pick_device(None)
    probe = make_batch([20, 5, 9], 40, 4)
    batch = make_batch([90, 7, 31], 128, 4)
    wanted = torch.empty(128, len(TAPS) * HIDDEN_SIZE, dtype=torch.bfloat16, device=device)
    load_target(source, TAPS, device, "bf16", probe).write_features(batch, wanted)

    exported = torch.empty_like(wanted)
    plan = describe_export(source, describe_device(device), "bf16", TAPS, longest_document=90)
    request = LoadRequest(source, TAPS, device, "bf16", probe, report_loss=False)
    gpus = EngineGpus(["0", "1"], is_shared=False)
    with (
        running_engines(config, source, plan, gpus, tmp_path / "engine") as engines,
        connected(engines, request, config.timeout, lambda: None) as target,
    ):
        target.ask_ahead(iter([batch]), token_budget=128, num_batches=1)
        target.write_features(batch, exported)
    assert "world_size=2 rank=1" in (tmp_path / "engine-0.log").read_text()
    assert torch.cosine_similarity(exported.float(), wanted.float()).min() > 0.999


def test_two_workers_write_the_targets_greedy_answers(options, tmp_path, monkeypatch):
    torch.cuda.init()  # while the count is still the true one
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(vllm_arguments, "visible_gpus", lambda count: ["0", "1"])
    data = write_prompts(tmp_path, 8)
    result = regenerate(RegenerateConfig(**options, data=data, out=tmp_path / "o", engine="vllm", max_new_tokens=8))
    assert result.kept == 8
    assert "world_size=2 rank=1" in (tmp_path / "o.vllm-0.log").read_text()
    assert_greedy(options["target"], result.out, max_new_tokens=8)
