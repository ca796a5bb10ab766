"""A frozen transformers model, and hooks that read its residual stream."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from draftline.errors import InputError
from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows
from draftline.target import audit
from draftline.target.quantisation import USE_PLAIN_OR_FP8
from draftline.target.shards import StoredTensor, is_activation_scale
from draftline.target.skeleton import auto_class
from draftline.target.source import Source
from draftline.target.weights import Weights


class _CpuLinear(nn.Linear):
    """A frozen linear layer through our matmul, which on a CPU picks the faster library."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        self.weight = weight

    def forward(self, rows: Tensor) -> Tensor:
        flat = matmul(Rows(rows.reshape(-1, self.in_features)), Rows(self.weight), rows.dtype)
        return flat.view(*rows.shape[:-1], self.out_features)


class _LazyWeight:
    """A weight that is dequantised and merged when it is indexed, which is how transformers reads a shard's.

    So the dequantised checkpoint is never whole in the host's memory.
    """

    def __init__(self, weights: Weights, key: str, device: torch.device, dtype: torch.dtype) -> None:
        self.weights = weights
        self.key = key
        self.device = device
        self.dtype = dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.weights.read_key(self.key, self.device).to(self.dtype)[index]


class _LazyStoredTensor:
    """A tensor that is read as it is stored when it is indexed. transformers keeps some of those in fp32."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored = stored

    def __getitem__(self, index: Any) -> Tensor:
        return self.stored.read()[index]


def check_loadable(source: Source) -> None:
    """Refuse what the config and the shards' headers show `load_model` cannot apply."""
    audit.check_config(source)
    if not audit.needs_transformers_quantiser(source):
        audit.find_scales(source)
    if source.adapter is not None:
        Weights(source)  # refuses an adapter that does not fit


def load_model(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    """The whole target as a frozen transformers model. FP8 weights are dequantised, and an adapter is merged."""
    audit.check_config(source)
    options = {
        "dtype": dtype,
        "device_map": {"": device},
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # so that they are reported, and refused below
    }
    try:
        if audit.needs_transformers_quantiser(source):
            model, report = _load_with_quantiser(source, options)
            if dtype == torch.float32 and audit.is_dequantised_on_loading(source):
                nn.Module.float(model)  # transformers 5.17 dequantises to bf16, whatever was asked for
        else:
            model, report = _load_dequantised(source, device, options)
    except ImportError as error:
        raise InputError(f"The target {source.name} needs another package: {str(error).strip()}") from error
    audit.refuse_unexpected(source, report["unexpected_keys"])
    audit.refuse_missing(source, report["missing_keys"])
    audit.refuse_mismatched(source, [name for name, *_ in report["mismatched_keys"]])
    if device.type == "cpu":
        _use_cpu_linears(model)
    if max(source.tokenizer.get_vocab().values()) >= source.text.vocab_size:
        model.get_input_embeddings().register_forward_pre_hook(partial(_check_tokens, source))
    return model.eval().requires_grad_(False)


def _check_tokens(source: Source, embedding: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """A hook that refuses tokens beyond the embedding, which on a GPU would end the process."""
    source.check_token(int(arguments[0].max()))


def _load_folder(source: Source, config: Any, options: dict[str, Any]) -> Any:
    """Let transformers read the files. Returns the model and the loading report."""
    folder = source.shards[0].parent
    return auto_class(source).from_pretrained(
        folder, config=config, use_safetensors=True, trust_remote_code=source.trust_remote_code, **options
    )


def _load_with_quantiser(source: Source, options: dict[str, Any]) -> Any:
    """Load a scheme that only transformers knows, often through another package."""
    source.tensors  # noqa: B018 (refuses damaged shards)
    if source.adapter is not None:
        raise InputError(
            f"The target {source.name} has packed weights ({source.quantisation}), into which its adapter cannot be "
            f"merged. {USE_PLAIN_OR_FP8}"
        )
    config = copy.deepcopy(source.config)
    config.quantization_config = audit.quantiser_settings(source)
    try:
        return _load_folder(source, config, options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each quantiser's package fails in its own way
        raise InputError(f"The target {source.name} {audit.cannot_load(source, error)}. {USE_PLAIN_OR_FP8}") from error


def _load_dequantised(source: Source, device: torch.device, options: dict[str, Any]) -> Any:
    """Load plain or FP8 weights. We apply the adapter and the scales, of whose names transformers knows only one."""
    scales = audit.find_scales(source)
    # transformers prefers a single file to an index, whereas engines and the rest of draftline follow the index.
    single_file = source.folder / "model.safetensors"
    has_stray_file = single_file.exists() and source.shards != [single_file]
    if not scales and not source.quantisation_config and not has_stray_file and source.adapter is None:
        return _load_folder(source, copy.deepcopy(source.config), options)

    weights = Weights(source)
    state: dict[str, Any] = {}
    for stored in audit.list_parameters(source, scales):
        if not is_activation_scale(stored.key):
            state[stored.key] = _LazyStoredTensor(stored)
    computed_keys = {*scales, *weights.changes, *(weights.tensors.keys() - source.tensors.keys())}
    for key in computed_keys:
        state[key] = _LazyWeight(weights, key, device, options["dtype"])

    config = copy.deepcopy(weights.model.config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
        if weights.is_untied:
            part.tie_word_embeddings = False
    return type(weights.model).from_pretrained(None, config=config, state_dict=state, **options)


def _use_cpu_linears(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.bias is None:
                setattr(parent, name, _CpuLinear(child.weight))


@contextmanager
def tapped(layers: nn.ModuleList, taps: Sequence[int], receive: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Within the block, `receive` gets each tap's index in `taps` and its layer's output [rows, length, hidden].

    Hooks mean the same in every transformers release, which the indices of `output_hidden_states` do not.
    """

    def hook(index: int, module: nn.Module, arguments: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            receive(index, output)
        else:
            receive(index, output[0])

    with ExitStack() as stack:
        for index, tap in enumerate(taps):
            stack.enter_context(layers[tap].register_forward_hook(partial(hook, index)))
        yield
