"""What an engine's flags, memory and speed depend on in a target. `target.serving` makes this record."""

from dataclasses import dataclass

from draftline.engine.lora import ADAPTER_MODEL, ServedAdapter


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """A target as an engine sees it. All figures come from its config, and are for the language model alone."""

    name: str  # a Hugging Face name, or an absolute folder
    model_type: str  # of the whole config, so a wrapper's own
    trust_remote_code: bool
    dtype: str  # the checkpoint's, such as "bfloat16"
    quantisation: str | None  # the checkpoint's `quant_method`
    has_vision_tower: bool
    has_mtp_head: bool
    num_weights: int
    num_active_weights: int  # without the experts that a token is not routed to
    num_embedding_weights: int  # in the embedding and an untied head, which quantisation leaves at 16 bits
    num_layers: int
    num_recurrent_layers: int
    hidden_size: int
    vocab_size: int
    num_heads: int
    num_kv_heads: int
    kv_bytes_per_token: int  # at 16 bits; a sliding window counts as full attention
    state_bytes_per_sequence: int  # of the recurrent layers
    max_positions: int | None
    quantised_bytes: int | None = None  # of a quantised checkpoint, with its scales and what it leaves at 16 bits
    adapter: ServedAdapter | None = None

    @property
    def request_name(self) -> str | None:
        """The `model` that each request to our own vLLM must have. None if it needs none."""
        return ADAPTER_MODEL if self.adapter else None

    @property
    def has_recurrent_layers(self) -> bool:
        return self.num_recurrent_layers > 0

    @property
    def stored_bytes(self) -> int:
        """The size of the checkpoint."""
        if self.dtype == "float32" and not self.quantisation:
            return self.weight_bytes("fp32")
        return self.weight_bytes(None)

    def running_precision(self, precision: str | None) -> str:
        """The precision of the layers' matmuls under `--target-precision`. An FP8 checkpoint stays in FP8."""
        if self.quantisation == "fp8":
            return "fp8"
        if self.quantisation:
            return "bf16"
        return precision or "bf16"

    def weight_bytes(self, precision: str | None) -> int:
        """The memory that the weights take in an engine. None is the checkpoint's precision, at 16 bits or fewer."""
        if self.quantisation and self.quantised_bytes:
            return self.quantised_bytes
        running = self.running_precision(precision)
        if running == "fp32":
            return 4 * self.num_weights
        bytes_per_weight = 2.0
        if running == "fp8":
            bytes_per_weight = 1.0
        num_in_layers = self.num_weights - self.num_embedding_weights
        return int(bytes_per_weight * num_in_layers) + 2 * self.num_embedding_weights

    def cache_bytes(self, num_tokens: float, precision: str | None) -> float:
        """The keys, values and recurrent state of one sequence of `num_tokens`."""
        kv_bytes = num_tokens * self.kv_bytes_per_token
        if self.running_precision(precision) == "fp32":
            kv_bytes *= 2
        return kv_bytes + self.state_bytes_per_sequence
