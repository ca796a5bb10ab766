"""The job digest, which says what a file of answers belongs to. A file is resumed only by a job with its digest.

Digests are stored in rows and in file names, so the values that go into them are spelt out here, and must not change.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from draftline.config import RegenerateConfig
from draftline.data.chat.tokens import Chat
from draftline.data.read.inputs import digest_files
from draftline.system.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate_adapter
from draftline.target.adapter import Adapter
from draftline.target.fingerprint import fingerprint, format_1_fingerprint
from draftline.target.source import Source


class JobDigests:
    """The digests of one job: its data, target, template and options."""

    def __init__(
        self,
        config: RegenerateConfig,
        source: Source,
        chat: Chat,
        files: list[Path],
        max_length: int | None,
        *,
        keeps_answers: bool,
        reads_weights: bool,
    ) -> None:
        self._config = config
        self._max_length = max_length
        self._keeps_answers = keeps_answers
        self._chat = chat.digest()
        self._data = digest_files(files)
        if reads_weights:
            self._target = fingerprint(source)
            self._format_1_target = format_1_fingerprint(source)
        else:
            # A server's weights cannot be seen, so the target's name has to do. Each row names the server's model.
            self._target = source.folder.resolve().name
            if source.adapter is not None:
                self._target += f"-{_digest_adapter(source.adapter)}"
            self._format_1_target = self._target

    def current(self, max_new_tokens: int) -> str:
        """The digest that new rows get. `max_new_tokens` is the limit in force, whether given or a default."""
        return self._digest(self._target, max_new_tokens, float(self._config.temperature))

    def format_1(self) -> str:
        """The digest that the first release gave: a weaker fingerprint, and the options only as they were given."""
        return self._digest(self._format_1_target, self._config.max_new_tokens, self._config.temperature)

    def _digest(self, target: str, max_new_tokens: int | None, temperature: float) -> str:
        config = self._config
        ignores_answers = not self._keeps_answers
        columns = [config.prompt_column, config.answer_column, ignores_answers]
        settings = [max_new_tokens, self._max_length, temperature, config.seed, self._keeps_answers]
        job: list[Any] = [target, self._chat, self._data, columns, settings]
        return hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]


def _digest_adapter(adapter: Adapter) -> str:
    """An adapter goes by its files, since many folders have names like "checkpoint-500"."""
    folder = locate_adapter(adapter.name, weights=True)
    files = [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]
    return str(digest_files([path for path in files if path.is_file()]))
