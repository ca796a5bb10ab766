"""A server that exports hidden states as vLLM's connector does, computed by a transformers model.

It sits behind the stand-in, and takes its layers, folder and dtype from the arguments that the stand-in was given.
"""

import fcntl
import itertools
import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.engine.stand_in import StandIn


def value_of(flag, arguments):
    return arguments[arguments.index(flag) + 1]


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Its clients are killed at the end of every run."""


class ExportingEngine:
    """`fault` applies to the requests whose numbers are in `faulty`. The preflight's are 0 to 2.

    Faults: "tokens", "shape", "nan", "zero", "normed" (the last layer after the final norm), "unwritten", "cut",
    "elsewhere" (names the file `decoy`), "die" and "stall".
    """

    def __init__(self, target, folder):
        self.model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).eval()
        self.model.model.norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "_before_norm", inputs[0]))
        self.fault = None
        self.faulty = ()
        self.decoy = folder / "decoy.safetensors"
        self.bodies = []
        self._numbers = itertools.count()
        self._computing = threading.Lock()
        self._closed = threading.Event()
        engine = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                engine._export(body, int(self.headers["X-Launch"]), self.reply)

            def reply(self, value):
                content = json.dumps(value).encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *arguments):
                pass

        self._server = _Server(("127.0.0.1", 0), Handler)
        self.stand_in = StandIn(folder, f"http://127.0.0.1:{self._server.server_port}")
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def folders(self):
        """Where each launch was told to write."""
        connectors = [value_of("--kv-transfer-config", launch["arguments"]) for launch in self.stand_in.launches()]
        return [Path(json.loads(text)["kv_connector_extra_config"]["shared_storage_path"]) for text in connectors]

    def _export(self, body, launch_number, reply):
        """The reply always comes before the file exists."""
        launch = self.stand_in.launches()[launch_number]
        number = next(self._numbers)
        self.bodies.append(body)
        fault = self.fault if number in self.faulty else None
        if fault == "die":
            os.kill(launch["pids"][0], signal.SIGUSR1)
        if fault in ("die", "stall"):
            self._closed.wait()
            return

        tensors, prompt_logprobs = self._compute(body["prompt"], launch["arguments"], fault)
        path = self.folders()[launch_number] / f"cmpl-{number}.safetensors"
        choice = {"prompt_logprobs": prompt_logprobs if "prompt_logprobs" in body else None}
        named = self.decoy if fault == "elsewhere" else path
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            reply({"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(named)}})
            time.sleep(0.02)
            if fault != "unwritten":
                save_file(tensors, path)
            if fault == "cut":
                os.truncate(path, path.stat().st_size - 8)

    def _compute(self, prompt, arguments, fault):
        tokens = torch.tensor(prompt)
        assert len(prompt) + 1 < int(value_of("--max-model-len", arguments))
        with self._computing, torch.no_grad():
            output = self.model(tokens[None], output_hidden_states=True)
            by_id = list(output.hidden_states)  # transformers' last is after the final norm, and vLLM's before it
            if fault != "normed":
                by_id[-1] = self._before_norm
        speculation = json.loads(value_of("--speculative-config", arguments))
        layer_ids = speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
        assert len(set(layer_ids)) == len(layer_ids)
        hidden_states = torch.stack([by_id[layer_id][0] for layer_id in sorted(layer_ids)], 1)
        hidden_states = hidden_states.to(getattr(torch, value_of("--dtype", arguments)))

        log_probabilities = output.logits[0].log_softmax(-1)
        prompt_logprobs = [None]
        for position, token in enumerate(prompt[1:]):
            prompt_logprobs.append({token: {"logprob": log_probabilities[position, token].item()}})

        if fault == "tokens":
            tokens[-1] += 1
        if fault == "shape":
            hidden_states = hidden_states[:-1]
        if fault == "nan":
            hidden_states[-1, -1, -1] = torch.nan
        if fault == "zero":
            hidden_states[-1] = 0
        return {"token_ids": tokens, "hidden_states": hidden_states}, prompt_logprobs
