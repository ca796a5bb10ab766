"""Our clients against a real server: llama.cpp's, named in LLAMA_SERVER or on PATH, with a tiny random model."""

import json
import os
import shutil
import socket
import subprocess
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.api import regenerate
from draftline.config import RegenerateConfig
from draftline.engine.client import LoopbackClient, Rejected, Unavailable
from draftline.engine.protocol import completion_request
from draftline.generate.threads import map_unordered
from tests import tiny

KEY = "made-up"
STOP = 258
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@pytest.fixture(scope="module")
def model(target):
    """The tiny Llama, made to say only letters: llama.cpp holds back a token that is half of a character."""
    model = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    letters = tiny.make_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    head = torch.zeros_like(model.lm_head.weight)
    head[letters] = torch.randn(len(letters), head.shape[1], generator=torch.Generator().manual_seed(0))
    model.lm_head.weight = torch.nn.Parameter(head, requires_grad=False)
    return model


def write_gguf(model, path):
    gguf = pytest.importorskip("gguf")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokens = tiny.make_tokenizer().convert_ids_to_tokens(range(260))
    tokens += [f"<unused{number}>" for number in range(260, config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * (len(tokens) - 256))
    writer.add_token_merges(["ÿ ÿ"])  # it wants at least one
    writer.add_eos_token_id(STOP)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tiny.TEMPLATE)

    writer.add_tensor("token_embd.weight", model.model.embed_tokens.weight.numpy())
    writer.add_tensor("output_norm.weight", model.model.norm.weight.numpy())
    writer.add_tensor("output.weight", model.lm_head.weight.numpy())
    for number, layer in enumerate(model.model.layers):
        for name, module in _LAYER_NAMES.items():
            weight = layer.get_submodule(module).weight
            if name in ("attn_q", "attn_k"):  # its RoPE turns neighbouring channels, and transformers' the two halves
                weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(f"blk.{number}.{name}.weight", weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    """A server whose own default is a penalty that would change greedy text."""
    executable = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if not executable:
        pytest.skip("needs llama-server")
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    write_gguf(model, path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [executable, "--model", path, "--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    command += ["--threads", "1", "--parallel", "2", "--ctx-size", "512", "--frequency-penalty", "50"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command) as process:
        try:
            while not is_ready(url):
                assert process.poll() is None
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def is_ready(url):
    try:
        return bool(LoopbackClient(url, KEY, timeout=60).send("/health"))
    except Unavailable:
        return False


def is_greedy(model, prompt, answer):
    """Up to near ties, since the server keeps its cache in 16 bits."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits.max(-1).values - logits[range(len(answer)), answer]).max() < 0.1


def test_token_ids_come_back_for_more_requests_than_the_server_has_slots(url, model):
    client = LoopbackClient(url, KEY, timeout=60)

    def ask(prompt):
        body = completion_request(prompt, 30, 0.0, 0, {STOP})
        return prompt, client.complete(body | {"logprobs": 1})  # llama.cpp gives token ids only with these

    for prompt, answer in map_unordered(ask, [[number] * number for number in range(1, 9)], 8):
        assert len(answer) == 30
        assert is_greedy(model, prompt, answer)


def test_a_wrong_key_and_a_prompt_that_is_too_long_are_rejected(url):
    with pytest.raises(Rejected, match="HTTP 401"):
        LoopbackClient(url, "other", timeout=60).complete(completion_request([5], 1, 0.0, 0, {STOP}))
    with pytest.raises(Rejected, match="HTTP 400"):
        LoopbackClient(url, KEY, timeout=60).complete(completion_request([5] * 2000, 1, 0.0, 0, {STOP}))


def test_regenerate_gets_greedy_token_ids_whatever_the_servers_defaults(url, model, target, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": "red"}])
    config = RegenerateConfig(target=target, data=data, out=tmp_path / "out.jsonl", server=url, max_new_tokens=30)
    question, answer = json.loads(regenerate(config).out.read_text())["messages"]
    prompt = tiny.make_tokenizer().apply_chat_template([question], add_generation_prompt=True, return_dict=False)
    assert is_greedy(model, prompt, answer["token_ids"])
