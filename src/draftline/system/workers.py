"""Run one function in several fresh processes.

`multiprocessing` will not do: forking is unsafe with threads or CUDA, and spawning runs the caller's script again.
A worker exits as soon as its standard input closes, which the kernel sees to however the parent dies.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from draftline.errors import InputError, RunError
from draftline.system.processes import python_path

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Reply(NamedTuple):
    """What a worker sends back for one item."""

    result: Any = None
    error: Exception | None = None


class _Worker:
    """The parent's handle on one worker process."""

    def __init__(self, pickled_function: bytes, environment: dict[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-Pc", "from draftline.system.workers import serve; serve()"],
            env={**os.environ, **environment, "PYTHONPATH": python_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the parent
        )
        # The function goes out with the first item, so that starting a worker never waits for it to read.
        self._unsent = [pickled_function]

    def call(self, item: Any) -> Any:
        """Have the worker apply the function to `item`. Returns its result or raises its error."""
        assert self._process.stdin and self._process.stdout
        messages = [*self._unsent, pickle.dumps(item)]
        self._unsent = []
        try:
            for message in messages:
                pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            reply: _Reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            raise RunError(
                f"A worker process died with status {status} (-9 often means that memory ran out)."
            ) from error
        if reply.error:
            raise reply.error
        return reply.result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Close the pipes and wait for the process."""
        with suppress(BrokenPipeError), self._process:
            pass


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], environments: Sequence[dict[str, str]]
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items`, in order. Only a few items are read ahead.

    There is at most one worker for each of `environments`, started once there is an item for it. It gets `function`
    once, so an object that is called can keep a model.
    """
    max_workers = len(environments)
    max_pending = 2 * max_workers
    workers: list[_Worker] = []
    idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    pending: deque[Future[Result]] = deque()
    pickled_function = b""
    threads = ThreadPoolExecutor(max_workers)

    def call_idle_worker(item: Item) -> Result:
        worker = idle_workers.get()
        try:
            return worker.call(item)
        finally:
            idle_workers.put(worker)

    try:
        for item in items:
            if not workers:
                pickled_function = pickle.dumps(function)
            if len(workers) < max_workers:
                worker = _Worker(pickled_function, environments[len(workers)])
                workers.append(worker)
                idle_workers.put(worker)
            pending.append(threads.submit(call_idle_worker, item))
            while pending and (len(pending) > max_pending or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in workers:
            worker.kill()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


def serve() -> None:
    """Run a worker process: read the function, then answer one item after another."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_until_closed, args=(inbox,), daemon=True).start()

    pickled_function = inbox.get()
    function = None
    while True:
        pickled_item = inbox.get()
        try:
            if function is None:  # loaded in here, so that the parent hears of a failure to load it
                function = pickle.loads(pickled_function)
            reply = _Reply(result=function(pickle.loads(pickled_item)))
        except (InputError, RunError) as error:
            reply = _Reply(error=error)
        except Exception:
            reply = _Reply(error=RunError(f"A worker process failed.\n{traceback.format_exc()}"))
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)


def _read_until_closed(inbox: queue.SimpleQueue[bytes]) -> None:
    """Queue the parent's messages. When its pipe closes, end the process, even in the middle of an item."""
    try:
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)
