"""Running tasks on threads of the calling process."""

import os
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext

from reshard.collector import collector_paused
from reshard.engine.queue import Queue
from reshard.engine.worker import Assignment, Result, Worker

# Past this, threads mostly wait for the interpreter's lock.
_MOST_THREADS = 16
_LEAST_FOR_REMOTE = 8


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(remote: bool) -> int:
    return min(_MOST_THREADS, max(cpu_count(), _LEAST_FOR_REMOTE if remote else 1))


@contextmanager
def torch_threads_kept() -> Iterator[None]:
    """Our threads run torch single-threaded, which would also become the default for the caller's new threads."""
    with collector_paused():
        import torch

    count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(count)


def run_on_threads(queue: Queue, assignment: Assignment, threads: int) -> None:
    with torch_threads_kept() if queue.plan.computes else nullcontext():
        _run(queue, assignment, threads)


def _run(queue: Queue, assignment: Assignment, threads: int) -> None:
    worker, pool = Worker(assignment), ThreadPoolExecutor(threads, thread_name_prefix="reshard-task")
    running: set[Future[Result]] = set()
    try:
        while queue:
            while len(running) < 2 * threads and (task := queue.pop()):
                running.add(pool.submit(worker.run, task))
            finished, running = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
            for future in finished:
                queue.done(future.result())
            queue.tick()
    finally:
        worker.stop()
        pool.shutdown(cancel_futures=True)
