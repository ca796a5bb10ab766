"""The formats that `export` writes, and the one place that chooses among them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from draftline.drafter.model import Drafter
from draftline.drafter.spec import DrafterSpec
from draftline.engine.families import ENGINES, LLAMA_CPP, VLLM
from draftline.formats import gguf_drafter, speculators, zlab
from draftline.formats.engines import differences


class Format(NamedTuple):
    """How a drafter is written in one format, and who reads that."""

    write: Callable[[Drafter, Any, Path], None]  # the second argument is the target: a `Source`, a `GgufFile` or None
    engines: tuple[str, ...]
    obstacles: Callable[[DrafterSpec], list[str]]  # the settings for which an export is refused
    needs_target: bool = True
    is_gguf: bool = False  # one file, whose target may be such a file too; otherwise a folder
    public_versions: Callable[[Path], dict[str, bytes]] = lambda path: {}  # of the files that name local paths


def _write_zlab(drafter: Drafter, target: None, folder: Path) -> None:
    zlab.export(drafter, folder)


def _speculators_obstacles(spec: DrafterSpec) -> list[str]:
    return speculators.obstacles(spec) + differences(spec, VLLM)


FORMATS = {
    # It holds every drafter that we read. An engine that would compute one differently just gets no command.
    "z-lab": Format(_write_zlab, ENGINES, obstacles=lambda spec: [], needs_target=False),
    "speculators": Format(
        speculators.export, (VLLM,), _speculators_obstacles, public_versions=speculators.public_versions
    ),
    "gguf": Format(gguf_drafter.export, (LLAMA_CPP,), lambda spec: differences(spec, LLAMA_CPP), is_gguf=True),
}
