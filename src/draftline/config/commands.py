"""Each command's config, with the options that are its own."""

from dataclasses import dataclass
from typing import Literal

from draftline.config.declaration import Options, option
from draftline.config.shared import AnswerOptions, DataOptions, EngineOptions, PromptOptions
from draftline.errors import InputError

GPU_NAMES = ("a100-40gb", "a100", "h100", "h200", "b200", "l40s", "4090", "5090")  # system/gpus.py has their figures


@dataclass(frozen=True, kw_only=True)
class InspectConfig(DataOptions):
    """Count what the data holds, and show which tokens would be supervised."""

    max_length: int | None = option("longer documents are cut (default: the target's positions)", None, least=4)
    samples: int = option("how many documents to show", 3, least=0)


@dataclass(frozen=True, kw_only=True)
class RegenerateConfig(AnswerOptions):
    """Write the data again with the target's own answers."""

    out: str = option("a JSONL file; the same command on the same file resumes", metavar="FILE")
    seed: int = option("decides the samples", 0, least=0)
    target_precision: Literal["fp32", "bf16", "fp8"] | None = option(
        "the precision that the target answers in (default: its checkpoint's on a GPU, fp32 on a CPU)", None
    )
    timeout: float = option("seconds that a server may take over one answer", 600.0, least=0.1)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(AnswerOptions):
    """Train a drafter, export it and measure its acceptance length."""

    out: str = option("the run folder; the same command on the same folder resumes", metavar="DIR")
    regenerate: bool = option("replace the data's answers with the target's own (missing ones always are)", False)
    validation_data: tuple[str, ...] | None = option(
        "held-out data, in any format that --data takes (default: a share of --data)", None, metavar="FILE"
    )
    max_records: int | None = option("use a sample of --data, drawn by --seed (default: all of it)", None, least=1)

    steps: int | None = option("optimizer updates (default: as many as --epochs takes)", None, least=1)
    epochs: float | None = option("passes over the data, in place of --steps (default: 3)", None, least=0.001)
    extend: bool = option("train the run in --out further, up to more --steps or --epochs in all", False)
    seed: int = option("decides initial weights, batches and anchors", 0, least=0)
    learning_rate: float | None = option(
        "the peak learning rate (default: by the target's width, and lower with --init-from)", None, least=0
    )
    token_budget: int | None = option("tokens in a batch (default: by target and device)", None, least=8)
    anchors: int | None = option("blocks trained in a batch (default: by the token budget)", None, least=1)
    batches_per_step: int | None = option("batches in one update (default: one for each drafter rank)", None, least=1)
    max_length: int | None = option(
        "longer documents are cut (default: the token budget, or 2048 on a CPU)", None, least=4
    )
    validate_every: int | None = option("steps between validations (default: 100, or 5% of a long run)", None, least=1)

    layers: int | None = option("the drafter's layers (default: 5 on a GPU, 2 on a CPU)", None, least=1)
    block_size: int | None = option("anchor plus drafted tokens (default: 16 on a GPU, 8 on a CPU)", None, least=2)
    window: int | None = option("how far back a layer sees; 0 is the whole document (default: 2048)", None, least=0)
    full_layers: int | None = option("how many of the last layers have no window (default: 0)", None, least=0)
    causal: bool | None = option("a slot sees only the earlier slots of its block (default: yes)", None)

    architecture: Literal["dflash", "dflash2", "dspark", "lilicorr"] | None = option(
        "the others let a draft depend on the one before it; dflash2 and lilicorr need a vLLM newer than 0.26 "
        "(default: dflash, or that of --init-from)",
        None,
    )
    init_from: str | None = option(
        "start from this drafter or run: a path or a Hugging Face name", None, metavar="DRAFTER"
    )

    optimizer: Literal["muon", "adamw"] | None = option("for the matrices (default: muon)", None)
    momentum: float | None = option("Muon's, below 1 (default: 0.9)", None, least=0)
    answers: Literal["own", "foreign"] | None = option(
        "whether the target wrote the data's answers; foreign learns from its predictions on them (default: own)", None
    )
    loss: Literal["ce", "kl", "lk"] | None = option(
        "cross-entropy, or distillation from the target's own distribution "
        "(default: ce; kl for foreign answers and with --augment)",
        None,
    )
    slot_weights: Literal["dpace", "decay"] | None = option("how much each slot counts (default: dpace)", None)
    labels: Literal["recorded", "argmax"] | None = option(
        "the data's tokens, or those that the target finds likeliest (default: recorded; argmax for foreign answers)",
        None,
    )
    augment: bool | None = option(
        "after the first epoch, swap a document's repeated rare words for others; for few answers (default: no)", None
    )
    feature_scaling: bool | None = option(
        "train on features whose channels have the same size (default: yes, except with --init-from)", None
    )

    precision: Literal["fp32", "bf16", "fp8"] | None = option(
        "the drafter's precision (default: bf16 on a GPU, fp32 on a CPU)", None
    )
    target_precision: Literal["fp32", "bf16", "fp8"] | None = option(
        "the target's (default: fp8 for an FP8 checkpoint, fp32 with --precision fp32, otherwise bf16)", None
    )
    features: Literal["auto", "builtin", "vllm"] = option(
        "who computes the target's features; auto is vLLM only for a target that draftline cannot run itself", "auto"
    )
    attention: Literal["triton", "flex", "sdpa"] | None = option(
        "attention kernel (default: triton on a GPU, sdpa on a CPU)", None
    )
    eager: bool = option("the slow reference: plain PyTorch operations and no CUDA graph", False)
    gradient_checkpointing: bool | None = option(
        "recompute each layer in the backward pass (default: only if memory is short)", None
    )

    target_ranks: int | None = option(
        "processes that only run the target; 0 is colocated (default: as `plan` recommends)", None, least=0
    )
    drafter_ranks: int | None = option("processes that train the drafter (default: the other GPUs)", None, least=1)
    checkpoint_every: int | None = option("steps between checkpoints (default: every ten minutes)", None, least=1)
    max_restarts: int = option("how often to resume by itself after a rank has died", 0, least=0)
    timeout: float = option("seconds that a rank may go without progress, once it has started up", 600.0, least=1)

    tensorboard: bool = option("also write the metrics for TensorBoard, to DIR/tensorboard", False)
    wandb: bool = option("also send the metrics to Weights & Biases, which its WANDB_ variables set up", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both set the length of the run. Give one of them.")
        if self.extend and self.steps is None and self.epochs is None:
            raise InputError("--extend needs the run's new length. Give --steps or --epochs.")
        if self.momentum is not None and self.momentum >= 1:
            raise InputError(f"--momentum cannot be {self.momentum}. Give less than 1.")
        if self.answers == "foreign" and self.regenerate:
            raise InputError("--regenerate makes every answer the target's own. Leave out --answers foreign, or it.")
        if self.answers == "foreign" and self.labels == "recorded":
            raise InputError("--answers foreign learns the target's tokens, not the recorded ones. Leave --labels out.")


@dataclass(frozen=True, kw_only=True)
class PlanConfig(TrainConfig):
    """Forecast the memory, disk and hours of `train` with the same options, for each layout."""

    out: str = option("where the run would go; nothing is written", ".", metavar="DIR")
    gpus: int | None = option("how many to plan for (default: those that are here)", None, least=1)
    card: str | None = option(f"{', '.join(GPU_NAMES)} (default: measure the present one)", None, metavar="NAME")
    gpus_per_node: int = option("more GPUs than this take several nodes", 8, least=1)
    network_gbps: float = option("Gbit/s between a node and the others", 400.0, least=0.001)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.card and self.card.lower() not in GPU_NAMES:
            raise InputError(
                f"--card cannot be {self.card!r}. Choose from {', '.join(GPU_NAMES)}, or plan on that GPU."
            )
        if self.device == "cpu" and (self.card or self.gpus):
            raise InputError("--card and --gpus plan for GPUs. Leave them out, or --device cpu.")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EngineOptions, PromptOptions):
    """Decode prompts with drafters and without, in this process, in vLLM or on two servers, and compare."""

    prompts: str = option("prompts in any format that --data takes; a `source` column groups them", metavar="FILE")
    drafter: tuple[str, ...] | None = option(
        "drafters or runs: folders, GGUF files or Hugging Face names", None, metavar="DIR"
    )
    engine: Literal["builtin", "vllm"] = option("who decodes: this process, or vLLM servers that it starts", "builtin")
    block_size: tuple[int, ...] | None = option("decode with each of these (default: the drafter's own)", None, least=2)
    max_new_tokens: int = option("longest answer", 128, least=2)
    temperature: float = option("0 decodes greedily; above 0 samples", 0.0, least=0)
    seed: int = option("decides the samples", 0, least=0)
    precision: Literal["fp32", "bf16"] | None = option(
        "precision of decoding (default: bf16 on a GPU for targets over 4 GiB, otherwise fp32; "
        "with vLLM, the checkpoint's)",
        None,
    )

    server: str | None = option(
        "an OpenAI-compatible server with a drafter; its key is read from OPENAI_API_KEY", None, metavar="URL"
    )
    baseline_server: str | None = option("one that runs the same target without a drafter", None, metavar="URL")
    concurrency: tuple[int, ...] = option("measure the servers with so many requests at a time", (1, 4, 16), least=1)
    timeout: float = option("seconds that a server may take over one answer", 600.0, least=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.server) != bool(self.baseline_server):
            raise InputError("--server and --baseline-server are compared with each other. Give both.")
        if not self.drafter and not self.server:
            raise InputError("`draftline eval` needs --drafter, or else --server and --baseline-server.")
        if self.engine == "vllm" and self.server:
            raise InputError("--engine vllm starts its own servers. Leave out --server and --baseline-server, or it.")
        if self.block_size and not self.drafter:
            raise InputError("--block-size is for --drafter; a server's is set when it starts. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Options):
    """Write a drafter in an engine's format, and upload it if asked."""

    drafter: str = option("a run folder, or a drafter: a folder, a GGUF file or a Hugging Face name")
    format: Literal["z-lab", "speculators", "gguf"] = option(
        "z-lab is for vLLM and SGLang, speculators for vLLM, and gguf for llama.cpp"
    )
    out: str = option("a new folder, or a new file for gguf; nothing is overwritten", metavar="PATH")
    target: str | None = option(
        "a Hugging Face name, a folder or, for gguf, the target's GGUF file (default: the run's)", None, metavar="MODEL"
    )
    trust_remote_code: bool = option("run model code that comes with the target", False)
    push: str | None = option("also upload it, with a model card, to this Hugging Face name", None, metavar="NAME")
    public: bool = option("with --push, create a public repository and not a private one", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public and not self.push:
            raise InputError("--public is about the upload. Give --push too, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Options):
    """Run the whole job on SmolLM2-135M-Instruct, in a few minutes on a laptop."""

    out: str = option("the run folder", "runs/demo", metavar="DIR")
