"""The feature source that asks copies of vLLM, several batches ahead of the drafter.

Each batch in flight has a buffer on the host, and each of its documents a request, whose thread reads the engine's file
into the document's rows and removes it. vLLM never pushes back, so the number of buffers is what bounds the memory: a
batch is asked for only when one is free.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.engine.vllm_process import EngineFailed
from draftline.target.exported.preflight import check_excerpts, list_excerpts
from draftline.target.exported.reader import ExportReader
from draftline.target.request import LoadRequest

_MAX_REQUESTS = 256  # at a time; each has a thread, and a socket or a file
_BYTES_IN_FLIGHT = 2 << 30  # for each rank, unless that is less than the next line's batches
_MIN_BATCHES_IN_FLIGHT = 2  # so that the engine has work while a batch is copied out
_MAX_BATCHES_IN_FLIGHT = 16
_ROWS_PER_COPY = 2048  # bounds the temporary tensors on the device
_POLL_SECONDS = 0.25

_Requests = dict[Future[Any], ExportReader]  # each with the copy that it went to


class _BatchInFlight(NamedTuple):
    checksum: int
    buffer: Tensor  # [token budget, exported layers, hidden]
    requests: _Requests


def exported_layers(taps: Sequence[int]) -> tuple[int, ...]:
    """vLLM exports a layer once, and in ascending order. A teacher's layer may be one of the drafter's too."""
    return tuple(sorted(set(taps)))


def count_batches_in_flight(batch_bytes: int, max_bytes: int) -> int:
    """How many batches a rank asks for at a time, if its files may take `max_bytes`."""
    wanted = max(_MIN_BATCHES_IN_FLIGHT, _BYTES_IN_FLIGHT // batch_bytes)
    return min(wanted, _MAX_BATCHES_IN_FLIGHT, max_bytes // batch_bytes)


class EngineTarget:
    """A `FeatureSource` on running engines. Call `check`, then `ask_ahead`, and `close` at the end."""

    def __init__(
        self, readers: Sequence[ExportReader], request: LoadRequest, timeout: float, on_waiting: Callable[[], None]
    ) -> None:
        """An engine has stalled after `timeout` seconds without a reply. Until then, `on_waiting` is called often."""
        self._request = request
        self._timeout = timeout
        self._on_waiting = on_waiting
        self._tokens_sent = dict.fromkeys(readers, 0)
        self._layers = exported_layers(request.taps)
        self._columns = torch.tensor([self._layers.index(tap) for tap in request.taps], device=request.device)
        self._engine_dtype = request.dtype
        self._threads = ThreadPoolExecutor(_MAX_REQUESTS, thread_name_prefix="features")
        self._upcoming: Iterator[Batch] = iter(())
        self._in_flight: deque[_BatchInFlight] = deque()

    def check(self) -> None:
        """Run the preflight, with the probe's documents dealt out to the copies."""
        requests: _Requests = {}
        for tokens in list_excerpts(self._request.probe):
            reader = self._least_used(len(tokens))
            requests[self._threads.submit(reader.read_excerpt, tokens)] = reader
        self._wait_for(requests)
        excerpts = [future.result() for future in requests]
        check_excerpts(self._request, self._layers, excerpts)
        self._engine_dtype = excerpts[0].hidden_states.dtype  # --engine-args may have changed it

    def ask_ahead(self, upcoming: Iterator[Batch], token_budget: int, num_batches: int) -> None:
        """Keep `num_batches` of `upcoming` in flight. `write_features` must then get the same batches, in order."""
        self._upcoming = upcoming
        shape = (num_batches, token_budget, len(self._layers), self._request.source.text.hidden_size)
        buffers = torch.empty(shape, dtype=self._engine_dtype, pin_memory=self._request.device.type == "cuda")
        for buffer in buffers:
            self._ask_for_next(buffer)

    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""
        checksum, buffer, requests = self._in_flight.popleft()
        assert checksum == batch.checksum(), "batches must come in the order that `ask_ahead` was given"
        self._wait_for(requests)

        out[batch.num_tokens :] = 0
        for start in range(0, batch.num_tokens, _ROWS_PER_COPY):
            rows = slice(start, min(start + _ROWS_PER_COPY, batch.num_tokens))
            exported = buffer[rows].to(out.device, non_blocking=True)
            out[rows] = exported.index_select(1, self._columns).flatten(1)
        # The extremes carry any NaN or infinity. Reading them also waits for the copies, which frees the buffer.
        if not torch.stack(out.aminmax()).isfinite().all():
            raise EngineFailed(
                "vLLM returned hidden states that are infinite or not a number. Check the target's files, and that "
                "--engine-args do not run it in float16."
            )
        self._ask_for_next(buffer)

    def close(self) -> None:
        """Send no more requests. Those under way are left to finish, or to end with their engine."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._in_flight.clear()

    def _ask_for_next(self, buffer: Tensor) -> None:
        batch = next(self._upcoming, None)
        if batch is None:
            return
        requests: _Requests = {}
        for start, end in batch.extents():
            reader = self._least_used(end - start)
            requests[self._threads.submit(reader.read_into, batch.tokens[start:end], buffer[start:end])] = reader
        self._in_flight.append(_BatchInFlight(batch.checksum(), buffer, requests))

    def _least_used(self, num_tokens: int) -> ExportReader:
        """Choose the copy for a document of `num_tokens`."""
        reader = min(self._tokens_sent, key=self._tokens_sent.__getitem__)
        self._tokens_sent[reader] += num_tokens
        return reader

    def _wait_for(self, requests: _Requests) -> None:
        """Wait until all have finished, and raise the first failure."""
        pending: Collection[Future[Any]] = requests.keys()
        silent_seconds = 0.0  # counted in polls, so that a suspension of this process does not count
        while pending:
            finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            self._on_waiting()
            if finished:
                silent_seconds = 0.0
            else:
                silent_seconds += _POLL_SECONDS
            if silent_seconds > self._timeout:
                endpoint = requests[next(iter(pending))].endpoint
                raise endpoint.failure(f"exported nothing for {self._timeout:g} s (--timeout allows more)")
