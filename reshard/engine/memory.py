"""Evaluating lazy tensors into arrays of the calling process, on threads, with no file in between."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.engine.threads import default_threads
from reshard.engine.worker import tile_count
from reshard.plan.chunks import Cutting, Limits, Member, batches, chunks, grain_of, siblings
from reshard.plan.tasks import Span
from reshard.storage.stores import open_store
from reshard.tensors import boxes
from reshard.tensors.evaluate import Context, needs
from reshard.tensors.sources import Array, Prepared, Stored
from reshard.tensors.tensor import Along, Tensor
from reshard.units import MIB

_CHUNK_NBYTES = 16 * MIB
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
        self.arrays, self.fetcher = arrays, Fetcher(requests)
        self.fetcher.prepared = prepared
        self.context = Context(self.fetcher, device)

    def prepare(self, source: Prepared) -> bytes:
        return source.prepare(self.fetcher.array, self.context.device).tobytes()

    def fill(self, batch: Sequence[Cutting]) -> None:
        streams = len(batch) == 1 and batch[0].streams
        if not streams:
            self.fetcher.load(need for cutting in batch for member in cutting.members for need in member.needs)
        for cutting in batch:
            spans = [member.span for member in cutting.members]
            if streams and len(spans) == 1 and self._read_directly(spans[0]):
                continue
            count = tile_count(spans)
            for k in range(count):
                tiles = [tile for span in spans if (tile := span.cut(k, count)).stop > tile.start]
                parts = [part for tile in tiles for part in self._parts(tile)]
                if streams:
                    self.fetcher.load_tensors(tensor for tensor, _ in parts)
                for tensor, out in parts:
                    self.context.evaluate_into(tensor, out)
        self.fetcher.release()

    def _parts(self, span: Span) -> Iterator[tuple[Tensor, Array]]:
        """A span's elements, each run with its place in the result."""
        flat, start = self.arrays[span.file].reshape(-1), span.start
        for tensor in span.tensors():
            yield tensor, flat[start : start + tensor.numel].reshape(tensor.shape)
            start += tensor.numel

    def _read_directly(self, span: Span) -> bool:
        """Bytes that only move go from the file to the result, through no buffer."""
        pieces = [
            (_run_in_file(tensor.crop(piece.box)), out[boxes.slices(piece.box)])
            for tensor, out in self._parts(span)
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
    wanted = {name: needs(tensor) for name, tensor in tensors.items() if tensor.numel}
    sources = dict.fromkeys(source for found in wanted.values() for source, _ in found)
    remote = any(isinstance(source, Stored) and source.file.location.scheme for source in sources)
    threads = max(1, min(threads or default_threads(remote), budget // (2 * _CHUNK_NBYTES)))
    limits = Limits(max(MIB, budget // (2 * threads)), min_part_nbytes=0, part_nbytes=_CHUNK_NBYTES)
    members = [
        Member(Span(tensors[name], 0, tensors[name].numel, grain_of(tensors[name], limits.task_memory), name, 0), found)
        for name, found in wanted.items()
    ]
    cuttings = [cutting for group in siblings(members) for cutting in chunks(group, limits)]
    assert sum(m.span.nbytes for cutting in cuttings for m in cutting.members) == sum(m.span.nbytes for m in members)
    steps = batches(
        cuttings, lambda cutting: cutting.members, min(limits.task_memory, _CHUNK_NBYTES if remote else MIB)
    )
    arrays = {name: np.empty(tensor.shape, tensor.dtype.bits) for name, tensor in tensors.items()}
    early = {source.key: source for source in sources if isinstance(source, Prepared)}
    prepared: dict[str, bytes] = {}
    with (
        ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, thread_name_prefix="reshard-read") as requests,
        ThreadPoolExecutor(threads, thread_name_prefix="reshard-load") as pool,
    ):
        filler = _Filler(arrays, prepared, requests, device)
        prepared |= zip(early, pool.map(lambda source: filler.prepare(source), early.values()))
        list(pool.map(lambda batch: filler.fill(batch), steps))
    return arrays
