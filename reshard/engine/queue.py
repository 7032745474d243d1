"""The driver's queue: which tasks may run, and what the finished ones returned."""

import heapq
from collections.abc import Callable, Iterable

from reshard.engine.worker import Result
from reshard.plan.tasks import Plan, Task
from reshard.storage.base import Receipt


class Queue:
    """`finished` are the results of an earlier run. Executors call `tick` often, and it may raise to stop them."""

    def __init__(
        self,
        plan: Plan,
        finished: Iterable[Result],
        on_result: Callable[[Task, Result], None],
        tick: Callable[[], None],
    ) -> None:
        self.plan, self.on_result, self.tick = plan, on_result, tick
        self.receipts: dict[str, list[Receipt]] = {name: [] for name in plan.sizes}
        self.retries = 0
        self._products: dict[str, bytes] = {}
        self._open = set(range(len(plan.tasks)))
        self._ready: list[int] = []
        self._waiting = {task.id: len(task.after) for task in plan.tasks if task.after}
        self._followers: dict[int, list[int]] = {}
        for number in self._waiting:
            for earlier in plan.tasks[number].after:
                self._followers.setdefault(earlier, []).append(number)
        for result in finished:
            self._record(result)
        self._ready = sorted(number for number in self._open if not self._waiting.get(number))

    def __len__(self) -> int:
        """The tasks that have not finished."""
        return len(self._open)

    def pop(self) -> Task | None:
        while self._ready:
            if (number := heapq.heappop(self._ready)) in self._open:
                return self.plan.bound(self.plan.tasks[number], self._products)
        return None

    def put_back(self, number: int) -> None:
        self.retries += 1
        heapq.heappush(self._ready, number)

    def done(self, result: Result) -> None:
        if result.task in self._open:
            self._record(result)
            self.retries += result.retries
            self.on_result(self.plan.tasks[result.task], result)

    def _record(self, result: Result) -> None:
        self._open.discard(result.task)
        self._products |= result.products
        for part, receipt in zip(self.plan.tasks[result.task].parts, result.receipts, strict=True):
            self.receipts[part.file].append(receipt)
        for follower in self._followers.get(result.task, ()):
            self._waiting[follower] -= 1
            if not self._waiting[follower]:
                heapq.heappush(self._ready, follower)
