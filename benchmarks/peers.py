"""Other trainers' steps on a workload, through their own models, losses and optimizers.

pip install --no-deps specforge==0.2.0 liger-kernel speculators==0.9.0
"""

import importlib.util
import sys
from collections.abc import Callable
from unittest.mock import MagicMock

import torch
from transformers import Qwen3Config

from benchmarks.measuring import DEVICE
from benchmarks.workloads import Workload

Halves = tuple[Callable[[], object], Callable[[], object]]  # forward with backward, and the update
_ON_GPU = DEVICE.type == "cuda"


def _stand_in_for(package: str, *submodules: str) -> None:
    """The peers import these for their data loading and their launchers. No timed line uses them."""
    if importlib.util.find_spec(package) is None:
        for name in (package, *(f"{package}.{submodule}" for submodule in submodules)):
            sys.modules[name] = MagicMock(__spec__=importlib.util.spec_from_loader(name, None))


def _prepare(workload: Workload, attention: str) -> tuple[Qwen3Config, torch.Tensor, torch.Tensor]:
    """The drafter's config, tokens [documents, length] and features."""
    _stand_in_for("datasets")
    _stand_in_for("hs_connectors")
    _stand_in_for("yunchang", "globals", "comm", "kernels")
    _stand_in_for("openai", "types", "types.chat", "types.completion")
    spec, shape = workload.spec, (workload.num_documents, workload.length)
    config = Qwen3Config(
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        vocab_size=spec.vocab_size,
        num_hidden_layers=len(spec.sights),
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.num_key_heads,
        head_dim=spec.head_dim,
        use_sliding_window=True,
        sliding_window=spec.sights[0].window,
        layer_types=["sliding_attention" if sight.window else "full_attention" for sight in spec.sights],
    )
    config._attn_implementation = attention if _ON_GPU else "sdpa"
    tokens = torch.from_numpy(workload.batch().tokens).view(shape).to(DEVICE)
    return config, tokens, torch.randn(*shape, spec.feature_size, device=DEVICE, dtype=torch.bfloat16)


def specforge(workload: Workload) -> Halves:
    """With Liger's kernels, on a GPU."""
    spec, (config, tokens, features) = workload.spec, _prepare(workload, "flex_attention")
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.modeling.draft.dflash_kernels import load_liger_dflash_kernels
    from specforge.optimizer import BF16Optimizer

    config.block_size, config.num_target_layers = spec.block_size, spec.num_target_layers
    config.dflash_config = {"mask_token_id": spec.mask_token, "target_layer_ids": list(spec.taps)}
    frozen = {"device": DEVICE, "dtype": torch.bfloat16}
    with DEVICE:
        drafter = DFlashDraftModel(config, load_liger_dflash_kernels() if _ON_GPU else None).bfloat16()
    head = torch.nn.Linear(spec.hidden_size, spec.vocab_size, bias=False, **frozen).requires_grad_(False)
    embedding = torch.nn.Embedding(spec.vocab_size, spec.hidden_size, **frozen).requires_grad_(False)
    settings = spec.mask_token, spec.block_size, config._attn_implementation, workload.anchors, 7.0
    model, supervised = OnlineDFlashModel(drafter, head, embedding, *settings), torch.ones(tokens.shape, device=DEVICE)
    optimizer = BF16Optimizer(drafter, 1e-5, max_grad_norm=1.0)
    return lambda: model(tokens, features, supervised)[0].backward(), optimizer.step


def speculators(workload: Workload) -> Halves:
    spec, (config, tokens, features) = workload.spec, _prepare(workload, "simple_flex_attention")
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import DFlashSpeculatorConfig
    from speculators.models.dflash.core import DFlashDraftModel

    settings = DFlashSpeculatorConfig(
        transformer_layer_config=config,
        draft_vocab_size=spec.vocab_size,
        block_size=spec.block_size,
        aux_hidden_state_layer_ids=list(spec.taps),
        mask_token_id=spec.mask_token,
    )
    with DEVICE:
        model = DFlashDraftModel(settings).to(DEVICE)
    for table in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        table.weight.data = table.weight.data.bfloat16().normal_(std=0.02)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, tokens, features = (
        torch.optim.AdamW(trained, 1e-5, fused=_ON_GPU),
        tokens.view(1, -1),
        features.flatten(0, 1)[None],
    )
    documents = torch.arange(tokens.numel(), device=DEVICE)[None] // workload.length
    inputs = features, tokens, torch.ones_like(tokens).float(), features[..., : spec.hidden_size].clone(), documents
    loss = resolve_loss_config("ce", "fused" if _ON_GPU else "eager")

    def forward_backward() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            outputs = model(*inputs, loss_config=loss, gamma=7.0, max_anchors=workload.anchors * workload.num_documents)
        outputs[1].backward()

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return forward_backward, update


PEERS = {"specforge": specforge, "speculators": speculators}
