"""Turning a lazy tensor into an array: what it needs from storage, and how its pieces are put together."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import product
from math import prod

import numpy as np

from reshard.tensors import boxes
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.dtypes import DType
from reshard.tensors.sources import Array, Computed, Constant, Prepared, Source, Stored
from reshard.tensors.tensor import Along, Piece, Tensor
from reshard.units import ALIGNMENT, MIB, ceil_div

Need = tuple[Stored | Prepared, Box]

# What one evaluation at a time may keep beside its inputs: temporaries, and recently computed tiles.
SCRATCH_NBYTES = 8 * MIB
TILE_CACHE_NBYTES = 8 * MIB
_TRANSPOSE_EDGE = 256


def _tiles(source: Computed, box: Box) -> Iterator[Box]:
    assert source.tile is not None
    return product(
        *(
            [(at, min(at + edge, size)) for at in range(start // edge * edge, stop, edge)]
            for (start, stop), edge, size in zip(box, source.tile, source.shape)
        )
    )


def _widened(source: Computed, box: Box) -> Box:
    if source.tile is None:
        return box
    return tuple(
        (start // edge * edge, min(size, ceil_div(stop, edge) * edge))
        for (start, stop), edge, size in zip(box, source.tile, source.shape)
    )


def needs(tensor: Tensor, found: list[Need] | None = None) -> list[Need]:
    """Every box of a stored or prepared array that evaluating the tensor reads."""
    found = [] if found is None else found
    for piece in tensor.pieces:
        source = piece.source
        if isinstance(source, Stored | Prepared):
            found.append((source, piece.source_box()))
        elif isinstance(source, Computed):
            for operand in source.inputs(_widened(source, piece.source_box())):
                needs(operand, found)
    return found


def uses_torch(tensor: Tensor) -> bool:
    computed = ((piece.source, piece) for piece in tensor.pieces if isinstance(piece.source, Computed))
    return any(
        source.uses_torch or any(map(uses_torch, source.inputs(_widened(source, piece.source_box()))))
        for source, piece in computed
    )


def row_grain(tensor: Tensor) -> int:
    """Cuts between rows at multiples of this make no tile of a computation be computed twice."""
    grain = 1
    for piece in tensor.pieces[:1]:
        if isinstance(source := piece.source, Computed):
            rows = [a for a, e in enumerate(piece.index) if isinstance(e, Along) and e.axis == tensor.ndim - 2]
            if source.tile is not None:
                return source.tile[rows[0]] if rows else 1
            for operand in source.inputs(piece.source_box())[:1]:
                grain = row_grain(operand) if rows == [operand.ndim - 2] else 1
    return grain


def copy_into(out: Array, array: Array) -> None:
    if array.ndim < 2 or array.strides[-1] <= array.itemsize or prod(array.shape[-2:]) < 16 * _TRANSPOSE_EDGE:
        np.copyto(out, array)
        return
    # A transpose. Source rows that lie a power of two apart evict each other from the cache, so each block is
    # first copied into rows that lie an odd number of cache lines apart. That is four times as fast.
    source, edge = np.broadcast_to(array, out.shape).swapaxes(-1, -2), _TRANSPOSE_EDGE
    staging = np.empty((edge, edge + 64 // array.itemsize), array.dtype)
    rows, columns = (range(0, size, edge) for size in source.shape[-2:])
    for outer, row, column in product(np.ndindex(out.shape[:-2]), rows, columns):
        block = source[outer][row : row + edge, column : column + edge]
        staged = staging[: block.shape[0], : block.shape[1]]
        np.copyto(staged, block)
        out[outer][column : column + edge, row : row + edge] = staged.T


class Context:
    """Evaluates tensors on one thread. `fetch` gives a box of a stored or prepared array."""

    def __init__(
        self, fetch: Callable[[Stored | Prepared, Box], Array], device: str = "cpu", scratch: Array | None = None
    ) -> None:
        self.fetch, self.device = fetch, device
        self._scratch = np.empty(SCRATCH_NBYTES, np.uint8) if scratch is None else scratch
        self._used = 0
        self._tiles: OrderedDict[tuple[Source, Box], Array] = OrderedDict()
        self._tiles_nbytes = 0

    def scratch(self, dtype: DType, shape: Shape) -> Array:
        """An uninitialised array that lasts until the next `evaluate`. Reusing memory saves its page faults."""
        start, nbytes = self._used, prod(shape) * dtype.itemsize
        if start + nbytes > len(self._scratch):
            return np.empty(shape, dtype.bits)
        self._used += ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
        return np.ndarray(shape, dtype.bits, self._scratch, start)

    def evaluate(self, tensor: Tensor) -> Array:
        """The tensor as a contiguous array, valid until the next call. Bytes that only move are not copied."""
        self._used = 0
        array = self._value(tensor, None)
        if not array.flags.c_contiguous:
            out = self.scratch(tensor.dtype, tensor.shape)
            copy_into(out, array)
            return out
        return array

    def evaluate_into(self, tensor: Tensor, out: Array) -> None:
        self._used = 0
        if (array := self._value(tensor, out)) is not out:
            copy_into(out, array)

    def _value(self, tensor: Tensor, out: Array | None) -> Array:
        if len(tensor.pieces) == 1:
            return self._piece(tensor.pieces[0], out)
        out = self.scratch(tensor.dtype, tensor.shape) if out is None else out
        for piece in tensor.pieces:
            mark, region = self._used, out[boxes.slices(piece.box)]
            if (array := self._piece(piece, region)) is not region:
                copy_into(region, array)
            self._used = mark
        return out

    def _piece(self, piece: Piece, out: Array | None) -> Array:
        source, shape, hull = piece.source, boxes.shape_of(piece.box), piece.source_box()
        if isinstance(source, Constant):
            return np.broadcast_to(np.array(source.bits, source.dtype.bits), shape)
        in_order = len(shape) == len(hull) and all(
            isinstance(entry, Along) and entry.axis == axis and isinstance(entry.positions, int)
            for axis, entry in enumerate(piece.index)
        )
        if isinstance(source, Computed):
            array = self._computed(source, hull, out if in_order else None)
        else:
            assert isinstance(source, Stored | Prepared), source
            array = self.fetch(source, hull)
        if in_order:
            return array
        followed = []
        for axis, entry in enumerate(piece.index):
            if isinstance(entry, Along):
                followed.append((entry.axis, axis))
                if not isinstance(entry.positions, int):
                    array = array[(slice(None),) * axis + (entry.positions - hull[axis][0],)]
        order = [axis for _, axis in sorted(followed)]
        array = array.transpose(order + [axis for axis in range(len(hull)) if axis not in order])
        kept = dict(followed)
        array = array.reshape([size if axis in kept else 1 for axis, size in enumerate(shape)])
        return array if array.shape == shape else np.broadcast_to(array, shape)

    def _computed(self, source: Computed, box: Box, out: Array | None) -> Array:
        if source.tile is None:
            return source.compute(box, [self._value(operand, None) for operand in source.inputs(box)], out, self)
        tiles = list(_tiles(source, box))
        if len(tiles) == 1:
            return self._tile(source, tiles[0])[boxes.slices(boxes.within(box, tiles[0]))]
        out = self.scratch(source.dtype, boxes.shape_of(box)) if out is None else out
        for tile in tiles:
            common = boxes.intersect(box, tile)
            assert common is not None
            values = self._tile(source, tile)[boxes.slices(boxes.within(common, tile))]
            out[boxes.slices(boxes.within(common, box))] = values
        return out

    def _tile(self, source: Computed, tile: Box) -> Array:
        if (array := self._tiles.get((source, tile))) is None:
            mark, array = self._used, np.empty(boxes.shape_of(tile), source.dtype.bits)
            result = source.compute(tile, [self._value(operand, None) for operand in source.inputs(tile)], array, self)
            if result is not array:
                np.copyto(array, result)
            self._used = mark
            self._tiles[source, tile] = array
            self._tiles_nbytes += array.nbytes
            while self._tiles_nbytes > TILE_CACHE_NBYTES and len(self._tiles) > 2:
                self._tiles_nbytes -= self._tiles.popitem(last=False)[1].nbytes
        return array
