"""Running tasks on threads of the calling process."""

import os
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from reshard.engine.queue import Queue
from reshard.engine.worker import Assignment, Result, Worker

# Past this, threads mostly wait for the interpreter's lock.
_MOST_THREADS = 16
_LEAST_FOR_REMOTE = 8


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(remote: bool) -> int:
    return min(_MOST_THREADS, max(cpu_count(), _LEAST_FOR_REMOTE if remote else 1))


def run_on_threads(queue: Queue, assignment: Assignment, threads: int) -> None:
    worker, pool = Worker(assignment), ThreadPoolExecutor(threads, thread_name_prefix="reshard-task")
    torch_threads = None
    if queue.plan.computes:
        import torch

        torch_threads = torch.get_num_threads()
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
        if torch_threads:
            # Each thread's kernels ran single-threaded, which also became the default for the caller's new threads.
            sys.modules["torch"].set_num_threads(torch_threads)
