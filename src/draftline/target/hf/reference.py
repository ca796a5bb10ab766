"""A plain transformers forward on a few short documents, for the preflight to compare against."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftline.data.schedule import Batch
from draftline.target.hf.model import decoder_layers, tapped
from draftline.target.weights import Weights, skeleton


class Reference(NamedTuple):
    """Rows are the tokens of all documents, end to end."""

    outputs: Tensor  # [rows, layers, hidden]; the last layer's is before the final norm
    logits: Tensor  # [rows, vocabulary]


@torch.no_grad()
def run_alone(model: Any, batch: Batch, device: torch.device) -> Reference:
    parts = [_run(model, [batch.tokens[start:end].tolist()], device) for start, end in batch.extents()]
    return Reference(*map(torch.cat, zip(*parts, strict=True)))


@torch.no_grad()
def run_streamed(
    weights: Weights,
    batch: Batch,
    device: torch.device,
    dtype: torch.dtype,
    keep: Callable[[int, nn.Module], None],
) -> tuple[Reference, Any]:
    """The same with one module's weights in memory at a time, and each document in a row of its own.

    `keep` sees each decoder layer while it is loaded, so the files are read once. Also returns the rotary module.
    """
    model = skeleton(weights.source).eval().requires_grad_(False)
    decoder, names = model.get_decoder(), {module: name for name, module in model.named_modules()}
    decoder.rotary_emb = type(decoder.rotary_emb)(weights.source.text).to(device)
    head_name = weights.shared_names(model)[1]

    def load(module: nn.Module, arguments: Any) -> None:
        stored = {
            key: head_name if module is model.lm_head else f"{names[module]}.{key}" for key in module.state_dict()
        }
        module.load_state_dict({key: weights.read(name, device, dtype) for key, name in stored.items()}, assign=True)

    def release(number: int | None, module: nn.Module, arguments: Any, output: Any) -> None:
        if number is not None:
            keep(number, module)
        module.to("meta")

    others = [(None, module) for module in (decoder.embed_tokens, decoder.norm, model.lm_head)]
    for number, module in (*enumerate(decoder.layers), *others):
        module.register_forward_pre_hook(load)
        module.register_forward_hook(partial(release, number))
    documents = [batch.tokens[start:end].tolist() for start, end in batch.extents()]
    return _run(model, documents, device), decoder.rotary_emb


def _run(model: Any, documents: list[list[int]], device: torch.device) -> Reference:
    layers, width = decoder_layers(model), max(map(len, documents))
    tokens = torch.tensor([document + [0] * (width - len(document)) for document in documents], device=device)
    is_real = torch.tensor([[place < len(document) for place in range(width)] for document in documents], device=device)
    outputs: dict[int, Tensor] = {}
    with tapped(layers, range(len(layers)), lambda place, hidden: outputs.update({place: hidden[is_real]})):
        logits = model(input_ids=tokens, use_cache=False).logits[is_real]
    return Reference(torch.stack(list(outputs.values()), 1), logits)
