"""Other trainers' steps on a workload, through their own models, losses and optimizers.

pip install --no-deps specforge==0.2.0 liger-kernel speculators==0.9.0
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from transformers import Qwen3Config

from benchmarks.measuring import DEVICE, now
from benchmarks.workloads import WORKLOADS, Workload
from draftline.drafter.spec import DrafterSpec
from draftline.target.hf.model import load_model
from draftline.target.source import Source

Halves = tuple[Callable[[], object], Callable[[], object]]  # forward with backward, and the update
_ON_GPU = DEVICE.type == "cuda"


class SpecForgeRecipe(NamedTuple):
    """What a run of SpecForge chooses."""

    loss_type: str  # "dflash" or "dpace"
    learning_rate: float


PAPER_RECIPE = SpecForgeRecipe("dflash", 6e-4)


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
    spec = workload.spec
    shape = (workload.num_documents, workload.length)
    config = Qwen3Config(
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        vocab_size=spec.vocab_size,
        num_hidden_layers=len(spec.patterns),
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.num_key_heads,
        head_dim=spec.head_dim,
        use_sliding_window=spec.patterns[0].window is not None,
        sliding_window=spec.patterns[0].window,
        layer_types=["sliding_attention" if pattern.window else "full_attention" for pattern in spec.patterns],
    )
    config._attn_implementation = attention if _ON_GPU else "sdpa"
    tokens = torch.from_numpy(workload.batch().tokens).view(shape).to(DEVICE)
    return config, tokens, torch.randn(*shape, spec.feature_size, device=DEVICE, dtype=torch.bfloat16)


def _specforge(
    config: Qwen3Config, spec: DrafterSpec, head: Any, embedding: Any, anchors: int, loss_type: str = "dflash"
) -> tuple[Any, Any, Any]:
    """Its drafter, with Liger's kernels on a GPU; the module that computes its loss; and its optimizer's class."""
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.modeling.draft.dflash_kernels import load_liger_dflash_kernels
    from specforge.optimizer import BF16Optimizer

    config.block_size = spec.block_size
    config.num_target_layers = spec.num_target_layers
    config.dflash_config = {"mask_token_id": spec.mask_token, "target_layer_ids": list(spec.taps)}
    with DEVICE:
        drafter = DFlashDraftModel(config, load_liger_dflash_kernels() if _ON_GPU else None)
    frequencies = drafter.rotary_emb.inv_freq
    drafter.bfloat16().rotary_emb.inv_freq = frequencies  # rounded to bf16, they would not be those that are served
    settings = spec.mask_token, spec.block_size, config._attn_implementation, anchors, 7.0
    return drafter, OnlineDFlashModel(drafter, head, embedding, *settings, loss_type=loss_type), BF16Optimizer


def specforge(workload: Workload) -> Halves:
    spec = workload.spec
    config, tokens, features = _prepare(workload, "flex_attention")
    frozen = {"device": DEVICE, "dtype": torch.bfloat16}
    head = torch.nn.Linear(spec.hidden_size, spec.vocab_size, bias=False, **frozen).requires_grad_(False)
    embedding = torch.nn.Embedding(spec.vocab_size, spec.hidden_size, **frozen).requires_grad_(False)
    drafter, model, optimizer = _specforge(config, spec, head, embedding, workload.anchors)
    supervised = torch.ones(tokens.shape, device=DEVICE)
    return lambda: model(tokens, features, supervised)[0].backward(), optimizer(drafter, 1e-5, max_grad_norm=1.0).step


def speculators(workload: Workload) -> Halves:
    spec = workload.spec
    config, tokens, features = _prepare(workload, "simple_flex_attention")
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
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=_ON_GPU)
    tokens = tokens.view(1, -1)
    features = features.flatten(0, 1)[None]
    documents = torch.arange(tokens.numel(), device=DEVICE)[None] // workload.length
    inputs = features, tokens, torch.ones_like(tokens).float(), features[..., : spec.hidden_size].clone(), documents
    loss = resolve_loss_config("ce", "fused" if _ON_GPU else "eager")
    if _ON_GPU:
        from speculators.losses import fused

        # torch 2.11 cannot trace this autotuned Triton kernel, so it runs between the compiled graphs.
        fused.fused_ce_loss = torch.compiler.disable(fused.fused_ce_loss)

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


def _padded_documents(tokenizer: Any, rows: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens [documents, 384] of one-turn conversations and the mask of their answers, on the device."""
    tokens, supervised = torch.zeros(2, len(rows), 384, dtype=torch.int64)
    questions = [row["messages"][:1] for row in rows]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True)["input_ids"]
    answers = tokenizer([row["messages"][1]["content"] for row in rows], add_special_tokens=False)["input_ids"]
    for number, (row, prompt, answer) in enumerate(zip(rows, prompts, answers, strict=True)):
        document = prompt + answer
        if written := row["messages"][1].get("token_ids"):  # by `regenerate`, with the stop token
            document = prompt + written
        elif row["finish_reason"] == "stop":
            document.append(tokenizer.eos_token_id)
        document = document[:384]
        tokens[number, : len(document)] = torch.tensor(document)
        supervised[number, len(prompt) : len(document)] = 1
    return tokens.to(DEVICE), supervised.to(DEVICE).float()


def train_specforge(
    source: Source, rows: list[Any], steps: int, out: Path, recipe: SpecForgeRecipe = PAPER_RECIPE
) -> Iterator[tuple[Path, dict[str, float]]]:
    """Workload Q's drafter, fed by transformers. Yields five snapshots, with the clock stopped.

    Documents are padded to 384 tokens, 16 to a step, and already on the device.
    """
    torch.manual_seed(0)
    workload = WORKLOADS["Q"]
    began = now()
    spec = replace(workload.spec, taps=(1, 8, 14, 20, 27), num_target_layers=30, mask_token=16)
    config = _prepare(replace(workload, spec=spec), "flex_attention")[0]
    config.rope_parameters = {"rope_type": "default", "rope_theta": 1e5}
    config.rms_norm_eps = 1e-5
    target = load_model(source, DEVICE, torch.bfloat16)
    drafter, model, optimizer = _specforge(
        config, spec, target.lm_head, target.model.embed_tokens, workload.anchors, recipe.loss_type
    )
    optimizer = optimizer(drafter, recipe.learning_rate, max_grad_norm=1.0, total_steps=steps, warmup_ratio=0.04)
    tokens, supervised = _padded_documents(source.tokenizer, rows)
    size = 16 if _ON_GPU else 1
    order = torch.cat([torch.randperm(len(rows), device=DEVICE) for _ in range(steps * size // len(rows) + 1)])
    training = warm_up = 0.0
    for step, chosen in enumerate(order.split(size)[:steps], 1):
        with torch.no_grad():
            states = target.model(tokens[chosen], use_cache=False, output_hidden_states=True).hidden_states
        model(tokens[chosen], torch.cat([states[tap + 1] for tap in spec.taps], 2), supervised[chosen])[0].backward()
        optimizer.step()
        if step == min(5, steps - 1):
            warm_up = now() - began
            began = now()
        if step % -(-steps // 5) == 0 or step == steps:
            training += now() - began
            drafter.save_pretrained(out / str(step))
            yield out / str(step), {"steps": step, "training_s": round(training, 1), "warm_up_s": round(warm_up, 1)}
            began = now()
