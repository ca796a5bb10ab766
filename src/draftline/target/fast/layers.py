"""A pre-norm decoder layer over fused kernels, and the one place that chooses its parts."""

from typing import Any

from torch import Tensor

from draftline.kernels.norm import add_norm
from draftline.target.fast.attention import Attention
from draftline.target.fast.delta_net import GatedDeltaNet
from draftline.target.fast.experts import Experts
from draftline.target.fast.families import FAMILIES
from draftline.target.fast.mlp import DenseMlp
from draftline.target.fast.parts import FeedForward, LayerSettings, Mixer, Packing, norm_weight


class FusedLayer:
    """x ← x + mixer(norm(x)), then x ← x + feed_forward(norm(x)).

    The residual stream passes between layers as two terms, `hidden` and `update`, so that the next norm's kernel can
    add them on its way.
    """

    def __init__(self, module: Any, config: Any, fp8: bool) -> None:
        """Take the weights of the transformers layer `module`. `config` is the language model's."""
        family = FAMILIES[config.model_type]
        settings = LayerSettings(fp8, config.rms_norm_eps, family.norm_offset)
        self.fp8 = fp8
        self.eps = settings.eps
        self.input_norm = norm_weight(module.input_layernorm, settings)
        self.feed_forward_norm = norm_weight(module.post_attention_layernorm, settings)
        self.mixer: Mixer
        if hasattr(module, "linear_attn"):
            self.mixer = GatedDeltaNet(module.linear_attn, self.input_norm, settings)
        else:
            window = family.layer_window(module.self_attn, config)
            self.mixer = Attention(module.self_attn, config.num_attention_heads, window, settings)
        self.has_experts = hasattr(module.mlp, "experts")
        self.feed_forward: FeedForward
        if self.has_experts:
            self.feed_forward = Experts(module.mlp, settings)
        else:
            self.feed_forward = DenseMlp(module.mlp, settings)

    def __call__(
        self, hidden: Tensor, update: Tensor | None, packing: Packing, tap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The layer's output as two terms to be added. All tensors are [rows, hidden].

        The input is hidden + update, which is also written to `tap` if that is given.
        """
        hidden, normed = add_norm(hidden, update, self.input_norm, self.eps, self.fp8, out=tap)
        mixed = self.mixer(hidden, normed, packing)
        hidden, normed = add_norm(hidden, mixed, self.feed_forward_norm, self.eps, self.feed_forward.fp8)
        del mixed  # memory peaks in the feed-forward part
        return hidden, self.feed_forward(normed, hidden.dtype)
