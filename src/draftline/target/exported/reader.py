"""Ask vLLM for one document's hidden states, and read the file that it writes.

The reply usually comes before the file exists. The writer holds an exclusive lock on PATH.lock until it has finished or
failed, and never removes either file. A request is never cancelled, since that can crash the engine.
"""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftline.engine.client import LoopbackClient, Rejected, Unavailable
from draftline.engine.protocol import completion_request
from draftline.engine.vllm_process import EngineFailed, VllmEndpoint
from draftline.errors import InputError
from draftline.target.shards import StoredTensor, read_headers

_ATTEMPTS = 3  # for a request that fails while its engine is healthy
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Excerpt(NamedTuple):
    """What the preflight gets for a short document of T tokens."""

    hidden_states: Tensor  # [T, exported layers, hidden], in the engine's dtype
    log_probabilities: Tensor  # [T - 1], which the engine gives to each token after the first


class _Lost(Exception):
    """A request brought no hidden states, but another attempt may."""


class ExportReader:
    """A client of one copy of vLLM, which many threads may share. Its failures are `EngineFailed`."""

    def __init__(self, endpoint: VllmEndpoint, folder: Path, row_shape: tuple[int, int], model: str | None) -> None:
        """`row_shape` is (exported layers, hidden). `model` is the name to ask for, if it is not the base."""
        self.endpoint = endpoint
        self._folder = folder
        self._row_shape = row_shape
        self._model = model
        self._client = LoopbackClient(endpoint.url, endpoint.key)

    def read_into(self, tokens: np.ndarray, out: Tensor) -> None:
        """Fill `out` [tokens, exported layers, hidden], which is contiguous and on the host."""
        with self._exported(tokens) as (_, stored):
            if _DTYPES[stored.dtype] != out.dtype:
                raise self._bad_reply(f"hidden states in {stored.dtype}, after others in {out.dtype}")
            # Straight from the file's pages to `out`, without the GIL.
            with stored.shard.open("rb") as file:
                file.seek(stored.start)
                file.readinto(out.view(torch.uint8).numpy().data)

    def read_excerpt(self, tokens: np.ndarray) -> Excerpt:
        with self._exported(tokens, prompt_logprobs=0) as (reply, stored):
            hidden_states = stored.read().clone()
        try:
            entries = reply["choices"][0]["prompt_logprobs"][1:]
            values = [entry[str(token)]["logprob"] for entry, token in zip(entries, tokens[1:], strict=True)]
            return Excerpt(hidden_states, torch.tensor(values))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise self._bad_reply("no log-probabilities for the prompt") from error

    @contextmanager
    def _exported(self, tokens: np.ndarray, **options: Any) -> Iterator[tuple[dict[str, Any], StoredTensor]]:
        """The reply, and the checked entry of its hidden states. The file is removed after the block."""
        body = completion_request(
            tokens.tolist(), max_tokens=1, temperature=0.0, seed=0, stop_tokens=(), model=self._model
        )
        body.update(options)
        reply, tensors = self._request_with_retries(body)
        try:
            yield reply, self._check(tokens, tensors)
        finally:
            _path_in(reply).unlink(missing_ok=True)

    def _request_with_retries(self, body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        problem = ""
        for _ in range(_ATTEMPTS):
            try:
                return self._request(body)
            except Rejected as error:
                raise self._bad_reply(f"a refusal of a document ({error})") from error
            except (Unavailable, _Lost) as error:
                problem = str(error)
            if not self.endpoint.is_healthy():
                raise self.endpoint.death("died while computing features")
        raise self.endpoint.failure(f"failed {_ATTEMPTS} times to export a document ({problem})")

    def _request(self, body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        """Send the request once, wait for its file, and return the reply and the file's header."""
        content = self._client.send("/v1/completions", body)
        try:
            reply = json.loads(content)
            path = _path_in(reply)
        except (LookupError, TypeError, ValueError) as error:
            raise _Lost("the reply names no file") from error
        if path.parent != self._folder:  # we are about to delete it
            raise self._bad_reply(f"the file {path}, which is not in {self._folder}")

        lock_path = path.with_name(f"{path.name}.lock")
        try:
            with lock_path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
            return reply, read_headers([path])
        except (OSError, InputError) as error:
            path.unlink(missing_ok=True)
            raise _Lost(f"its file is missing or cut short; check that {self._folder.parent} has room") from error
        finally:
            lock_path.unlink(missing_ok=True)

    def _check(self, tokens: np.ndarray, tensors: dict[str, StoredTensor]) -> StoredTensor:
        """Return the entry of the hidden states, if they are those of `tokens`."""
        if "token_ids" not in tensors or "hidden_states" not in tensors:
            raise self._bad_reply(f"a file that holds {', '.join(tensors)}")
        if not np.array_equal(tensors["token_ids"].read().numpy(), tokens):
            raise self._bad_reply("the hidden states of other tokens than it was sent")
        stored = tensors["hidden_states"]
        shape = (len(tokens), *self._row_shape)
        if stored.shape != shape or stored.dtype not in _DTYPES:
            raise self._bad_reply(f"{stored.dtype} hidden states of shape {stored.shape}, where {shape} was expected")
        return stored

    def _bad_reply(self, what: str) -> EngineFailed:
        return EngineFailed(
            f"vLLM returned {what}. Check --engine-args and its version. Its log is {self.endpoint.log_path}."
        )


def _path_in(reply: dict[str, Any]) -> Path:
    return Path(reply["kv_transfer_params"]["hidden_states_path"])
