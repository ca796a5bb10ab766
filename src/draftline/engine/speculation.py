"""The ways in which vLLM can draft, as values of --speculative-config, and which of its versions has which."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from draftline.errors import InputError

OLDEST_VLLM = (0, 26)

# n-gram drafting, in vLLM and in our own figures: the drafts, and the lengths of the ending that is looked up.
NGRAM_DRAFTS = 4
NGRAM_MIN_LOOKUP = 2
NGRAM_MAX_LOOKUP = 4

# The drafter architectures that the oldest vLLM has, each as a method of that name. Later ones are served as "dflash".
_OLDEST_ARCHITECTURES = ("dflash", "dspark")
_FIRST_WITH_NGRAM_ON_GPU = (0, 35)  # before it, "ngram" runs on the CPU and turns asynchronous scheduling off
_MTP_DRAFTS = 3
_VERSION_SECONDS = 300  # vLLM imports most of itself before it answers


class Speculation(NamedTuple):
    """How a server drafts."""

    method: str  # vLLM's name for it, or "none"
    num_drafts: int
    drafter: str | None = None  # a Hugging Face name or a folder

    def arguments(self) -> list[str]:
        """The flags for `vllm serve`."""
        if not self.num_drafts:
            return []
        config: dict[str, Any] = {"method": self.method}
        if self.drafter:
            config["model"] = self.drafter
        config["num_speculative_tokens"] = self.num_drafts
        if self.is_ngram:
            config.update(prompt_lookup_min=NGRAM_MIN_LOOKUP, prompt_lookup_max=NGRAM_MAX_LOOKUP)
        return ["--speculative-config", json.dumps(config)]

    @property
    def is_ngram(self) -> bool:
        return self.method.startswith("ngram")

    @property
    def label(self) -> str:
        """Its name in tables and messages."""
        if self.drafter:
            return f"{self.drafter}, {self.num_drafts} drafts"
        if self.is_ngram:
            return "n-gram"
        if self.method == "mtp":
            return "MTP head"
        return "no drafter"


NO_SPECULATION = Speculation("none", 0)
MTP = Speculation("mtp", _MTP_DRAFTS)


def with_drafter(drafter: str, architecture: str, num_drafts: int) -> Speculation:
    """Drafting by a drafter. `architecture` is a value of --architecture."""
    if is_in_oldest_vllm(architecture):
        return Speculation(architecture, num_drafts, drafter)
    return Speculation("dflash", num_drafts, drafter)


def is_in_oldest_vllm(architecture: str) -> bool:
    return architecture in _OLDEST_ARCHITECTURES


def gpu_ngram(version: str) -> Speculation:
    """Drafting by looking the last tokens up in the text so far, on the GPU, in this version of vLLM."""
    if parse_version(version) >= _FIRST_WITH_NGRAM_ON_GPU:
        return Speculation("ngram", NGRAM_DRAFTS)
    return Speculation("ngram_gpu", NGRAM_DRAFTS)


def parse_version(text: str) -> tuple[int, int]:
    """The major and minor number of a version. A build without them counts as the oldest that we support."""
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        return OLDEST_VLLM
    return int(match[1]), int(match[2])


def ask_version(executable: Path) -> str:
    """Run `vllm --version`, which takes seconds where a server takes a minute."""
    try:
        command = [str(executable), "--version"]
        output = subprocess.run(command, capture_output=True, text=True, timeout=_VERSION_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(f"{executable} does not run ({error}). Install it again, or check --vllm.") from error
    return output.strip().rpartition("\n")[2]  # log lines may come first
