"""Keep a number of slow calls, such as requests to a server, under way at once."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_unordered(function: Callable[[Item], Result], items: Iterable[Item], concurrency: int) -> Iterator[Result]:
    """Yield each call's result as it finishes, with at most `concurrency` under way. A call's error is raised here.

    The standard pools will not do. `ThreadPoolExecutor` makes Ctrl-C wait for a stalled request, and `ThreadPool`
    reads all of `items` at once, in a thread of its own.
    """
    finished: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()

    def call(item: Item) -> None:
        try:
            finished.put(function(item))
        except Exception as error:
            finished.put(error)

    def next_result() -> Result:
        outcome = finished.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    num_running = 0
    for item in items:
        threading.Thread(target=call, args=(item,), daemon=True).start()
        num_running += 1
        if num_running == concurrency:
            yield next_result()
            num_running -= 1
    for _ in range(num_running):
        yield next_result()
