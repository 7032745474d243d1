"""A worker's memory is lent within its budget, in order, and never twice."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from reshard.engine.arena import Arena
from reshard.units import KIB, MIB


def test_a_small_task_does_not_overtake_a_large_one_that_waits_for_room():
    arena, admitted = Arena(10 * KIB), []

    def run(nbytes):
        with arena.lending([nbytes], 0):
            admitted.append(nbytes)

    with arena.lending([4 * KIB], 0):
        threads = [threading.Thread(target=run, args=(nbytes,)) for nbytes in (9 * KIB, 2 * KIB)]
        for count, thread in enumerate(threads, 1):
            thread.start()
            while thread.is_alive() and len(arena._waiting) < count:
                time.sleep(0.001)
        assert admitted == []
    for thread in threads:
        thread.join()
    assert admitted == [9 * KIB, 2 * KIB]


def test_borrowers_never_share_a_byte_or_exceed_the_budget():
    arena, held = Arena(256 * KIB), {}

    def run(seed):
        chance = random.Random(seed)
        sizes, besides = [chance.choice([0, 1, 100, 5000, 30_000]) for _ in range(4)], chance.choice([0, 100_000])
        with arena.lending(sizes, besides) as blocks:
            assert [len(block.data) for block in blocks] == sizes
            for number, block in enumerate(blocks):
                block.data[:] = seed % 251
                held[seed, number] = len(block.data) + block.besides
            assert sum(held.copy().values()) <= arena.budget
            for number, block in enumerate(blocks):
                arena.empty_cache() if chance.random() < 0.2 else time.sleep(0)
                assert (block.data == seed % 251).all()
                del held[seed, number]
                arena.give_back(block)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(1000)))


def test_a_failed_tasks_late_write_reaches_no_other_task():
    arena = Arena(MIB)
    with pytest.raises(OSError), arena.lending([KIB], 0) as [failed]:
        raise OSError
    with arena.lending([KIB], 0) as [block]:
        assert not np.shares_memory(block.data, failed.data)


@pytest.mark.parametrize("by", ["the stage's end", "a task that allocates on its own"])
def test_idle_pages_go_back_to_the_system(by):
    arena, process = Arena(128 * MIB), psutil.Process()
    with arena.lending([128 * MIB], 0) as [block]:
        block.data[:] = 1
    before = process.memory_info().rss
    with arena.lending([KIB], 0 if by == "the stage's end" else 120 * MIB):
        if by == "the stage's end":
            arena.empty_cache()
        assert before - process.memory_info().rss > 100 * MIB
