"""A tensor is a list of pieces, so cutting, joining and reordering it cost only index arithmetic."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from reshard.errors import InputError
from reshard.tensors import boxes
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.dtypes import DType
from reshard.tensors.sources import Array, Constant, Source


class Along(NamedTuple):
    """Positions on a source's axis that follow an axis of the piece: a run from a start, or an index array."""

    axis: int
    positions: int | Array


class Piece(NamedTuple):
    """`box` of a tensor comes from `source`. `index` has, per source axis, a fixed position or an `Along`.

    The source is repeated along any axis of the box that no `Along` names.
    """

    box: Box
    source: Source
    index: tuple[int | Along, ...]  # type: ignore[assignment]

    def source_box(self) -> Box:
        """The least box of the source that holds this piece."""
        hull = []
        for entry in self.index:
            if isinstance(entry, int):
                hull.append((entry, entry + 1))
            elif isinstance(entry.positions, int):
                start, stop = self.box[entry.axis]
                hull.append((entry.positions, entry.positions + stop - start))
            else:
                hull.append((int(entry.positions.min()), int(entry.positions.max()) + 1))
        return tuple(hull)

    def cropped(self, box: Box) -> "Piece | None":
        """What lies in `box`, counted from its corner."""
        inside, skipped = [], []
        for (start, stop), (low, high) in zip(self.box, box):
            first, last = max(start, low), min(stop, high)
            if first >= last:
                return None
            inside.append((first - low, last - low))
            skipped.append(first - start)
        index: list[int | Along] = []
        for entry in self.index:
            if isinstance(entry, int):
                index.append(entry)
            elif isinstance(entry.positions, int):
                index.append(Along(entry.axis, entry.positions + skipped[entry.axis]))
            else:
                first, last = inside[entry.axis]
                index.append(_along(entry.axis, entry.positions[skipped[entry.axis] :][: last - first]))
        return Piece(tuple(inside), self.source, tuple(index))

    def moved(self, corner: Iterable[int]) -> "Piece":
        box = tuple([(start + shift, stop + shift) for (start, stop), shift in zip(self.box, corner)])
        return Piece(box, self.source, self.index)


def _along(axis: int, positions: Array) -> Along:
    is_run = positions[-1] - positions[0] == len(positions) - 1 and bool((np.diff(positions) == 1).all())
    return Along(axis, int(positions[0]) if is_run else positions)


_IDENTITY = [tuple(Along(axis, 0) for axis in range(ndim)) for ndim in range(65)]


class Tensor:
    """A lazy array. Its pieces cover it exactly, and are sorted by their boxes."""

    __slots__ = ("_reach", "dtype", "pieces", "shape")

    def __init__(self, dtype: DType, shape: Shape, pieces: Iterable[Piece]) -> None:
        self.dtype, self.shape = dtype, shape
        self.pieces = list(pieces)
        if len(self.pieces) > 1:
            self.pieces = _merged(sorted(self.pieces, key=lambda piece: piece.box))
        self._reach: list[int] | None = None

    @classmethod
    def of(cls, source: Source) -> "Tensor":
        shape = source.shape
        pieces = [] if 0 in shape else [Piece(boxes.whole(shape), source, _IDENTITY[len(shape)])]
        return cls(source.dtype, shape, pieces)

    @classmethod
    def filled(cls, constant: Constant, shape: Shape) -> "Tensor":
        return cls(constant.dtype, shape, [] if 0 in shape else [Piece(boxes.whole(shape), constant, ())])

    @classmethod
    def zeros(cls, dtype: DType, shape: Shape) -> "Tensor":
        return cls.filled(Constant(dtype), shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def whole_source(self) -> Source | None:
        """The source that this tensor is all of, in its own order."""
        if len(self.pieces) == 1 and (piece := self.pieces[0]).source.shape == self.shape:
            runs = all(isinstance(entry, Along) and isinstance(entry.positions, int) for entry in piece.index)
            return piece.source if runs and piece.index == _IDENTITY[len(self.shape)] else None
        return None

    def _near(self, box: Box) -> Sequence[Piece]:
        if len(self.pieces) < 8:
            return self.pieces
        if self._reach is None:
            self._reach = list(accumulate((piece.box[0][1] for piece in self.pieces), max))
        start, stop = box[0]
        last = bisect_left(self.pieces, stop, key=lambda piece: piece.box[0][0])
        return self.pieces[bisect_right(self._reach, start) : last]

    def crop(self, box: Box) -> "Tensor":
        shape = boxes.shape_of(box)
        if shape == self.shape:
            return self
        return Tensor(self.dtype, shape, [part for piece in self._near(box) if (part := piece.cropped(box))])

    def narrow(self, axis: int, start: int, stop: int) -> "Tensor":
        assert 0 <= start <= stop <= self.shape[axis], (self, axis, start, stop)
        return self.crop(boxes.with_axis(boxes.whole(self.shape), axis, start, stop))

    def split(self, axis: int, count: int) -> list["Tensor"]:
        """Equal, consecutive parts."""
        size = self.shape[axis] // count
        assert size * count == self.shape[axis], (self, axis, count)
        return [self.narrow(axis, part * size, (part + 1) * size) for part in range(count)]

    def _on_axes(self, order: Sequence[int | None]) -> "Tensor":
        """New axis i is old axis `order[i]`, or a new one of length 1. Axes left out have length 1."""
        place = {old: new for new, old in enumerate(order)}

        def follow(entry: int | Along) -> int | Along:
            if isinstance(entry, int):
                return entry
            if entry.axis in place:
                return Along(place[entry.axis], entry.positions)
            assert isinstance(entry.positions, int)
            return entry.positions

        pieces = [
            Piece(tuple([(0, 1) if old is None else box[old] for old in order]), source, tuple(map(follow, index)))
            for box, source, index in self.pieces
        ]
        return Tensor(self.dtype, tuple([1 if old is None else self.shape[old] for old in order]), pieces)

    def permute(self, order: Sequence[int]) -> "Tensor":
        assert sorted(order) == list(range(self.ndim)), (self, order)
        return self._on_axes(order)

    def transposed(self) -> "Tensor":
        """With the last two axes swapped; a vector stays as it is."""
        return self if self.ndim < 2 else self.permute([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def select(self, axis: int, position: int) -> "Tensor":
        return self.narrow(axis, position, position + 1)._on_axes([a for a in range(self.ndim) if a != axis])

    def unsqueeze(self, axis: int) -> "Tensor":
        return self._on_axes([*range(axis), None, *range(axis, self.ndim)])

    def expand(self, axis: int, size: int) -> "Tensor":
        """Repeated `size` times along a new axis."""
        single = self.unsqueeze(axis)
        pieces = [piece._replace(box=boxes.with_axis(piece.box, axis, 0, size)) for piece in single.pieces]
        return Tensor(self.dtype, (*self.shape[:axis], size, *self.shape[axis:]), pieces if size else [])

    def take(self, axis: int, positions: Sequence[int] | Array) -> "Tensor":
        """The given positions of one axis, in the given order."""
        wanted = np.asarray(positions, dtype=np.int64)
        assert not len(wanted) or 0 <= wanted.min() <= wanted.max() < self.shape[axis]
        pieces = []
        for box, source, index in self.pieces:
            start, stop = box[axis]
            for first, last in _runs(np.flatnonzero((wanted >= start) & (wanted < stop))):
                local = wanted[first:last] - start
                taken = tuple(
                    _along(
                        axis, entry.positions + local if isinstance(entry.positions, int) else entry.positions[local]
                    )
                    if isinstance(entry, Along) and entry.axis == axis
                    else entry
                    for entry in index
                )
                pieces.append(Piece(boxes.with_axis(box, axis, first, last), source, taken))
        return Tensor(self.dtype, (*self.shape[:axis], len(wanted), *self.shape[axis + 1 :]), pieces)

    def padded(self, axis: int, size: int) -> "Tensor":
        """Grown to `size` along an axis with zeros, which a derived reader ignores."""
        extra = (*self.shape[:axis], size - self.shape[axis], *self.shape[axis + 1 :])
        return concat([self, Tensor.zeros(self.dtype, extra)], axis) if extra[axis] else self

    def through(self, piece: Piece) -> "Tensor":
        """What a piece would hold if this tensor were its source."""
        hull = piece.source_box()
        result = self.crop(hull)
        axes: list[int | None] = [None] * len(piece.box)
        for axis, entry in enumerate(piece.index):
            if isinstance(entry, Along):
                axes[entry.axis] = axis
                if not isinstance(entry.positions, int):
                    result = result.take(axis, entry.positions - hull[axis][0])
        if axes != list(range(self.ndim)):
            result = result._on_axes([axis for axis in axes if axis is not None])
            for axis, (source_axis, size) in enumerate(zip(axes, boxes.shape_of(piece.box))):
                result = result.expand(axis, size) if source_axis is None else result
        return result

    def substituted(self, dtype: DType, replacement: Callable[[Source], Source]) -> "Tensor":
        """The same pieces of other sources, each shaped like the one it replaces."""
        new = {source: replacement(source) for source in dict.fromkeys(piece.source for piece in self.pieces)}
        return Tensor(dtype, self.shape, [Piece(box, new[source], index) for box, source, index in self.pieces])


def _runs(ascending: Array) -> list[tuple[int, int]]:
    """Ascending numbers as half-open runs."""
    edges = [0, *(np.flatnonzero(np.diff(ascending) != 1) + 1).tolist(), len(ascending)]
    return [(int(ascending[first]), int(ascending[last - 1]) + 1) for first, last in pairwise(edges) if first < last]


def _joined(a: Piece, b: Piece) -> Piece | None:
    """One piece for two that continue each other in the tensor and in their source."""
    differing = [axis for axis, (left, right) in enumerate(zip(a.box, b.box)) if left != right]
    if len(differing) != 1 or a.box[axis := differing[0]][1] != b.box[axis][0]:
        return None
    length = a.box[axis][1] - a.box[axis][0]
    for left, right in zip(a.index, b.index):
        if isinstance(left, int) or isinstance(right, int):
            if type(left) is not type(right) or left != right:
                return None
        elif not (isinstance(left.positions, int) and isinstance(right.positions, int)) or right != (
            left.axis,
            left.positions + length * (left.axis == axis),
        ):
            return None
    return a._replace(box=boxes.with_axis(a.box, axis, a.box[axis][0], b.box[axis][1]))


def _merged(pieces: list[Piece]) -> list[Piece]:
    merged = pieces[:1]
    for piece in pieces[1:]:
        if piece.source is merged[-1].source and (both := _joined(merged[-1], piece)):
            merged[-1] = both
        else:
            merged.append(piece)
    return merged


def placed(shape: Shape, parts: Sequence[tuple[Box, Tensor]]) -> Tensor:
    """A tensor from parts that are known to cover it exactly."""
    dtype = parts[0][1].dtype
    if any(part.dtype != dtype for _, part in parts):
        raise InputError(f"cannot join tensors of {' and '.join(sorted({part.dtype.name for _, part in parts}))}")
    if len(parts) == 1:
        return parts[0][1]
    return Tensor(dtype, shape, [piece.moved([a for a, _ in box]) for box, part in parts for piece in part.pieces])


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    first = tensors[0].shape
    assert all(t.shape[:axis] + t.shape[axis + 1 :] == first[:axis] + first[axis + 1 :] for t in tensors), tensors
    edges = [0, *accumulate(tensor.shape[axis] for tensor in tensors)]
    regions = [boxes.with_axis(boxes.whole(first), axis, start, stop) for start, stop in pairwise(edges)]
    return placed((*first[:axis], edges[-1], *first[axis + 1 :]), list(zip(regions, tensors)))


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([tensor.unsqueeze(axis) for tensor in tensors], axis)


def interleave(tensors: Sequence[Tensor], groups: int, axis: int = 0) -> Tensor:
    """Cut each tensor into `groups` runs, and join run 0 of each, then run 1 of each, and so on."""
    return concat([run for runs in zip(*(tensor.split(axis, groups) for tensor in tensors)) for run in runs], axis)


def turned(piece: Piece, stored: Tensor) -> list[tuple[Box, Tensor]]:
    """Turn a piece around: the regions of its source, as parts of the `stored` tensor that it describes."""
    part = stored.crop(piece.box)
    followed = [entry.axis if isinstance(entry, Along) else None for entry in piece.index]
    copies = [part]
    for axis, size in enumerate(part.shape):
        if axis not in followed and size > 1:
            copies = [copy.narrow(axis, position, position + 1) for copy in copies for position in range(size)]
    hull = piece.source_box()
    regions = [(hull, copy if followed == list(range(copy.ndim)) else copy._on_axes(followed)) for copy in copies]
    for axis, entry in enumerate(piece.index):
        if isinstance(entry, Along) and not isinstance(entry.positions, int):
            order = np.argsort(entry.positions, kind="stable")
            edges = list(accumulate((stop - start for start, stop in _runs(entry.positions[order])), initial=0))
            regions = [
                (boxes.with_axis(box, axis, *run), region.take(axis, order[first:last]))
                for box, region in regions
                for run, (first, last) in zip(_runs(entry.positions[order]), pairwise(edges))
            ]
    return regions
