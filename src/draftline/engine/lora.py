"""A target's LoRA adapter in vLLM, which applies it beside the base's weights to the requests that name it."""

import json
from dataclasses import dataclass

from draftline.errors import InputError
from draftline.system.hub import MERGE_ADAPTER

ADAPTER_MODEL = "adapter"  # the `model` of a request; one without it is answered by the base alone
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # values that --max-lora-rank takes


@dataclass(frozen=True, kw_only=True)
class ServedAdapter:
    """An adapter as an engine sees it. `target.served_adapter` makes this record."""

    name: str  # a Hugging Face name, or an absolute folder
    rank: int
    modules: tuple[str, ...]  # the last parts of the adapted layers' names; empty until its weights are fetched
    has_tokenizer: bool = False
    chat_template: str | None = None  # the file of a template that comes without a tokenizer
    obstacle: str | None = None  # why vLLM cannot take it unmerged, in words that follow "the adapter"

    def why_not_in_vllm(self, precision: str | None) -> str | None:
        """Why vLLM would not compute the adapted target in this precision, as a sentence. None if it would."""
        if self.obstacle:
            return f"The adapter {self.name} {self.obstacle}."
        if precision == "fp32":
            return f"vLLM applies the adapter {self.name} only in 16 bits, and not in fp32."
        return None

    def check(self, precision: str | None) -> None:
        """Refuse an adapter that vLLM would not apply, or not all of."""
        if reason := self.why_not_in_vllm(precision):
            raise InputError(f"{reason} {MERGE_ADAPTER}")

    def arguments(self) -> list[str]:
        """The flags for `vllm serve`."""
        module = f"{ADAPTER_MODEL}={self.name}"
        if "=" in self.name or "," in self.name:  # vLLM splits the short form at these
            module = json.dumps({"name": ADAPTER_MODEL, "path": self.name})
        max_rank = min(rank for rank in VLLM_RANKS if rank >= self.rank)
        arguments = ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(max_rank)]
        if self.modules:
            # Otherwise vLLM 0.26 wraps the embedding too and lends that to a drafter, which would then run LoRA
            # kernels on the target's token indices, out of bounds.
            arguments += ["--lora-target-modules", *self.modules]
        if self.has_tokenizer:
            arguments += ["--tokenizer", self.name]
        return arguments
