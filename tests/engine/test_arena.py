"""A worker admits tasks within its budget, and in order."""

import threading
import time
from contextlib import ExitStack

from reshard.containers.fetch import Fetcher
from reshard.engine.lanes import Lanes
from reshard.plan.tasks import Task


def test_a_small_task_does_not_overtake_a_large_one_that_waits_for_room():
    lanes, admitted = Lanes(1000, "cpu", Fetcher), []

    def run(memory):
        with lanes.taken_for(Task(0, 0, [], [], memory)):
            admitted.append(memory)

    with ExitStack() as running:
        running.enter_context(lanes.taken_for(Task(0, 0, [], [], 400)))
        threads = [threading.Thread(target=run, args=(memory,)) for memory in (900, 200)]
        for count, thread in enumerate(threads, 1):
            thread.start()
            while thread.is_alive() and len(lanes._waiting) < count:
                time.sleep(0.001)
        assert admitted == []
    for thread in threads:
        thread.join()
    assert admitted == [900, 200]
