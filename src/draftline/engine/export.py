"""Stock vLLM's export of hidden states: its flags, the GPU memory that it needs, and how many GPUs a copy takes.

vLLM treats the export as a kind of speculative decoding. The chosen layers' outputs sit in its paged cache beside the
keys and values. When a request has finished, a connector writes them to a file, whose path is in the reply.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from draftline.engine import vllm_arguments
from draftline.engine.model import ServedModel
from draftline.engine.vllm_arguments import MEMORY_SHARE, WORKSPACE_SHARE
from draftline.system.gpus import DeviceSpec

VARIABLES = {
    # With expandable segments, a server that has a connector does not start.
    "PYTORCH_CUDA_ALLOC_CONF": "",
    "PYTORCH_ALLOC_CONF": "",
    # A document may fill all of the target's positions. The tokens that must fit after it are never run.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
}
TOKENS_PER_STEP = 8192
MAX_SEQUENCES = 128

_SPARE_POSITIONS = 16  # vLLM skips the export, silently, in a step in which a draft would not fit after some prompt
_STEPS_IN_CACHE = 2  # one is computed while the other is copied out
_MIN_SEQUENCES = 8
_SAFE_LOAD = 0.95  # `min_gpu_bytes` is not exact, so a copy that only just fits gets more GPUs if there are any
_STATES_PER_SEQUENCE = 3  # its own, a draft's, and as much again in blocks that are only partly filled


@dataclass(frozen=True)
class Export:
    """What copies of vLLM are to export, and on which kind of device."""

    model: ServedModel
    device: DeviceSpec
    precision: str  # --target-precision
    layers: tuple[int, ...]  # whose outputs are exported: from 0, ascending, each once
    longest_document: int

    @property
    def bytes_per_token(self) -> int:
        """Of the exported hidden states."""
        element_size = 4 if self.precision == "fp32" else 2
        return len(self.layers) * self.model.hidden_size * element_size

    def min_gpu_bytes(self, tensor_parallel: int) -> int:
        """What a copy needs on each of its GPUs to run at full speed."""
        weight_bytes = self.model.weight_bytes(self.precision) / tensor_parallel
        workspace_bytes = WORKSPACE_SHARE * self.device.memory
        return int(weight_bytes + workspace_bytes + self._min_cache_bytes(tensor_parallel))

    def load(self, tensor_parallel: int) -> float:
        """`min_gpu_bytes` as a share of what a copy gets of GPUs that it has to itself."""
        return self.min_gpu_bytes(tensor_parallel) / (MEMORY_SHARE * self.device.memory)

    def gpus_per_copy(self, num_gpus: int, given: int | None, *, is_shared: bool) -> int:
        """`given`, which is --tensor-parallel, or else the fewest GPUs that hold a copy, or else the most.

        On GPUs that it shares with drafters, one copy is spread as thinly as it can be.
        """
        if given:
            return vllm_arguments.gpus_per_copy(self.model, self.device, self.precision, num_gpus, given)
        counts = vllm_arguments.usual_splits(self.model, num_gpus)
        if is_shared:
            return counts[-1]
        return next((count for count in counts if self.load(count) < _SAFE_LOAD), counts[-1])

    def arguments(self, folder: Path, tensor_parallel: int, *, is_shared: bool) -> list[str]:
        """The arguments after `vllm serve`, for a copy that writes its files to `folder`."""
        layer_ids = [layer + 1 for layer in self.layers]  # vLLM counts the embedding as 0
        speculation = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}},
        }
        connector = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(folder)},
        }
        arguments = self.prefill_arguments(tensor_parallel)
        arguments += ["--speculative-config", json.dumps(speculation)]
        arguments += ["--kv-transfer-config", json.dumps(connector)]
        if not self.model.has_recurrent_layers:
            # Otherwise sliding windows force one page size on all layers, which a token's hidden states may exceed.
            arguments.append("--disable-hybrid-kv-cache-manager")
        if not is_shared:
            return [*arguments, "--gpu-memory-utilization", str(MEMORY_SHARE)]
        # With a cache of a fixed size, the share only says how much must be free at the start.
        share = min(MEMORY_SHARE, self.min_gpu_bytes(tensor_parallel) / self.device.memory)
        arguments += ["--kv-cache-memory-bytes", str(self._min_cache_bytes(tensor_parallel))]
        return [*arguments, "--gpu-memory-utilization", f"{share:.3f}"]

    def prefill_arguments(self, tensor_parallel: int) -> list[str]:
        """The arguments of a server that only prefills these documents, and exports nothing."""
        arguments = vllm_arguments.model_arguments(self.model, self.precision, tensor_parallel)
        arguments += ["--max-model-len", str(self.longest_document + _SPARE_POSITIONS)]
        arguments += ["--max-num-seqs", str(MAX_SEQUENCES)]
        arguments += ["--max-num-batched-tokens", str(TOKENS_PER_STEP)]
        arguments.append("--no-enable-prefix-caching")  # so that features do not depend on what was asked before
        arguments += ["--compilation-config", json.dumps({"cudagraph_mode": "NONE"})]  # graphs are for decoding
        arguments += ["--disable-log-stats", "--disable-uvicorn-access-log"]
        if not self.model.has_vision_tower:  # some wrappers cannot be built without their tokenizer
            arguments.append("--skip-tokenizer-init")
        return arguments

    def _min_cache_bytes(self, tensor_parallel: int) -> int:
        """For each GPU. Keys, values and states are divided among a copy's GPUs, but each keeps all hidden states."""
        model = self.model
        hidden_bytes = self.bytes_per_token
        if model.has_recurrent_layers:
            # A block then has a page for each layer of the rarer kind, and hidden states use only one of those pages.
            hidden_bytes *= max(1, model.num_layers - model.num_recurrent_layers)
        kv_bytes = model.cache_bytes(1, self.precision) - model.state_bytes_per_sequence
        kv_bytes /= min(tensor_parallel, model.num_kv_heads)
        num_tokens = max(_STEPS_IN_CACHE * TOKENS_PER_STEP, self.longest_document + TOKENS_PER_STEP)
        state_bytes = _MIN_SEQUENCES * _STATES_PER_SEQUENCE * model.state_bytes_per_sequence / tensor_parallel
        return math.ceil(num_tokens * (hidden_bytes + kv_bytes) + state_bytes)
