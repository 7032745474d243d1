"""A pool that serves the earliest task first."""

import itertools
import queue
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any


class PriorityPool:
    """Of the calls that wait for one of `pool`'s threads, that with the lowest rank runs next."""

    def __init__(self, pool: Executor) -> None:
        self._pool, self._arrivals = pool, itertools.count()
        self._waiting: queue.PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = queue.PriorityQueue()

    def submit(self, rank: int, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._waiting.put((rank, next(self._arrivals), future, call))
        try:
            self._pool.submit(self._run_first)
        except RuntimeError as error:
            # The pool is shut down. One waiting call will have no thread, and its caller must not wait for ever.
            self._waiting.get_nowait()[2].set_exception(error)
        return future

    def _run_first(self) -> None:
        _, _, future, call = self._waiting.get_nowait()
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
