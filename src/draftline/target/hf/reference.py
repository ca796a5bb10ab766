"""A plain transformers forward on a few short documents, for the preflight to compare against."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftline.data.schedule import Batch
from draftline.target.hf.model import tapped
from draftline.target.skeleton import decoder_layers, find_decoder, skeleton
from draftline.target.weights import Weights


class Reference(NamedTuple):
    """What transformers computes for some documents. Rows are their tokens, end to end."""

    outputs: Tensor  # [rows, layers, hidden]; the last layer's is before the final norm
    logits: Tensor  # [rows, vocab size]


@torch.no_grad()
def run_alone(model: Any, batch: Batch, device: torch.device) -> Reference:
    """Run a loaded model on each document of `batch` in a pass of its own."""
    references = [_run(model, [document], device) for document in _documents(batch)]
    outputs = torch.cat([reference.outputs for reference in references])
    logits = torch.cat([reference.logits for reference in references])
    return Reference(outputs, logits)


@torch.no_grad()
def run_streamed(
    weights: Weights,
    batch: Batch,
    device: torch.device,
    dtype: torch.dtype,
    visit_layer: Callable[[int, nn.Module], None],
) -> tuple[Reference, Any]:
    """Run the target with one module's weights in memory at a time, and each document in a row of its own.

    `visit_layer` gets each decoder layer and its number while the layer is loaded, so the files are read once. Also
    returns the model's rotary module.
    """
    model = skeleton(weights.source).eval().requires_grad_(False)
    decoder = find_decoder(model)
    decoder.rotary_emb = type(decoder.rotary_emb)(weights.source.text).to(device)
    names = {module: name for name, module in model.named_modules()}
    _, head_name = weights.shared_names()
    names[model.lm_head] = head_name.removesuffix(".weight")  # the embedding's, if the head is tied

    def load(module: nn.Module, arguments: Any) -> None:
        state = {key: weights.read(f"{names[module]}.{key}", device, dtype) for key in module.state_dict()}
        module.load_state_dict(state, assign=True)

    def visit(number: int, module: nn.Module, arguments: Any, output: Any) -> None:
        visit_layer(number, module)

    def release(module: nn.Module, arguments: Any, output: Any) -> None:
        module.to("meta")

    for number, layer in enumerate(decoder.layers):
        layer.register_forward_hook(partial(visit, number))  # hooks run in this order, so before `release`
    for module in (decoder.embed_tokens, *decoder.layers, decoder.norm, model.lm_head):
        module.register_forward_pre_hook(load)
        module.register_forward_hook(release)
    return _run(model, _documents(batch), device), decoder.rotary_emb


def _documents(batch: Batch) -> list[list[int]]:
    return [batch.tokens[start:end].tolist() for start, end in batch.extents()]


def _run(model: Any, documents: list[list[int]], device: torch.device) -> Reference:
    """One forward pass over documents that are padded on the right."""
    lengths = [len(document) for document in documents]
    width = max(lengths)
    padded = [document + [0] * (width - len(document)) for document in documents]
    tokens = torch.tensor(padded, device=device)
    is_real = torch.arange(width, device=device) < torch.tensor(lengths, device=device)[:, None]
    outputs: dict[int, Tensor] = {}

    def receive(number: int, hidden: Tensor) -> None:
        outputs[number] = hidden[is_real]

    layers = decoder_layers(model)
    with tapped(layers, range(len(layers)), receive):
        logits = model(input_ids=tokens, use_cache=False).logits[is_real]
    return Reference(torch.stack(list(outputs.values()), 1), logits)
