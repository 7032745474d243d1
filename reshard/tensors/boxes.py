"""Boxes: rectangular regions of an array, as one half-open (start, stop) per axis."""

from collections.abc import Iterable
from math import prod
from types import EllipsisType

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def at(offsets: Iterable[int], shape: Shape) -> Box:
    return tuple([(start, start + size) for start, size in zip(offsets, shape, strict=True)])


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return prod([stop - start for start, stop in box])


def intersect(a: Box, b: Box) -> Box | None:
    common = []
    for (a_start, a_stop), (b_start, b_stop) in zip(a, b):
        start, stop = max(a_start, b_start), min(a_stop, b_stop)
        if start >= stop:
            return None
        common.append((start, stop))
    return tuple(common)


def within(box: Box, outer: Box) -> Box:
    """A box counted from the corner of another."""
    return tuple([(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer)])


def slices(box: Box) -> tuple[slice | EllipsisType, ...]:
    """An index that gives a view of the box, even of a scalar."""
    return (*[slice(start, stop) for start, stop in box], ...)


def with_axis(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def row_major_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(strides[::-1])


def flat_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """The elements [start, stop) of a row-major array, in order, as at most 2n - 1 boxes."""
    if start >= stop:
        return []
    if len(shape) < 2:
        return [((start, stop),) if shape else ()]
    inner = prod(shape[1:])
    (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
    if first == last:
        return [((first, first + 1), *box) for box in flat_boxes(shape[1:], head, tail)]
    boxes = []
    if head:
        boxes += [((first, first + 1), *box) for box in flat_boxes(shape[1:], head, inner)]
        first += 1
    if first < last:
        boxes.append(((first, last), *whole(shape[1:])))
    if tail:
        boxes += [((last, last + 1), *box) for box in flat_boxes(shape[1:], 0, tail)]
    return boxes
