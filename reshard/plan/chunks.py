"""Finding the output tensors that use the same source bytes, and cutting them in step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from reshard.containers.reads import Reads, by_array, plan_reads
from reshard.plan.tasks import Chunk, Span
from reshard.storage.base import File
from reshard.tensors.boxes import volume
from reshard.tensors.evaluate import Need, needs, row_grain
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor
from reshard.units import KIB, MIB, ceil_div

T = TypeVar("T")

CHUNK_NBYTES = 16 * MIB
# All users of a stored array up to this size are siblings: one request then serves them all.
_SMALL_ARRAY_NBYTES = 16 * MIB
_LARGEST_GRAIN_NBYTES = 8 * MIB
# What a chunk may grow to so that a transposed source is read once.
_LARGEST_CHUNK_NBYTES = 1024 * MIB

# A smaller request to a bucket costs more than its bytes.
_FAIR_REQUEST_NBYTES = 1 * MIB


class Limits(NamedTuple):
    task_memory: int
    # The least size of a part; zero where parts are written in place and need no buffer.
    min_part_nbytes: int
    # The size that parts and chunks are cut to, memory allowing.
    part_nbytes: int


class Member(NamedTuple):
    """A span with what it needs."""

    span: Span
    needs: list[Need]


def _grain_of(tensor: Tensor, task_memory: int) -> int:
    """Cut between rows, and between the tiles of a computation, unless that leaves the pieces too large."""
    if tensor.ndim < 2:
        return 1
    row, largest = tensor.shape[-1], min(_LARGEST_GRAIN_NBYTES, max(64 * KIB, task_memory // 4))
    fitting = (grain for grain in (row * row_grain(tensor), row) if grain * tensor.dtype.itemsize <= largest)
    return next(fitting, 1)


def member_of(tensor: Tensor, task_memory: int, file: str, position: int = 0, crc32: bool = False) -> Member:
    """A whole tensor, which must not be empty."""
    span = Span(tensor, 0, tensor.numel, _grain_of(tensor, task_memory), file, position, None, crc32)
    return Member(span, needs(tensor))


def siblings(members: Sequence[Member]) -> list[list[Member]]:
    """The members in groups, joined wherever two use the same bytes."""
    leader = list(range(len(members)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = index = leader[leader[index]]
        return index

    users: dict[Stored, list[tuple[int, Need]]] = {}
    for index, member in enumerate(members):
        for need in member.needs:
            if isinstance(need[0], Stored):
                users.setdefault(need[0], []).append((index, need))
    for stored, uses in users.items():
        if len(uses) == 1:
            continue
        first, last = stored.span(tuple((0, size) for size in stored.shape))
        small = last - first <= _SMALL_ARRAY_NBYTES
        reach = previous = 0
        for (start, stop), index in sorted(((first, last) if small else stored.span(box), i) for i, (_, box) in uses):
            if start < reach:
                leader[find(index)] = find(previous)
            reach, previous = max(reach, stop), index
    groups: dict[int, list[Member]] = {}
    for index, member in enumerate(members):
        groups.setdefault(find(index), []).append(member)
    return list(groups.values())


def reads_of(members: Sequence[Member]) -> Reads:
    return plan_reads(by_array([need for member in members for need in member.needs]))


def batches(items: Iterable[T], members_of: Callable[[T], Sequence[Member]], nbytes: int) -> Iterator[list[T]]:
    """Runs of chunks that need about `nbytes`. They are read together, so that neighbours share a request."""
    batch: list[T] = []
    held = 0
    for item in items:
        size = sum([volume(box) * source.dtype.itemsize for member in members_of(item) for source, box in member.needs])
        if batch and held + size > nbytes:
            yield batch
            batch, held = [], 0
        batch.append(item)
        held += size
    yield batch


def _cut(group: Sequence[Member], k: int, n: int) -> list[Member]:
    spans = [member.span.cut(k, n) for member in group]
    return [Member(span, span.needs()) for span in spans if span.stop > span.start]


def _in_cuts(group: Sequence[Member], n: int) -> tuple[float, float]:
    """The cost and the requests of reading a group in n cuts, judging by the middle one, or the last if that is empty."""
    cut = _cut(group, n // 2, n) or _cut(group, n - 1, n)
    reads, times = reads_of(cut), sum(m.span.nbytes for m in group) / sum(m.span.nbytes for m in cut)
    return reads.cost * times, reads.requests * times


def _cost_in_cuts(group: Sequence[Member], n: int) -> float:
    return _in_cuts(group, n)[0]


class Cutting(NamedTuple):
    members: Sequence[Member]
    streams: bool
    # Whether the budget makes this chunk read bytes that another reads too.
    rereads: bool = False


def _is_plain(member: Member) -> bool:
    """Whether a member is one run of one stored array, in the stored order."""
    content = member.span.content
    if isinstance(content, bytes) or len(content.pieces) != 1 or len(member.needs) != 1:
        return False
    source = content.whole_source()
    return type(source) is Stored and (source.strides[-1:] == (1,) and source.strides[0] >= source.strides[-1])


def _row_bands(member: Member) -> int:
    """The number of runs of rows that a member's pieces form."""
    content = member.span.content
    return 1 if isinstance(content, bytes) else len({piece.box[:1] for piece in content.pieces})


def chunks(group: Sequence[Member], limits: Limits) -> Iterator[Cutting]:
    """Cut siblings in step, so that each chunk reads a run of source rows once and serves all of them."""
    sizes = [member.span.nbytes for member in group]
    total, largest = sum(sizes), max(sizes)
    # Many siblings get the smallest parts that the store takes, which keeps their task small.
    share = max(limits.part_nbytes // len(group), limits.min_part_nbytes * 21 // 20, MIB)
    if total <= min(MIB, limits.task_memory // 16):
        yield Cutting(group, streams=False)
        return
    on_disk = all(
        type(s) is Stored and not s.file.location.scheme for m in group for s, _ in m.needs if isinstance(s, Stored)
    )
    if len(group) == 1 and total < 2 * share and 2 * total <= limits.task_memory and _is_plain(group[0]):
        yield Cutting(group, streams=on_disk)
        return
    whole = reads_of(group)
    memory = whole.memory + (total if limits.min_part_nbytes else 0)
    most = max(ceil_div(member.span.stop - member.span.start, member.span.grain) for member in group)
    fewest = min(most, max(1, ceil_div(memory, min(limits.task_memory, _LARGEST_CHUNK_NBYTES))))
    if len(group) > 1 and fewest > 1 and largest // fewest < limits.min_part_nbytes:
        # Each sibling holds a whole part, and they do not all fit: serve them in several passes.
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            yield from (cutting._replace(rereads=True) for cutting in chunks(half, limits))
        return
    n = min(most, max(fewest, largest // share))
    fine = min(most, max(n, ceil_div(total, 2 * MIB)))
    # A tile may be half of such a cut, and then wastes twice as much.
    streams = fine == 1 or _cost_in_cuts(group, fine) <= 1.04 * whole.cost + fine * 4 * KIB
    rereads = False
    if not streams and n > 1 and (cost := _cost_in_cuts(group, n)) > 1.1 * whole.cost:
        # A tensor joined from transposed shards can be cut between them, at no cost.
        bands = _row_bands(group[0])
        if bands > fewest and _cost_in_cuts(group, bands) <= 1.1 * whole.cost:
            fewest = bands
        coarse = _cost_in_cuts(group, fewest)
        n = fewest if coarse < 0.9 * cost else n
        rereads = fewest > 1 and coarse > 1.1 * whole.cost
    if n > fewest and any(file.location.scheme for file in _files_of(group)):
        # Each cut of a tensor that is joined from the columns of many files asks every one of them.
        fair = max(2 * whole.requests, whole.nbytes // _FAIR_REQUEST_NBYTES)
        n = max(fewest, min(n, round(n * fair / max(1, _in_cuts(group, n)[1]))))
    for k in range(n):
        if members := group if n == 1 else _cut(group, k, n):
            yield Cutting(members, streams and on_disk, rereads)


def _files_of(group: Sequence[Member]) -> set[File]:
    return {source.file for member in group for source, _ in member.needs if isinstance(source, Stored)}


def _place_in_source(group: Sequence[Member]) -> tuple[str, int]:
    stored = next((source for source, _ in group[0].needs if isinstance(source, Stored)), None)
    return (stored.file.shown, stored.byte_offset) if stored else ("", 0)


def steps_for(groups: Iterable[Sequence[Member]], task_memory: int, remote: bool) -> list[list[Chunk]]:
    """Groups of siblings as steps that may run in any order, for a reader that writes no file.

    They follow the source's order, so that small neighbours share a request.
    """
    limits = Limits(task_memory, min_part_nbytes=0, part_nbytes=CHUNK_NBYTES)
    cuttings = [cutting for group in sorted(groups, key=_place_in_source) for cutting in chunks(group, limits)]
    widest = max((len(_files_of(cutting.members)) for cutting in cuttings), default=0) if remote else 0
    nbytes = max(CHUNK_NBYTES, widest * _FAIR_REQUEST_NBYTES) if remote else MIB
    steps = batches(cuttings, lambda cutting: cutting.members, min(task_memory, nbytes))
    return [[Chunk([member.span for member in c.members], c.streams) for c in step] for step in steps if step]
