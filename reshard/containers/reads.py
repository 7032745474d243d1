"""The requests that bring in a set of needs. Pure arithmetic, shared by the planner and the worker."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reshard.storage.base import File
from reshard.storage.stores import open_store
from reshard.tensors import boxes
from reshard.tensors.boxes import Box
from reshard.tensors.evaluate import Need
from reshard.tensors.sources import Enclosed, Stored
from reshard.units import ALIGNMENT, MIB, ceil_div

WINDOW_NBYTES = 2 * MIB
WINDOWS_IN_FLIGHT = 4
# Gaps are read through while they stay under this share of a range, so that few bytes are read in vain.
_GAP_SHARE = 32
_FREE_GAP_NBYTES = 256


class Range(NamedTuple):
    file: File
    start: int
    stop: int


class Gather(NamedTuple):
    """A box that is thin in its file, such as a band of columns. It is read window by window, and compacted."""

    stored: Stored
    box: Box


class Reads(NamedTuple):
    ranges: list[Range]
    gathers: list[Gather]
    nbytes: int
    requests: int
    # The buffer that holds what was read; and that, with a gather's windows.
    held: int
    memory: int
    # The bytes read, with each of a gather's requests priced in bytes.
    cost: int


def bounding(regions: Sequence[Box]) -> Box:
    if len(regions) == 1:
        return regions[0]
    return tuple([(min(start for start, _ in axis), max(stop for _, stop in axis)) for axis in zip(*regions)])


def by_array(needs: Iterable[Need]) -> dict[Stored, list[Box]]:
    found: dict[Stored, list[Box]] = {}
    for source, box in needs:
        if isinstance(source, Stored):
            found.setdefault(source, []).append(box)
    return found


def is_read_whole(array: Enclosed, regions: Sequence[Box]) -> bool:
    """Whether to fetch an array with the header around it in one request, rather than look at the header first."""
    return 16 * boxes.volume(bounding(regions)) >= 15 * boxes.volume(boxes.whole(array.shape))


def _band(stored: Stored, box: Box) -> tuple[int, int] | None:
    """The axis along which a box is cut into windows, and their thickness; nothing if it is one window."""
    wide = [axis for axis, (start, stop) in enumerate(box) if stop - start > 1 and stored.strides[axis]]
    if not wide:
        return None
    axis = max(wide, key=stored.strides.__getitem__)
    start, stop = stored.span(boxes.with_axis(box, axis, 0, 1))
    stride = stored.strides[axis] * stored.dtype.itemsize
    apart = stride - (stop - start) > open_store(stored.file.location).gap_nbytes
    thickness = 1 if apart else max(1, WINDOW_NBYTES // stride)
    return None if thickness >= box[axis][1] - box[axis][0] else (axis, thickness)


def windows(stored: Stored, box: Box) -> Iterator[Box]:
    if (band := _band(stored, box)) is None:
        yield box
        return
    axis, thickness = band
    for start in range(*box[axis], thickness):
        yield from windows(stored, boxes.with_axis(box, axis, start, min(start + thickness, box[axis][1])))


def _windows_cost(stored: Stored, box: Box) -> tuple[int, int, int]:
    """Bytes, requests and the largest window, without listing the windows."""
    if (band := _band(stored, box)) is None:
        start, stop = stored.span(box)
        return stop - start, 1, stop - start
    axis, thickness = band
    extent = box[axis][1] - box[axis][0]
    nbytes, requests, largest = _windows_cost(stored, boxes.with_axis(box, axis, 0, thickness))
    return nbytes * extent // thickness, requests * ceil_div(extent, thickness), largest


def _spans(stored: Stored, regions: list[Box], gathers: list[Gather]) -> list[tuple[int, int]]:
    """The byte spans to read whole for the boxes of one array. Thin boxes go to `gathers` instead."""
    if isinstance(stored, Enclosed) and is_read_whole(stored, regions):
        return [(stored.byte_offset, stored.byte_offset + stored.nbytes)]
    clusters: list[tuple[int, int, list[Box]]] = []
    for (start, stop), box in sorted([(stored.span(box), box) for box in set(regions)]):
        if clusters and start < clusters[-1][1]:
            clusters[-1][2].append(box)
            clusters[-1] = (clusters[-1][0], max(stop, clusters[-1][1]), clusters[-1][2])
        else:
            clusters.append((start, stop, [box]))
    spans = []
    for start, stop, members in clusters:
        numel = sum(map(boxes.volume, members)) if stop - start > WINDOW_NBYTES else stop - start
        if stop - start <= 1.5 * numel * stored.dtype.itemsize:
            spans.append((start, stop))
        else:
            around = bounding(members)
            gathers += [Gather(stored, box) for box in ([around] if boxes.volume(around) <= 1.5 * numel else members)]
    return spans


def plan_reads(arrays: dict[Stored, list[Box]]) -> Reads:
    gathers: list[Gather] = []
    spans: dict[File, list[tuple[int, int]]] = {}
    for stored, regions in arrays.items():
        spans.setdefault(stored.file, []).extend(_spans(stored, regions, gathers))
    ranges: list[Range] = []
    nbytes = requests = 0
    for file, found in spans.items():
        store, first, wasted = open_store(file.location), len(ranges), 0
        for start, stop in sorted(found):
            last = ranges[-1] if len(ranges) > first else None
            gap = max(0, start - last.stop) if last else 0
            cheap = last and gap <= store.gap_nbytes and (wasted + gap) * _GAP_SHARE <= stop - last.start
            if last and (cheap or gap <= _FREE_GAP_NBYTES):
                ranges[-1], wasted = Range(file, last.start, max(stop, last.stop)), wasted + gap
            else:
                ranges.append(Range(file, start, stop))
                wasted = 0
        for _, start, stop in ranges[first:]:
            nbytes += stop - start
            requests += ceil_div(stop - start, store.request_nbytes)
    held, cost, window = nbytes + ALIGNMENT * (len(ranges) + len(gathers)), nbytes, 0
    for stored, box in gathers:
        read, count, largest = _windows_cost(stored, box)
        nbytes, requests, window = nbytes + read, requests + count, max(window, largest)
        cost += read + count * open_store(stored.file.location).gap_nbytes
        held += boxes.volume(box) * stored.dtype.itemsize
    return Reads(ranges, gathers, nbytes, requests, held, held + window * WINDOWS_IN_FLIGHT, cost)
