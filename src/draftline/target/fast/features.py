"""Features from the families that we run ourselves: packed documents, fused layers, and FP8 if asked."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.kernels.backend import power_of_two, runs_triton
from draftline.kernels.compiling import capture, upload
from draftline.kernels.delta import Bounds
from draftline.kernels.rope import Rotation
from draftline.target.fast.layers import FusedLayer, Packing, causal_attention

TOKENS_AT_A_TIME = 16384  # products are at full speed by then, and a longer batch would only take memory
_LAUNCH_BOUND = 4e10  # an MLP's weights times the tokens, below which Python takes longer than the GPU


def has_fast_path(config: Any) -> bool:
    """Whether the fused layers compute all that this language model's config asks for."""
    if config.model_type not in ("llama", "qwen3", "qwen3_5_text"):
        return False
    return (
        config.hidden_act == "silu"
        and config.head_dim == power_of_two(config.head_dim) >= 16
        and not any(getattr(config, bias, False) for bias in ("attention_bias", "mlp_bias"))
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "linear_attention"}
        and config.rope_parameters.get("rope_type", "default") in ("default", "linear", "llama3", "yarn")
    )


class FastTarget:
    def __init__(self, embedding: Tensor, rotary: Any, layers: Sequence[FusedLayer], taps: Sequence[int]) -> None:
        """`layers` end with the last tap. `rotary` is the model's own rotary module."""
        self.embedding, self.layers, self.taps = embedding, layers, list(taps)
        self.frequencies, self.rotation_scale = rotary.inv_freq.to(embedding.device).float(), rotary.attention_scaling
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    @torch.no_grad()
    def write_features(self, batch: Batch, out: Tensor) -> None:
        inputs = torch.stack([torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions)])
        if self._wants_graph(out):
            self._replay(inputs, out)
        else:
            for host in _pieces(batch.bounds):
                rows = slice(int(host[0]), int(host[-1]))
                sent = [inputs[0, rows], inputs[1, rows], host - host[0]]
                tokens, positions, bounds = received = [torch.empty_like(part, device=out.device) for part in sent]
                for buffer, part in zip(received, sent, strict=True):
                    upload(buffer, part)
                self._forward(tokens, positions, Bounds(sent[2], bounds), out[rows])
        out[batch.num_tokens :] = 0

    def _wants_graph(self, out: Tensor) -> bool:
        is_small = 3 * self.layers[0].down.values.numel() * len(out) < _LAUNCH_BOUND
        return out.is_cuda and runs_triton(out) and is_small and not any(layer.is_recurrent for layer in self.layers)

    def _replay(self, inputs: Tensor, out: Tensor) -> None:
        """One graph for each buffer that is written to. Its padding is computed too, as documents of one token."""
        key = out.data_ptr(), len(out)
        if key not in self._graphs:
            buffer = torch.zeros_like(inputs, device=out.device)
            (graph,) = capture([lambda: self._forward(buffer[0], buffer[1], None, out)], out.device)
            self._graphs[key] = graph, buffer, out  # holding `out` keeps its address from being used again
        graph, buffer, _ = self._graphs[key]
        upload(buffer, inputs)
        graph.replay()

    def pack(self, positions: Tensor, bounds: Bounds | None) -> Packing:
        rotation = Rotation.at(positions, self.frequencies, self.rotation_scale)
        return Packing(positions, rotation, causal_attention(positions, bounds), bounds)

    def _forward(self, tokens: Tensor, positions: Tensor, bounds: Bounds | None, out: Tensor) -> None:
        packing = self.pack(positions, bounds)
        # A tap is the next layer's input, so that layer's first residual sum writes the features.
        written = out if out.dtype == self.embedding.dtype else torch.empty_like(out, dtype=self.embedding.dtype)
        places = dict(zip(self.taps, written.chunk(len(self.taps), 1), strict=True))
        hidden, update = self.embedding[tokens], None
        for number, layer in enumerate(self.layers):
            hidden, update = layer(hidden, update, packing, places.get(number - 1))
        assert update is not None
        torch.add(hidden, update, out=places[self.taps[-1]])
        if written is not out:
            out.copy_(written)


def _pieces(bounds: Sequence[int]) -> Iterator[Tensor]:
    """The bounds of runs of whole documents, the runs about equally long."""
    size = bounds[-1] / max(1, -(-bounds[-1] // TOKENS_AT_A_TIME))
    first = 0
    for last in range(1, len(bounds)):
        if bounds[last] - bounds[first] >= size or last == len(bounds) - 1:
            yield torch.tensor(bounds[first : last + 1])
            first = last
