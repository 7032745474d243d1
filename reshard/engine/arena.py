"""A worker's memory: one lane of buffers for each running task, within the budget."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.plan.tasks import Task
from reshard.tensors.evaluate import Context


class Lane:
    """Later tasks reuse its buffers, since faulting fresh pages in costs more than a copy."""

    def __init__(self, fetcher: Fetcher, device: str, memory: int) -> None:
        self.fetcher = fetcher
        self.context = Context(self.fetcher, device)
        self.memory, self.stage = memory, 0
        self.buffer = np.empty(memory, np.uint8)

    def empty_cache(self) -> None:
        self.buffer = np.empty(self.memory, np.uint8)
        self.fetcher.empty_cache()
        self.context.empty_cache()

    def begin(self, task: Task) -> None:
        if task.stage != self.stage:
            self.empty_cache()
        self.stage, self.fetcher.prepared, self.fetcher.nbytes_read = task.stage, task.inputs, 0


class Lanes:
    """Admits tasks in the order of their arrival. Small ones would otherwise keep a large one waiting to the end."""

    def __init__(self, budget: int, device: str, new_fetcher: Callable[[], Fetcher]) -> None:
        self.budget, self.device, self.new_fetcher = budget, device, new_fetcher
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._idle: list[Lane] = []
        self._memory = 0

    def _find(self, memory: int) -> Lane | None:
        """A lane of this size, if the budget has room. Idle lanes keep their buffers until that room is needed."""
        self._idle.sort(key=lambda lane: lane.memory)
        if lane := next((lane for lane in self._idle if lane.memory >= memory), None):
            self._idle.remove(lane)
            return lane
        busy = self._memory - sum(lane.memory for lane in self._idle)
        if busy and busy + memory > self.budget:
            return None
        while self._idle:
            self._memory -= self._idle.pop(0).memory
            if self._memory + memory <= self.budget:
                break
        # A little to spare lets the lane serve the next task too, which is seldom of just the same size.
        lane = Lane(self.new_fetcher(), self.device, max(memory, min(memory * 5 // 4, self.budget - self._memory)))
        self._memory += lane.memory
        return lane

    def _admit(self, memory: int) -> Lane:
        with self._changed:
            self._waiting.append(ticket := object())
            try:
                while self._waiting[0] is not ticket or (lane := self._find(memory)) is None:
                    self._changed.wait()
                return lane
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()

    @contextmanager
    def taken_for(self, task: Task) -> Iterator[Lane]:
        lane, reusable = self._admit(task.memory), False
        try:
            lane.begin(task)
            yield lane
            reusable = True  # After a failure, requests may still be using its buffers.
        finally:
            lane.fetcher.release()
            lane.context.forget_tiles()
            with self._changed:
                self._idle += [lane] if reusable else []
                self._memory -= 0 if reusable else lane.memory
                self._changed.notify_all()
