"""llama.cpp's server, named in LLAMA_SERVER or on PATH, drafts from a GGUF export with RoPE scaling as we do.

The target says only two letters, so that a random drafter is right half of the time. How many rounds each answer takes
is then a fingerprint of the drafter's function.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.engine.client import LoopbackClient
from draftline.engine.protocol import completion_request, read_token_ids
from draftline.evaluate.replay import replay
from tests import tiny
from tests.engine.test_llama_server import KEY, is_ready, write_gguf
from tests.formats.test_rope_scaling import each_scaling, export_as
from tests.helpers import make_drafter, make_spec

EXECUTABLE = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(not EXECUTABLE, reason="needs llama-server")


@pytest.fixture(scope="module", autouse=True)
def needs_dflash():
    if "draft-dflash" not in subprocess.run([EXECUTABLE, "--help"], capture_output=True, text=True).stdout:
        pytest.skip("needs a llama-server that has DFlash")


@pytest.fixture(scope="module")
def model(target):
    model = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    head = torch.zeros_like(model.lm_head.weight)
    direction = torch.randn(head.shape[1], generator=torch.Generator().manual_seed(0))
    head[tiny.make_tokenizer().encode("ab")] = torch.stack([direction, -direction])
    model.lm_head.weight = torch.nn.Parameter(head, requires_grad=False)
    return model


@contextmanager
def serving(target_path, drafter_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [EXECUTABLE, "-m", target_path, "-md", drafter_path, "--spec-type", "draft-dflash"]
    command += ["--spec-draft-n-max", "4", "--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "1024"]
    command += ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]  # no near ties
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command) as process:
        try:
            while not is_ready(url):
                assert process.poll() is None
                time.sleep(0.05)
            yield LoopbackClient(url, KEY, timeout=60)
        finally:
            process.kill()


@each_scaling
def test_it_accepts_the_drafts_that_we_accept(model, target, tmp_path, scaling):
    spec = make_spec("full causal", rope_scaling=scaling)
    drafter = make_drafter(spec)
    unscaled = make_drafter(replace(spec, rope_scaling={}))
    for layer in (*drafter.layers, *unscaled.layers):  # sharp attention, so that positions matter
        layer.query_norm.weight.data *= 4
    write_gguf(model, tmp_path / "target.gguf")
    path = export_as("gguf", drafter, tmp_path / "target.gguf", tmp_path).path

    num_equal = 0
    num_equal_unscaled = 0
    with serving(tmp_path / "target.gguf", path) as client:
        for prompt in torch.randint(256, (10, 300)).tolist():
            body = completion_request(prompt, 64, 0.0, 0, ()) | {"logprobs": 1, "cache_prompt": False}
            reply = json.loads(client.send("/v1/completions", body))
            answer = read_token_ids(reply["choices"][0])
            num_rounds = len(answer) - 1 - reply["timings"]["draft_n_accepted"]
            num_equal += num_rounds == len(replay(model, drafter, prompt, answer, 4).rounds)
            num_equal_unscaled += num_rounds == len(replay(model, unscaled, prompt, answer, 4).rounds)
    assert num_equal == 10
    assert num_equal_unscaled <= 5
