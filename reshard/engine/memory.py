"""Evaluating lazy tensors into arrays of the calling process, on threads, with no file in between."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.engine.threads import default_threads
from reshard.engine.tiles import walk
from reshard.plan.chunks import CHUNK_NBYTES, member_of, siblings, steps_for
from reshard.plan.tasks import Chunk, Span, streams
from reshard.storage.stores import open_store
from reshard.tensors import boxes
from reshard.tensors.evaluate import Context, needs
from reshard.tensors.sources import Array, Prepared, Stored
from reshard.tensors.tensor import Along, Tensor
from reshard.units import MIB

_REQUESTS_IN_FLIGHT = 32


def _run_in_file(tensor: Tensor) -> tuple[Stored, int] | None:
    """The stored array and the file offset, if a tensor's bytes lie there in one run and in its own order."""
    if len(tensor.pieces) != 1 or type(stored := (piece := tensor.pieces[0]).source) is not Stored:
        return None
    strides = {
        entry.axis: stride
        for entry, stride in zip(piece.index, stored.strides)
        if isinstance(entry, Along) and isinstance(entry.positions, int)
    }
    wanted = enumerate(zip(tensor.shape, boxes.row_major_strides(tensor.shape)))
    in_order = all(size == 1 or strides.get(axis) == stride for axis, (size, stride) in wanted)
    return (stored, stored.span(piece.source_box())[0]) if in_order else None


class _Filler(threading.local):
    """Each thread's buffers. A span's `file` is its tensor's name, and `position` counts that array's bytes."""

    def __init__(
        self, arrays: Mapping[str, Array], prepared: dict[str, bytes], requests: Executor, device: str
    ) -> None:
        self.arrays, self.fetcher = arrays, Fetcher(requests.submit, prepared=prepared)
        self.context = Context(self.fetcher, device)

    def prepare(self, source: Prepared) -> bytes:
        return source.prepare(self.fetcher.array, self.context.device).tobytes()

    def fill(self, step: Sequence[Chunk]) -> None:
        if streams(step) and len(step[0].spans) == 1 and self._read_directly(step[0].spans[0]):
            return
        for tiles in walk(step, self.fetcher):
            for tile in tiles:
                for tensor, out in self._parts(tile.cut, tile.tensors):
                    self.context.evaluate_into(tensor, out)
        self.fetcher.release()

    def _parts(self, span: Span, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Array]]:
        """A span's elements, each run with its place in the result."""
        flat, start = self.arrays[span.file].reshape(-1), span.start
        for tensor in tensors:
            yield tensor, flat[start : start + tensor.numel].reshape(tensor.shape)
            start += tensor.numel

    def _read_directly(self, span: Span) -> bool:
        """Bytes that only move go from the file to the result, through no buffer."""
        pieces = [
            (_run_in_file(tensor.crop(piece.box)), out[boxes.slices(piece.box)])
            for tensor, out in self._parts(span, span.tensors())
            for piece in tensor.pieces
        ]
        runs = [(run, out) for run, out in pieces if run and out.flags.c_contiguous]
        if len(runs) < len(pieces):
            return False
        for (stored, offset), out in runs:
            open_store(stored.file.location).read_into(stored.file, offset, out.reshape(-1).view("u1").data)
        return True


def into_memory(tensors: Mapping[str, Tensor], budget: int, threads: int | None, device: str) -> dict[str, Array]:
    """Each tensor in memory of its own. `budget` is for the buffers beside those."""
    sources = dict.fromkeys(source for tensor in tensors.values() if tensor.numel for source, _ in needs(tensor))
    remote = any(isinstance(source, Stored) and source.file.location.scheme for source in sources)
    threads = max(1, min(threads or default_threads(remote), budget // (2 * CHUNK_NBYTES)))
    task_memory = max(MIB, budget // (2 * threads))
    members = [member_of(tensor, task_memory, name) for name, tensor in tensors.items() if tensor.numel]
    steps = steps_for(siblings(members), task_memory, remote)
    assert sum(s.nbytes for step in steps for c in step for s in c.spans) == sum(m.span.nbytes for m in members)
    arrays = {name: np.empty(tensor.shape, tensor.dtype.bits) for name, tensor in tensors.items()}
    early = {source.key: source for source in sources if isinstance(source, Prepared)}
    prepared: dict[str, bytes] = {}
    with (
        ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, thread_name_prefix="reshard-read") as requests,
        ThreadPoolExecutor(threads, thread_name_prefix="reshard-load") as pool,
    ):
        filler = _Filler(arrays, prepared, requests, device)
        prepared |= zip(early, pool.map(lambda source: filler.prepare(source), early.values()))
        list(pool.map(lambda step: filler.fill(step), steps))
    return arrays
