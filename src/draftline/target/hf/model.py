"""A frozen transformers model, and hooks that read its residual stream."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from draftline.errors import InputError
from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows
from draftline.target.source import Source


class _CpuLinear(nn.Linear):
    """A frozen linear layer through our product, which on a CPU picks the faster library."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        self.weight = weight

    def forward(self, rows: Tensor) -> Tensor:
        flat = matmul(Rows(rows.reshape(-1, self.in_features)), Rows(self.weight), rows.dtype)
        return flat.view(*rows.shape[:-1], self.out_features)


def load_model(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(source.config)
    if source.quantisation == "fp8":  # transformers' FP8 layers would fetch their kernels from the network
        config.quantization_config = {**config.quantization_config, "dequantize": True}
    try:
        model, loading = AutoModelForCausalLM.from_pretrained(
            source.shards[0].parent,
            config=config,
            dtype=dtype,
            device_map={"": device},
            use_safetensors=True,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
        )
    except ImportError as error:
        raise InputError(f"The target {source.name} needs another package: {str(error).strip()}") from error
    except SafetensorError as error:
        raise InputError(f"The weights of {source.name} are damaged ({error}). Download them again.") from error
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"The target {source.name} lacks {len(missing)} weights, such as {missing[0]}. "
            "Check that its download is whole."
        )
    if device.type == "cpu":
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Linear and child.bias is None:
                    setattr(parent, name, _CpuLinear(child.weight))
    return model.eval().requires_grad_(False)


def decoder_layers(model: Any) -> nn.ModuleList:
    num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise InputError(
        f"Cannot find the decoder layers of {type(model).__name__}. Use a target with a plain layer stack."
    )


@contextmanager
def tapped(layers: nn.ModuleList, taps: Sequence[int], receive: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Within the block, `receive` gets each tap's place in `taps` and its layer's output [rows, length, hidden].

    Hooks mean the same in every transformers release, which the indices of `output_hidden_states` do not.
    """

    def hook(place: int, module: nn.Module, arguments: Any, output: Any) -> None:
        receive(place, output if isinstance(output, Tensor) else output[0])

    with ExitStack() as stack:
        for place, tap in enumerate(taps):
            stack.enter_context(layers[tap].register_forward_hook(partial(hook, place)))
        yield
