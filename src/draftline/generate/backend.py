"""The answer backend: who writes the target's answers. To add one, implement the protocol and choose it below."""

from collections.abc import Generator, Iterable
from typing import Protocol

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.generate.dialogue import Assignment, Dialogue
from draftline.generate.local import LocalBackend
from draftline.generate.server import ServerBackend
from draftline.generate.vllm import VllmBackend
from draftline.target.source import Source


class AnswerBackend(Protocol):
    """Takes dialogues to their ends. Making one is cheap: nothing is loaded or started before a dialogue needs it."""

    @property
    def runs_on_cpu(self) -> bool:
        """Whether answers get a CPU's shorter default length."""

    @property
    def reads_weights(self) -> bool:
        """Whether it runs the very weights that `--target` names.

        All backends that do share one job digest, so one may finish a file that another began.
        """

    def answer(self, dialogues: Iterable[Dialogue], assignment: Assignment) -> Generator[Dialogue, None, None]:
        """Yield each dialogue once, in any order, finished or with its `fault` set.

        `dialogues` must be read only in the calling thread. Closing the generator frees all that the backend holds.
        """


def choose_backend(config: RegenerateConfig, source: Source, chat: Chat) -> AnswerBackend:
    """The backend that the options ask for."""
    if config.server:
        return ServerBackend(config, chat, source)
    if config.engine == "vllm":
        return VllmBackend(config, source, chat)
    builtin = LocalBackend(config, source, chat)
    if config.engine == "builtin" or builtin.runs_on_cpu:
        return builtin
    return VllmBackend(config, source, chat, fallback=builtin)
