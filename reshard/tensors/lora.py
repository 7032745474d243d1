"""A weight with low-rank updates added: computed in F32, in tiles that the weight's shape fixes, and rounded once."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reshard.errors import ValuesError
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.dtypes import F32, DType
from reshard.tensors.evaluate import Context, needs
from reshard.tensors.sources import Array, Computed, Prepared, Source, Stored
from reshard.tensors.tensor import Tensor
from reshard.units import ALIGNMENT

if TYPE_CHECKING:
    import torch

# A tile's F32 values stay in the processor's cache, and a row of tiles stays in the evaluator's.
_TILE_NUMEL = 1 << 18
_BAND_NUMEL = 1 << 20
_TILE_COLUMNS = 4096


class Update(NamedTuple):
    """`scale * left @ right`, in the orientation of the stored weight."""

    left: Tensor
    right: Tensor
    scale: float

    def factors(self, box: Box) -> list[Tensor]:
        return [self.left.narrow(0, *box[0]), self.right.narrow(1, *box[1])]


class Lengths(NamedTuple):
    """DoRA: each row (axis 0) or column (axis 1) of the updated weight is scaled to this L2 norm."""

    wanted: Tensor
    axis: int


def _rows(numel: int, width: int) -> int:
    """A power of two, so that the usual cuts between ranks fall between tiles."""
    return 1 << max(0, (numel // width).bit_length() - 1)


def _in_f32(array: Array, dtype: DType, context: Context) -> "torch.Tensor":
    """A contiguous copy. BLAS may add in another order at another alignment, so that is fixed too."""
    from reshard.tensors.kernels import as_torch

    room = context.scratch(F32, (array.size + ALIGNMENT // F32.itemsize,))
    start = -room.ctypes.data % ALIGNMENT // F32.itemsize
    return as_torch(room[start : start + array.size].reshape(array.shape), F32).copy_(as_torch(array, dtype))


class Adapted(Computed):
    """`base` plus the `updates`, at the given `lengths`. With no updates, it is `base` rounded to `dtype`."""

    def __init__(
        self, name: str, base: Tensor, dtype: DType, updates: Sequence[Update] = (), lengths: Lengths | None = None
    ) -> None:
        super().__init__(dtype, base.shape)
        self.name, self.base, self.updates, self.lengths = name, base, updates, lengths
        self.norms: Tensor | None = None
        if updates:
            width = base.shape[1]
            columns = width if lengths and lengths.axis == 0 else min(width, _TILE_COLUMNS)
            self.tile = (min(_rows(_TILE_NUMEL, columns), _rows(_BAND_NUMEL, width)), columns)
        if lengths and lengths.axis == 1:
            # One job may merge several adapters into tensors of one name.
            files = sorted({source.file.shown for source, _ in needs(lengths.wanted) if isinstance(source, Stored)})
            self.norms = Tensor.of(_ColumnNorms(f"norms:{name}:{files}", Adapted(name, base, F32, updates)))

    def to(self, dtype: DType) -> "Adapted":
        """The same exact values, rounded to another type."""
        other = Adapted(self.name, self.base, dtype, self.updates, self.lengths)
        other.norms = self.norms
        return other

    def inputs(self, box: Box) -> Sequence[Tensor]:
        found = [self.base.crop(box), *(factor for update in self.updates for factor in update.factors(box))]
        if self.lengths:
            vectors = [self.lengths.wanted, *([self.norms] if self.norms else [])]
            found += [vector.narrow(0, *box[self.lengths.axis]) for vector in vectors]
        return found

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: Context) -> Array:
        from reshard.tensors import kernels

        given = iter(arrays)
        exact = _in_f32(next(given), self.base.dtype, context)
        for left, right, scale in self.updates:
            factors = [_in_f32(next(given), factor.dtype, context) for factor in (left, right)]
            exact.addmm_(*factors, alpha=scale)
        if self.lengths:
            wanted = _in_f32(next(given), self.lengths.wanted.dtype, context)
            norms = _in_f32(next(given), F32, context) if self.norms else exact.norm(dim=1)
            if not norms.all():
                raise ValuesError(f"{self.name} has a row or column of zeros, which DoRA cannot scale to its length")
            exact.mul_((wanted / norms).unsqueeze(1 - self.lengths.axis))
        out = context.scratch(self.dtype, arrays[0].shape) if out is None else out
        kernels.cast(self.name, kernels.as_array(exact), F32, out, self.dtype, context)
        return out


class _ColumnNorms(Prepared):
    """A column runs through every band of rows, so its norm is found before any band is written."""

    def __init__(self, key: str, matrix: Adapted) -> None:
        super().__init__(key, F32, matrix.shape[1:])
        self.matrix = Tensor.of(matrix)

    def inputs(self) -> Sequence[Tensor]:
        return [self.matrix]

    def prepare(self, fetch: Callable[[Tensor], Array], device: str) -> Array:
        squares = np.zeros(self.shape, np.float64)
        for start, stop in _bands(self.matrix.shape):
            squares += np.square(fetch(self.matrix.narrow(0, start, stop)).view(np.float32), dtype=np.float64).sum(0)
        return np.sqrt(squares).astype(np.float32).view(F32.bits)


def _bands(shape: Shape) -> Iterator[tuple[int, int]]:
    rows = _rows(_BAND_NUMEL, prod(shape[1:]))
    return ((start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def rounded_anew(tensor: Tensor, dtype: DType) -> Tensor | None:
    """A tensor of adapted weights in another type, still rounded only once. None for any other tensor."""
    sources: dict[Source, Source]
    sources = {piece.source: piece.source.to(dtype) for piece in tensor.pieces if isinstance(piece.source, Adapted)}
    if not sources or any(piece.source not in sources for piece in tensor.pieces):
        return None
    return tensor.substituted(dtype, sources.__getitem__)
