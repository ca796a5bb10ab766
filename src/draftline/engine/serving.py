"""The commands that serve an exported drafter."""

import json
import shlex
from pathlib import Path


def serve_commands(target: str, drafter: Path, block_size: int) -> dict[str, str]:
    """vLLM and llama.cpp count the drafted tokens; SGLang counts the whole block."""
    speculative = json.dumps({"method": "dflash", "model": str(drafter), "num_speculative_tokens": block_size - 1})
    model, draft = shlex.quote(target), shlex.quote(str(drafter))
    folder = model if Path(target).is_dir() else f'"$(hf download --quiet {model})"'
    return {
        "vLLM": f"vllm serve {model} --speculative-config {shlex.quote(speculative)}",
        "SGLang": (
            f"python -m sglang.launch_server --model-path {model} --speculative-algorithm DFLASH "
            f"--speculative-draft-model-path {draft} --speculative-num-draft-tokens {block_size}"
        ),
        "llama.cpp": (
            f"python convert_hf_to_gguf.py {folder} --outtype bf16 --outfile target.gguf\n"
            f"python convert_hf_to_gguf.py {draft} --target-model-dir {folder} --outtype bf16 --outfile draft.gguf\n"
            f"llama-server -m target.gguf -md draft.gguf --spec-type draft-dflash --spec-draft-n-max {block_size - 1}"
        ),
    }
