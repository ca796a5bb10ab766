"""The shell commands that serve an exported drafter."""

import json
import shlex
from pathlib import Path


def serve_commands(target: str, drafter: Path, block_size: int) -> dict[str, str]:
    """Each engine's command, by the engine's name."""
    num_draft_tokens = block_size - 1
    return {
        "vLLM": _vllm_command(target, drafter, num_draft_tokens),
        "SGLang": _sglang_command(target, drafter, block_size),
        "llama.cpp": _llama_cpp_commands(target, drafter, num_draft_tokens),
    }


def _vllm_command(target: str, drafter: Path, num_draft_tokens: int) -> str:
    speculative_config = {"method": "dflash", "model": str(drafter), "num_speculative_tokens": num_draft_tokens}
    return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(speculative_config)])


def _sglang_command(target: str, drafter: Path, block_size: int) -> str:
    """SGLang counts the whole block, where the other engines count only the drafted tokens."""
    return (
        f"python -m sglang.launch_server --model-path {shlex.quote(target)} --speculative-algorithm DFLASH "
        f"--speculative-draft-model-path {shlex.quote(str(drafter))} --speculative-num-draft-tokens {block_size}"
    )


def _llama_cpp_commands(target: str, drafter: Path, num_draft_tokens: int) -> str:
    """Convert both models to GGUF, then serve them. The converter reads only local folders."""
    target_folder = shlex.quote(target)
    if not Path(target).is_dir():
        target_folder = f'"$(hf download --quiet {target_folder})"'
    drafter_folder = shlex.quote(str(drafter))
    convert = "python convert_hf_to_gguf.py"
    return (
        f"{convert} {target_folder} --outtype bf16 --outfile target.gguf\n"
        f"{convert} {drafter_folder} --target-model-dir {target_folder} --outtype bf16 --outfile draft.gguf\n"
        f"llama-server -m target.gguf -md draft.gguf --spec-type draft-dflash --spec-draft-n-max {num_draft_tokens}"
    )
