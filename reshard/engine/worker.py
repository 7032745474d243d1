"""The worker: it reads a task's source bytes, computes, and stores its parts. It runs in an actor or on threads."""

import functools
import threading
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

from reshard.containers.fetch import Fetcher
from reshard.engine.arena import Arena, Block
from reshard.engine.priority import PriorityPool
from reshard.engine.tiles import walk
from reshard.errors import RunError
from reshard.plan.tasks import Part, Span, Task, crc32_key
from reshard.storage import retries
from reshard.storage.base import PartWriter, Receipt, Sharing, Upload, combined_crc, crc32c
from reshard.storage.location import Location
from reshard.storage.stores import open_writable
from reshard.tensors.evaluate import Context
from reshard.units import KIB, MIB

_SMALL_READS_IN_FLIGHT, _UPLOADS_IN_FLIGHT = 32, 16
# What the budget keeps free for the cloud clients' own buffers.
_CLIENTS_NBYTES = 32 * MIB
# Each checksum and write hands the interpreter's lock to another thread, so short runs of bytes are joined first.
_SHORT_NBYTES, _JOINED_NBYTES = 128 * KIB, 512 * KIB


class Assignment(NamedTuple):
    """What every worker of a job is told once."""

    destination: Location
    uploads: Mapping[str, Upload]
    budget: int
    device: str = "cpu"
    sharing: Sharing = Sharing.NONE
    # Well below the tasks in flight. Otherwise all of them read together and then upload together, and half the link idles.
    large_reads: int = 8


class Result(NamedTuple):
    task: int
    # One for each of the task's parts.
    receipts: Sequence[Receipt]
    products: Mapping[str, bytes]
    nbytes_read: int = 0
    retries: int = 0


class _Sink:
    """Takes the bytes of one part, in any order. Short runs are joined in a buffer of up to `most_joined` bytes."""

    def __init__(self, part: Part, writer: PartWriter, most_joined: int) -> None:
        self.part, self.writer, self.most_joined = part, writer, most_joined
        # The start and the CRC of each run that has been written, by its end.
        self._runs: dict[int, tuple[int, int]] = {}
        self._joined, self._joined_at = bytearray(), part.offset

    def write(self, position: int, data: memoryview) -> None:
        if len(data) >= min(_SHORT_NBYTES, self.most_joined):
            self._store(position, data)
            return
        if position != self._joined_at + len(self._joined) or len(self._joined) + len(data) > self.most_joined:
            self._flush()
            self._joined_at = position
        self._joined += data

    def _flush(self) -> None:
        if self._joined:
            self._store(self._joined_at, memoryview(self._joined))
            self._joined = bytearray()

    def _store(self, position: int, data: memoryview) -> None:
        start, crc = self._runs.pop(position, (position, 0))
        self._runs[position + len(data)] = start, crc32c(data, crc)
        self.writer.write(position, data)

    def receipt(self) -> Receipt:
        self._flush()
        _, number, offset, size = self.part
        runs = sorted(self._runs.items())
        assert [offset, *(stop for stop, _ in runs)] == [*(start for _, (start, _) in runs), offset + size], self.part
        return Receipt(number, offset, size, combined_crc((crc, stop - start) for stop, (start, crc) in runs))


class _Products:
    """The spans that belong to no part, and the CRC-32s that a file's trailer needs. Each span comes in order."""

    def __init__(self) -> None:
        self._kept: dict[str, bytearray] = {}
        self._crcs: dict[str, int] = {}

    def add(self, span: Span, data: memoryview) -> None:
        if span.part is None:
            self._kept.setdefault(span.key, bytearray()).extend(data)
        if span.crc32:
            self._crcs[span.key] = zlib.crc32(data, self._crcs.get(span.key, 0))

    def by_key(self) -> dict[str, bytes]:
        crcs = {crc32_key(key): crc.to_bytes(4) for key, crc in self._crcs.items()}
        return {key: bytes(data) for key, data in self._kept.items()} | crcs


class Worker:
    """`run` may be called from many threads; it admits as many tasks as the budget holds."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.store = open_writable(assignment.destination)
        self._stopped = threading.Event()
        self._pools = self._reads, bulk_reads, self._uploads = [
            ThreadPoolExecutor(count, "reshard-request", retries.end_with, (self._stopped,))
            for count in (_SMALL_READS_IN_FLIGHT, assignment.large_reads, _UPLOADS_IN_FLIGHT)
        ]
        # Few large reads run at once, the earliest task's first, so that it can upload while later ones read.
        self._bulk_reads = PriorityPool(bulk_reads)
        self._arena = Arena(assignment.budget - min(_CLIENTS_NBYTES, assignment.budget // 8))
        self._stage = 0

    def stop(self) -> None:
        """Make running tasks end at their next tile or request."""
        self._stopped.set()
        for pool in self._pools:
            pool.shutdown(wait=False)

    def _refuse_if_stopped(self) -> None:
        if self._stopped.is_set():
            raise RunError("the job was stopped")

    def _enter(self, stage: int) -> None:
        """The `empty_cache` step between stages."""
        if stage > self._stage:
            self._stage = stage
            self._arena.empty_cache()
            if self.assignment.device != "cpu":
                import torch

                torch.cuda.empty_cache()

    def run(self, task: Task) -> Result:
        self._enter(task.stage)
        sizes = [task.scratch + task.reading, *(part.size * self.store.remote for part in task.parts)]
        with self._arena.lending(sizes, max(0, task.memory - sum(sizes))) as (work, *buffers), ExitStack() as cleanup:
            submit_bulk = functools.partial(self._bulk_reads.submit, task.id)
            fetcher = Fetcher(self._reads.submit, submit_bulk, work.data[task.scratch :], task.inputs)
            if source := task.prepares:
                array = source.prepare(fetcher.array, self.assignment.device)
                return Result(task.id, [], {source.key: array.tobytes()}, fetcher.nbytes_read, retries.take())
            sinks: list[_Sink] = []
            most_joined = min(_JOINED_NBYTES, task.memory // (16 * max(1, len(task.parts))))
            for part, buffer in zip(task.parts, buffers):
                upload = self.assignment.uploads[part.file]
                writer = self.store.open_part(upload, part.offset, buffer.data.data, self.assignment.sharing)
                cleanup.callback(writer.close)
                sinks.append(_Sink(part, writer, most_joined))
            context = Context(fetcher, self.assignment.device, work.data[: task.scratch])
            products, nbytes_read = self._fill(task, fetcher, context, sinks), fetcher.nbytes_read
            # Uploads take long, and later tasks can read meanwhile.
            del context, fetcher
            self._arena.give_back(work)
            return Result(task.id, self._finish(sinks, buffers), products, nbytes_read, retries.take())

    def _fill(self, task: Task, fetcher: Fetcher, context: Context, sinks: list[_Sink]) -> dict[str, bytes]:
        products = _Products()

        def take(span: Span, position: int, data: memoryview) -> int:
            if span.part is not None:
                sinks[span.part].write(position, data)
            if span.part is None or span.crc32:
                products.add(span, data)
            return position + len(data)

        for step in task.steps:
            for tiles in walk(step, fetcher):
                self._refuse_if_stopped()
                for span, cut, tensors in tiles:
                    position = cut.position
                    if isinstance(cut.content, bytes):
                        take(span, position, memoryview(cut.content)[cut.start : cut.stop])
                    for tensor in tensors:
                        position = take(span, position, context.evaluate(tensor).reshape(-1).view("u1").data)
        return products.by_key()

    def _finish(self, sinks: list[_Sink], buffers: list[Block]) -> list[Receipt]:
        if not self.store.remote:
            return list(map(self._store, sinks, buffers))
        futures = [self._uploads.submit(self._store, *part) for part in zip(sinks, buffers)]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]

    def _store(self, sink: _Sink, buffer: Block) -> Receipt:
        self._refuse_if_stopped()
        receipt = sink.writer.finish(sink.receipt())
        self._arena.give_back(buffer)
        return receipt
