import functools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

from reshard.engine.priority import PriorityPool


def test_the_lowest_rank_runs_first_and_equals_keep_their_order():
    busy, ran = threading.Event(), []
    with ThreadPoolExecutor(1) as threads:
        threads.submit(busy.wait, 10)
        pool = PriorityPool(threads)
        for rank, name in [(2, "d"), (1, "b"), (0, "a"), (1, "c")]:
            pool.submit(rank, functools.partial(ran.append, name))
        busy.set()
    assert ran == list("abcd")


def test_a_call_after_the_shutdown_leaves_no_caller_waiting():
    busy, threads = threading.Event(), ThreadPoolExecutor(1)
    threads.submit(busy.wait, 10)
    pool = PriorityPool(threads)
    before = pool.submit(1, int)
    threads.shutdown(wait=False)
    after = pool.submit(0, int)
    busy.set()
    assert not wait([before, after], timeout=10).not_done
    assert isinstance(after.exception(), RuntimeError)
