"""Bringing the bytes that some tensors need into memory, and viewing them as arrays."""

import functools
import mmap
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from typing import TypeVar

import numpy as np

from reshard.containers.reads import (
    WINDOWS_IN_FLIGHT,
    Gather,
    Range,
    by_array,
    is_read_whole,
    plan_reads,
    windows,
)
from reshard.storage.base import File
from reshard.storage.stores import concurrently, open_store
from reshard.tensors import boxes
from reshard.tensors.boxes import Box
from reshard.tensors.evaluate import Context, Need, needs
from reshard.tensors.sources import Array, Enclosed, Prepared, Stored
from reshard.tensors.tensor import Tensor
from reshard.units import ALIGNMENT, KIB, MIB, ceil_div

T = TypeVar("T")
Submit = Callable[[Callable[[], int]], Future[int]]

_KEPT_NBYTES = 32 * MIB
_BULK_NBYTES = 3 * MIB
_HEADER_NBYTES = 2 * KIB
_NO_BUFFER = np.empty(0, np.uint8)


def _view(stored: Stored, box: Box, buffer: Array, offset: int) -> Array:
    itemsize = stored.dtype.itemsize
    strides = [stride * itemsize for stride in stored.strides]
    return np.ndarray(boxes.shape_of(box), stored.dtype.bits, buffer, offset, strides)


class Fetcher:
    """Holds the bytes of one `load` at a time, for one thread.

    Remote requests run side by side through `submit`; or, where they are large, through `submit_bulk`. Bytes go into
    `buffer` wherever that is large enough. `prepared` holds the arrays that earlier tasks made.
    """

    def __init__(
        self,
        submit: Submit | None = None,
        submit_bulk: Submit | None = None,
        buffer: Array = _NO_BUFFER,
        prepared: Mapping[str, bytes] | None = None,
    ) -> None:
        self.submit, self.submit_bulk, self._kept = submit, submit_bulk or submit, buffer
        self.prepared = {} if prepared is None else prepared
        self._made: dict[Prepared, bytes] = {}
        self.nbytes_read = 0
        self.release()

    def release(self) -> None:
        """Let go of what the last `load` brought in."""
        self._buffer: Array = self._kept
        self._used = 0
        self._ranges: dict[File, list[tuple[int, int]]] = {}
        self._gathered: dict[Stored, list[tuple[Box, Array]]] = {}
        self._located: dict[Stored, Stored] = {}

    def _each(self, call: Callable[[T], int], items: Sequence[T], remote: bool, bulk: bool = False) -> None:
        if (submit := self.submit_bulk if bulk else self.submit) is None or not remote:
            self.nbytes_read += sum(concurrently(call, items, remote))
            return
        futures = [submit(functools.partial(call, item)) for item in items]
        try:
            self.nbytes_read += sum(future.result() for future in as_completed(futures))
        except BaseException:
            # Requests that are still in flight keep the old buffer to themselves.
            self._kept = _NO_BUFFER
            self.release()
            raise

    def load(self, wanted: Iterable[Need]) -> None:
        self.release()
        arrays = by_array(wanted)
        remote = any(stored.file.location.scheme for stored in arrays)
        enclosed = [stored for stored in arrays if isinstance(stored, Enclosed)]
        self._each(self._locate, [array for array in enclosed if not is_read_whole(array, arrays[array])], remote)
        reads = plan_reads({self._located.get(stored, stored): regions for stored, regions in arrays.items()})
        if reads.held > len(self._kept):
            self._buffer = np.empty(reads.held, np.uint8)
            self._kept = self._buffer if reads.held <= _KEPT_NBYTES else self._kept
        self._read_ranges(reads.ranges, remote)
        for array in enclosed:
            if array not in self._located:
                self._located[array] = array.locate(self._from_memory(array))
        for gather in reads.gathers:
            self._gather(gather, remote)

    def load_tensors(self, tensors: Iterable[Tensor]) -> None:
        self.load([need for tensor in tensors for need in needs(tensor)])

    def _locate(self, array: Enclosed) -> int:
        store, blocks = open_store(array.file.location), list[tuple[int, bytes]]()

        def read(offset: int, nbytes: int) -> bytes:
            for start, data in blocks:
                if start <= offset and offset + nbytes <= start + len(data):
                    return data[offset - start :][:nbytes]
            start = max(array.byte_offset, min(offset, array.byte_offset + array.nbytes - _HEADER_NBYTES))
            blocks.append((start, store.read(array.file, start, max(_HEADER_NBYTES, offset + nbytes - start))))
            return blocks[-1][1][offset - start :][:nbytes]

        self._located[array] = array.locate(read)
        return sum(len(data) for _, data in blocks)

    def _from_memory(self, array: Enclosed) -> Callable[[int, int], bytes]:
        envelope = self._buffer[self._position(array.file, array.byte_offset) :][: array.nbytes]
        return lambda offset, nbytes: envelope[offset - array.byte_offset :][:nbytes].tobytes()

    def _reserve(self, nbytes: int) -> int:
        position, self._used = self._used, self._used + ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
        return position

    def _read_ranges(self, ranges: list[Range], remote: bool) -> None:
        requests = []
        for file, start, stop in ranges:
            position = self._reserve(stop - start)
            self._ranges.setdefault(file, []).append((start, position))
            count = ceil_div(stop - start, open_store(file.location).request_nbytes)
            edges = [(stop - start) * k // count for k in range(count + 1)]
            requests += [(file, start + edges[k], position + edges[k], position + edges[k + 1]) for k in range(count)]
        memory = self._buffer

        def read(request: tuple[File, int, int, int]) -> int:
            file, offset, first, last = request
            if remote:  # Fresh pages would otherwise be faulted in on the one thread that serves every request.
                memory[first : last : mmap.PAGESIZE] = 0
            open_store(file.location).read_into(file, offset, memory[first:last].data)
            return last - first

        self._each(read, requests, remote, bulk=self._used >= _BULK_NBYTES * len(requests))

    def _gather(self, gather: Gather, remote: bool) -> None:
        stored, box = gather
        store, position = open_store(stored.file.location), self._reserve(boxes.volume(box) * stored.dtype.itemsize)
        compact: Array = np.ndarray(boxes.shape_of(box), stored.dtype.bits, self._buffer, position)

        def read(share: list[Box]) -> int:
            spans = [stored.span(window) for window in share]
            buffer = np.empty(max((stop - start for start, stop in spans), default=0), np.uint8)
            for window, (start, stop) in zip(share, spans):
                store.read_into(stored.file, start, buffer.data[: stop - start])
                compact[boxes.slices(boxes.within(window, box))] = _view(stored, window, buffer, 0)
            return sum(stop - start for start, stop in spans)

        every, lanes = list(windows(stored, box)), WINDOWS_IN_FLIGHT if remote else 1
        self._each(read, [every[lane::lanes] for lane in range(lanes)], remote)
        self._gathered.setdefault(stored, []).append((box, compact))

    def _position(self, file: File, offset: int) -> int:
        ranges = self._ranges[file]
        start, position = ranges[bisect_right(ranges, (offset, 1 << 62)) - 1]
        return position + offset - start

    def __call__(self, source: Stored | Prepared, box: Box) -> Array:
        if isinstance(source, Prepared):
            if source.key not in self.prepared and source not in self._made:  # Outside a job, no task has made it.
                self._made[source] = source.prepare(Fetcher(self.submit).array, "cpu").tobytes()
            array = np.frombuffer(self._made.get(source) or self.prepared[source.key], source.dtype.bits).reshape(
                source.shape
            )
            return array[boxes.slices(box)]
        stored = self._located.get(source, source)
        for around, compact in self._gathered.get(stored, ()):
            if boxes.intersect(box, around) == box:
                return compact[boxes.slices(boxes.within(box, around))]
        return _view(stored, box, self._buffer, self._position(stored.file, stored.span(box)[0]))

    def array(self, tensor: Tensor, device: str = "cpu") -> Array:
        """A whole tensor, in memory of its own."""
        return self.arrays([tensor], device)[0]

    def arrays(self, tensors: Sequence[Tensor], device: str = "cpu") -> list[Array]:
        self.load_tensors(tensors)
        context = Context(self, device)
        found = [np.array(context.evaluate(tensor)) for tensor in tensors]
        self.release()
        return found


def materialise(tensor: Tensor) -> Array:
    """A small tensor's bit patterns, read by the calling thread."""
    return Fetcher().array(tensor)
