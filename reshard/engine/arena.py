"""A worker's memory. Tasks borrow blocks of one mapping, since faulting fresh pages in costs more than a copy."""

import mmap
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from reshard.tensors.sources import Array
from reshard.units import ALIGNMENT, ceil_div


@dataclass(eq=False)
class Block:
    start: int
    stop: int
    data: Array
    # What its borrower may allocate on its own while it holds the block.
    besides: int = 0


class Arena:
    """Lends in the order of asking: small tasks would otherwise keep a large one waiting to the job's end.

    The lowest free addresses go first, so no more pages are touched than the tasks in flight need.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._lent: set[Block] = set()
        self._map_afresh(budget)

    def _map_afresh(self, nbytes: int) -> None:
        try:
            self._map = mmap.mmap(-1, max(1, nbytes), mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error
        with suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        # No page past this has been touched.
        self._reach = 0

    def _gaps(self) -> list[list[int]]:
        """The free ranges. The last has no end."""
        edges = [0, *sorted(edge for block in self._lent for edge in (block.start, block.stop)), 1 << 62]
        return [[start, stop] for start, stop in zip(edges[::2], edges[1::2]) if start < stop]

    def _discard(self, start: int, stop: int) -> None:
        start, stop = ceil_div(start, mmap.PAGESIZE) * mmap.PAGESIZE, min(stop, len(self._map))
        if (nbytes := (stop - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            self._map.madvise(mmap.MADV_DONTNEED, start, nbytes)

    def _place(self, sizes: Sequence[int], besides: int) -> list[Block] | None:
        """Blocks of these sizes, if the budget has room or nothing is lent."""
        gaps, places = self._gaps(), []
        for size in sizes:
            aligned = ceil_div(size, ALIGNMENT) * ALIGNMENT
            gap = next(gap for gap in gaps if gap[1] - gap[0] >= aligned)
            places.append((gap[0], gap[0] + aligned) if size else (0, 0))
            gap[0] += aligned
        top, room = gaps[-1][0], self.budget - besides - sum(block.besides for block in self._lent)
        if self._lent and top > room:
            return None
        if top > len(self._map):
            self._map_afresh(top)
        if self._reach > (most := max(top, room)):
            self._discard(most, self._reach + mmap.PAGESIZE)
        self._reach = min(max(self._reach, top), most)
        blocks = [Block(a, b, np.frombuffer(self._map, np.uint8, size, a)) for (a, b), size in zip(places, sizes)]
        blocks[0].besides = besides
        self._lent.update(blocks)
        return blocks

    @contextmanager
    def lending(self, sizes: Sequence[int], besides: int) -> Iterator[list[Block]]:
        """Waits for blocks of these sizes, and for `besides` more bytes that go with the first."""
        with self._changed:
            self._waiting.append(ticket := object())
            try:
                while self._waiting[0] is not ticket or (blocks := self._place(sizes, besides)) is None:
                    self._changed.wait()
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield blocks
        except BaseException:
            # The failed task's requests may still be writing to its blocks, so nobody else may get those pages.
            with self._changed:
                self._map_afresh(len(self._map))
            raise
        finally:
            self.give_back(*blocks)

    def give_back(self, *blocks: Block) -> None:
        with self._changed:
            self._lent.difference_update(blocks)
            self._changed.notify_all()

    def empty_cache(self) -> None:
        """Return the pages that are not lent to the system."""
        with self._changed:
            for start, stop in self._gaps():
                self._discard(start, stop)
