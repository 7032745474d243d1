"""The worker: it reads a task's source bytes, computes, and stores its parts. It runs in an actor or on threads."""

import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.errors import RunError
from reshard.plan.tasks import Chunk, Span, Task, crc32_key
from reshard.storage import retries
from reshard.storage.base import PartWriter, Receipt, Upload, combined_crc, crc32c
from reshard.storage.location import Location
from reshard.storage.stores import open_writable
from reshard.tensors.evaluate import Context
from reshard.units import KIB, MIB, ceil_div

# Work is done in tiles that stay in the processor's cache from reading to writing.
_TILE_NBYTES = 1 * MIB
_SIBLING_TILES_NBYTES = 4 * MIB
_LEAST_TILE_NBYTES = 256 * KIB
_SMALL_READS_IN_FLIGHT, _LARGE_READS_IN_FLIGHT, _UPLOADS_IN_FLIGHT = 32, 8, 16


class Assignment(NamedTuple):
    """What every worker of a job is told once."""

    destination: Location
    uploads: Mapping[str, Upload]
    budget: int
    device: str = "cpu"
    # Whether workers on other machines write to the same files.
    shared: bool = False


class Result(NamedTuple):
    task: int
    # One for each of the task's parts.
    receipts: Sequence[Receipt]
    products: Mapping[str, bytes]
    nbytes_read: int = 0
    retries: int = 0


class _Lane:
    """The buffers of one running task. Later tasks reuse them, since faulting fresh pages in costs more than a copy."""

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


class _Sink:
    """Takes the bytes of one span, in order."""

    def __init__(self, span: Span, writer: PartWriter | None) -> None:
        self.span, self.writer, self.position = span, writer, span.position
        self.crc = self.crc32 = 0
        self.kept = bytearray()

    def write(self, data: memoryview) -> None:
        if self.writer:
            self.crc = crc32c(data, self.crc)
            self.writer.write(self.position, data)
        else:
            self.kept += data
        if self.span.crc32:
            self.crc32 = zlib.crc32(data, self.crc32)
        self.position += len(data)


class Worker:
    """`run` may be called from many threads; it admits as many tasks as the budget holds."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.store = open_writable(assignment.destination)
        self._stopped = threading.Event()
        # Few large reads run at once, in order, so that early tasks finish theirs and upload while later ones read.
        self._pools = [
            ThreadPoolExecutor(count, "reshard-request", retries.end_with, (self._stopped,))
            for count in (_SMALL_READS_IN_FLIGHT, _LARGE_READS_IN_FLIGHT, _UPLOADS_IN_FLIGHT)
        ]
        self._reads, self._bulk_reads, self._uploads = self._pools
        self._admission = threading.Condition()
        self._memory = 0
        self._idle: list[_Lane] = []

    def stop(self) -> None:
        """Make running tasks end at their next tile or request."""
        self._stopped.set()
        for pool in self._pools:
            pool.shutdown(wait=False)

    def _admit(self, task: Task) -> _Lane:
        """A lane for a task, once the budget has room. Idle lanes keep their buffers until that room is needed."""
        with self._admission:
            while True:
                self._idle.sort(key=lambda lane: lane.memory)
                lane = next((lane for lane in self._idle if lane.memory >= task.memory), None)
                if lane or self._memory + task.memory <= self.assignment.budget or not self._memory:
                    break
                if self._idle:
                    self._memory -= self._idle.pop(0).memory
                else:
                    self._admission.wait()
            if lane:
                self._idle.remove(lane)
                return lane
            if self._idle:
                self._memory -= self._idle.pop(0).memory
            # A little to spare lets the lane serve the next task too, which is seldom of just the same size.
            memory = max(task.memory, min(task.memory * 5 // 4, self.assignment.budget - self._memory))
            self._memory += memory
            return _Lane(Fetcher(self._reads, self._bulk_reads), self.assignment.device, memory)

    @contextmanager
    def _lane(self, task: Task) -> Iterator[_Lane]:
        lane, reusable = self._admit(task), False
        try:
            lane.begin(task)
            yield lane
            reusable = True  # After a failure, requests may still be using its buffers.
        finally:
            lane.fetcher.release()
            lane.context.forget_tiles()
            with self._admission:
                self._idle += [lane] if reusable else []
                self._memory -= 0 if reusable else lane.memory
                self._admission.notify_all()

    def run(self, task: Task) -> Result:
        with self._lane(task) as lane, ExitStack() as cleanup:
            if source := task.prepares:
                array = source.prepare(lane.fetcher.array, self.assignment.device)
                return Result(task.id, [], {source.key: array.tobytes()}, lane.fetcher.nbytes_read, retries.take())
            writers: list[PartWriter] = []
            free = lane.buffer
            for part in task.parts:
                nbytes, upload = part.size * self.store.remote, self.assignment.uploads[part.file]
                writers.append(self.store.open_part(upload, part.offset, free[:nbytes].data, self.assignment.shared))
                cleanup.callback(writers[-1].close)
                free = free[nbytes:]
            lane.fetcher.lend(free)
            sinks = [sink for step in task.steps for sink in self._step(step, lane, writers)]
            lane.fetcher.release()
            products = {sink.span.key: bytes(sink.kept) for sink in sinks if not sink.writer}
            products |= {crc32_key(sink.span.key): sink.crc32.to_bytes(4) for sink in sinks if sink.span.crc32}
            return Result(
                task.id, self._finish(task, writers, sinks), products, lane.fetcher.nbytes_read, retries.take()
            )

    def _step(self, step: Sequence[Chunk], lane: _Lane, writers: list[PartWriter]) -> Iterator[_Sink]:
        streaming = len(step) == 1 and step[0].streams
        if not streaming:
            lane.fetcher.load([need for chunk in step for span in chunk.spans for need in span.needs()])
        for chunk in step:
            sinks = [_Sink(span, None if span.part is None else writers[span.part]) for span in chunk.spans]
            n = tile_count(chunk.spans)
            for k in range(n):
                if self._stopped.is_set():
                    raise RunError("the job was stopped")
                tiles = [span.cut(k, n) if n > 1 else span for span in chunk.spans]
                tensors = [tile.tensors() if tile.stop > tile.start else [] for tile in tiles]
                if streaming:
                    lane.fetcher.load_tensors([tensor for parts in tensors for tensor in parts])
                for sink, tile, parts in zip(sinks, tiles, tensors):
                    if isinstance(tile.content, bytes):
                        sink.write(memoryview(tile.content)[tile.start : tile.stop])
                    for tensor in parts:
                        sink.write(lane.context.evaluate(tensor).reshape(-1).view("u1").data)
            yield from sinks

    def _finish(self, task: Task, writers: list[PartWriter], sinks: list[_Sink]) -> list[Receipt]:
        spans: list[list[tuple[int, int]]] = [[] for _ in writers]
        for sink in sorted(sinks, key=lambda sink: sink.position):
            assert sink.position == sink.span.position + sink.span.nbytes, sink.span
            if sink.span.part is not None:
                spans[sink.span.part].append((sink.crc, sink.span.nbytes))
        assert all(sum(size for _, size in crcs) == part.size for part, crcs in zip(task.parts, spans))
        receipts = [Receipt(p.number, p.offset, p.size, combined_crc(crcs)) for p, crcs in zip(task.parts, spans)]
        if not self.store.remote:
            return [writer.finish(receipt) for writer, receipt in zip(writers, receipts)]
        futures = [self._uploads.submit(self._upload, writer, receipt) for writer, receipt in zip(writers, receipts)]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]

    def _upload(self, writer: PartWriter, receipt: Receipt) -> Receipt:
        if self._stopped.is_set():
            raise RunError("the job was stopped")
        return writer.finish(receipt)


def tile_count(spans: Sequence[Span]) -> int:
    sizes = [span.nbytes for span in spans]
    if sum(sizes) <= _TILE_NBYTES:
        return 1
    together = max(_SIBLING_TILES_NBYTES, _LEAST_TILE_NBYTES * len(sizes))
    wanted = max(ceil_div(max(sizes), _TILE_NBYTES), ceil_div(sum(sizes), together), 1)
    return min(wanted, max(1, *(ceil_div(span.stop - span.start, span.grain) for span in spans)))
