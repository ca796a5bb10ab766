"""The answer backend: who writes the target's answers. To add one, implement the protocol and choose it below."""

from collections.abc import Generator, Iterable
from typing import Protocol

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.generate.dialogue import Dialogue, Limits, ServerModel
from draftline.generate.local import LocalBackend
from draftline.generate.server import ServerBackend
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

    def answer(
        self, dialogues: Iterable[Dialogue], limits: Limits, earlier_model: ServerModel | None
    ) -> Generator[Dialogue, None, None]:
        """Yield each dialogue once, in any order, finished or with its `fault` set.

        `earlier_model` wrote the file's answers so far, if its rows say so. `dialogues` must be read only in the
        calling thread. Closing the generator frees all that the backend holds.
        """


def choose_backend(config: RegenerateConfig, source: Source, chat: Chat) -> AnswerBackend:
    """The backend that the options ask for."""
    if config.server:
        return ServerBackend(config, chat)
    return LocalBackend(config, source, chat)
