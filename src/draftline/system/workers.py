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
from typing import Any, TypeVar

from draftline.errors import InputError, RunError

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Worker:
    def __init__(self, function: bytes, environment: dict[str, str]) -> None:
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-Pc", "from draftline.system.workers import serve; serve()"],
            env={**os.environ, **environment, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the parent
        )
        self._unsent = [function]

    def call(self, item: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        messages, self._unsent = [*self._unsent, pickle.dumps(item)], []
        try:
            for message in messages:
                pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as lost:
            raise RunError(
                f"A worker process died with status {self._process.wait()} (-9 often means that memory ran out)."
            ) from lost
        if error:
            raise error
        return result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:  # closes the pipes and waits
            pass


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], environments: Sequence[dict[str, str]]
) -> Generator[Result, None, None]:
    """Results in the order of `items`, of which only a few are read ahead.

    There is at most one worker for each of `environments`, started once there is an item for it. It gets `function`
    once, so an object that is called can keep a model.
    """
    workers: list[_Worker] = []
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    pending: deque[Future[Result]] = deque()
    pickled, threads = b"", ThreadPoolExecutor(len(environments))

    def call(item: Item) -> Result:
        worker = idle.get()
        try:
            return worker.call(item)
        finally:
            idle.put(worker)

    try:
        for item in items:
            if len(workers) < len(environments):
                pickled = pickled or pickle.dumps(function)
                workers.append(_Worker(pickled, environments[len(workers)]))
                idle.put(workers[-1])
            pending.append(threads.submit(call, item))
            while pending and (len(pending) > 2 * len(environments) or pending[0].done()):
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
    """A worker's whole life."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the results
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    pickled, function = inbox.get(), None
    while True:
        item = inbox.get()
        try:
            function = function or pickle.loads(pickled)
            reply: tuple[Any, Exception | None] = function(pickle.loads(item)), None
        except (InputError, RunError) as error:
            reply = None, error
        except Exception:
            reply = None, RunError(f"A worker process failed.\n{traceback.format_exc()}")
        try:
            pickle.dump(reply, results)
            results.flush()
        except BrokenPipeError:
            os._exit(0)
