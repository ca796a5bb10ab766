"""The feature source: what turns a batch into the target's hidden states, and the one place that chooses it.

To add a source, write a class with `write_features` and a function that loads and checks it, as fast/load.py and
hf/load.py do. Then describe it in `choose_backend`. Nothing else asks which source it has.

vLLM (exported/) is chosen by --features instead, since it takes GPUs and processes of its own: see train/engines.py.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.errors import InputError
from draftline.kernels.delta import fla_kernel
from draftline.system.progress import log
from draftline.target.audit import check_config, why_unreadable
from draftline.target.fast import load as fast
from draftline.target.fast.families import has_fast_path, has_fp8_widths
from draftline.target.hf import load as hf
from draftline.target.hf.model import check_loadable
from draftline.target.quantisation import USE_PLAIN_OR_FP8
from draftline.target.request import LoadRequest
from draftline.target.skeleton import skeleton
from draftline.target.source import Source

_QUANTISATION_SUFFIX = re.compile(r"[-_.](unsloth|bnb|fp8|bf16|nvfp4|awq|gptq)\b.*")


class FeatureSource(Protocol):
    """A loaded target."""

    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""


class FeatureBackend(NamedTuple):
    """One way to compute features. All that it says is known from the config, so a forecast needs no weights."""

    is_fused: bool  # whether it runs fused kernels over packed documents, which sets its rate and its memory
    supports_fp8: bool
    check: Callable[[Source], None]  # refuses what it would read wrongly, from the shards' headers
    load: Callable[[LoadRequest], FeatureSource]  # loads the weights and runs the preflight


def choose_backend(source: Source) -> FeatureBackend:
    """Our fused layers where they compute all that the checkpoint asks for, and otherwise transformers."""
    if source.quantisation in (None, "fp8") and has_fast_path(source.text):
        # Weights that lie on FP8's grid would round back to it, and lose an adapter's small updates.
        would_lose_adapter = source.quantisation == "fp8" and source.adapter is not None
        supports_fp8 = has_fp8_widths(source.text) and not would_lose_adapter
        return FeatureBackend(is_fused=True, supports_fp8=supports_fp8, check=fast.check, load=fast.load)
    return FeatureBackend(is_fused=False, supports_fp8=False, check=check_loadable, load=hf.load)


def takes_fast_path(source: Source) -> bool:
    """Whether the target's features come from our fused layers."""
    return choose_backend(source).is_fused


def can_run_in_fp8(source: Source) -> bool:
    """Whether the target's matmuls can run in FP8."""
    return choose_backend(source).supports_fp8


def why_not_builtin(source: Source) -> str | None:
    """Why neither the fast path nor transformers can run a target here, as a sentence, or None if one can.

    It goes by the config and the installed packages. Whether the target fits the memory is the forecast's to say.
    """
    if reason := why_unreadable(source):
        return f"The target {source.name} {reason}."
    return None


def check_checkpoint(source: Source) -> None:
    """Refuse weights that would be read wrongly, without loading them. Call it before anything is written."""
    if reason := why_not_builtin(source):
        raise InputError(f"{reason} {USE_PLAIN_OR_FP8} On a GPU, --features vllm has vLLM run it as it is.")
    choose_backend(source).check(source)


def load_target(
    source: Source, taps: Sequence[int], device: torch.device, precision: str, probe: Batch, report_loss: bool = False
) -> FeatureSource:
    """Load the target's layers up to the last tap, and run the preflight on the documents in `probe`.

    With `report_loss`, the target's own next-token loss on those documents is logged.
    """
    request = LoadRequest(source, taps, device, precision, probe, report_loss)
    return choose_backend(source).load(request)


def check_servable(source: Source, on_gpu: bool) -> None:
    """Refuse a target whose drafter engines could not serve, and warn of what is only slow or only partly served."""
    check_config(source)
    text = source.text
    model = skeleton(source)
    head = model.get_output_embeddings()
    if getattr(head, "bias", None) is not None or head.weight.shape != (text.vocab_size, text.hidden_size):
        raise InputError(
            f"The head of {source.name} ({text.model_type}) has a bias or another width than its layers, and engines "
            "lend a drafter a plain matrix. Use another target."
        )
    embedding_width = model.get_input_embeddings().weight.shape[1]
    if embedding_width != text.hidden_size or text.model_type.startswith("gemma3n"):
        raise InputError(
            f"{source.name} ({text.model_type}) has no single residual stream as wide as its embedding, which a "
            "drafter needs. Use another target."
        )
    _warn_of_another_base(source)
    if on_gpu and hasattr(text, "linear_num_value_heads") and not takes_fast_path(source) and not fla_kernel():
        log.warning("This target is several times faster with fla's kernels: pip install fla-core einops")


def _warn_of_another_base(source: Source) -> None:
    """Warn if the adapter names another base. A name proves nothing: a copy or a quantised one has its own."""
    if source.adapter is None or source.adapter.base_name is None:
        return
    trained_on = Path(source.adapter.base_name).name.lower()
    given = Path(source.name).name.lower()
    if _QUANTISATION_SUFFIX.sub("", trained_on) != _QUANTISATION_SUFFIX.sub("", given):
        log.warning(
            f"The adapter {source.adapter.name} was trained on {source.adapter.base_name}, and is applied to "
            f"{source.name}. Check that these are the same model."
        )
