"""One tensor from regions that may repeat, overlap or leave holes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from reshard.errors import InputError
from reshard.storage.base import File
from reshard.tensors import boxes
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.dtypes import DType
from reshard.tensors.ops import Same
from reshard.tensors.quantised import combine_scaled, is_scaled
from reshard.tensors.sources import Enclosed, Stored
from reshard.tensors.tensor import Tensor, placed

Region = tuple[Box, Tensor]
# Makes one tensor of those that cover the same region.
Combine = Callable[[str, Sequence[Tensor]], Tensor]

MAX_CELLS = 1_000_000


def replicas(name: str, copies: Sequence[Tensor]) -> Tensor:
    """The first copy, which the task that reads it compares with the others, bit for bit."""
    if len(copies) == 1:
        return copies[0]
    if len({copy.dtype for copy in copies}) > 1:
        raise InputError(f"the copies of {name} have different dtypes")
    if is_scaled(copies[0]):
        return combine_scaled(name, copies, replicas)
    distinct = list({_place(copy): copy for copy in copies}.values())
    return distinct[0] if len(distinct) == 1 else Tensor.of(Same(name, distinct))


def _place(tensor: Tensor) -> tuple[File, int, Shape] | Tensor:
    """A key that is equal for two views of the same stored bytes, such as tied weights in one storage."""
    source = tensor.whole_source()
    is_plain = isinstance(source, Stored) and not isinstance(source, Enclosed)
    return (source.file, source.byte_offset, source.strides) if isinstance(source, Stored) and is_plain else tensor


def disjoint(name: str, copies: Sequence[Tensor]) -> Tensor:
    """For formats that store every region once."""
    if len(copies) > 1:
        raise InputError(f"{name} has chunks that overlap")
    return copies[0]


def assemble(name: str, dtype: DType, shape: Shape, regions: Sequence[Region], combine: Combine = replicas) -> Tensor:
    """Refuses a region out of bounds or of another dtype, and a hole."""
    everything = boxes.whole(shape)
    if len(regions) == 1 and regions[0][0] == everything and regions[0][1].dtype == dtype:
        return regions[0][1]
    by_box: dict[Box, list[Tensor]] = {}
    for box, part in regions:
        if part.dtype != dtype:
            raise InputError(f"{name} is stored partly as {dtype} and partly as {part.dtype}")
        if part.numel and (len(box) != len(shape) or boxes.intersect(box, everything) != box):
            raise InputError(f"{name} has the shape {list(shape)}, but a part of it lies at {_shown(box)}")
        if part.numel:
            by_box.setdefault(box, []).append(part)
    if 0 in shape:
        return Tensor(dtype, shape, [])
    return placed(shape, [(cell, combine(name, copies)) for cell, copies in _cells(name, shape, by_box)])


def _cells(name: str, shape: Shape, by_box: dict[Box, list[Tensor]]) -> Iterator[tuple[Box, list[Tensor]]]:
    """Cut the tensor at every edge of every region, and give each cell with what covers it."""
    edges = [sorted({0, size, *(edge for box in by_box for edge in box[axis])}) for axis, size in enumerate(shape)]
    if boxes.volume(tuple((1, len(cuts)) for cuts in edges)) > MAX_CELLS:
        raise InputError(f"{name} is cut into more than {MAX_CELLS:,} cells")

    def cells_in(box: Box) -> Iterator[Box]:
        spans = [
            cuts[bisect_left(cuts, start) : bisect_left(cuts, stop) + 1] for cuts, (start, stop) in zip(edges, box)
        ]
        return product(*(zip(cuts, cuts[1:]) for cuts in spans))  # noqa: RUF007

    covering: dict[Box, list[Box]] = {}
    for box in by_box:
        for cell in cells_in(box):
            covering.setdefault(cell, []).append(box)
    for cell in cells_in(boxes.whole(shape)):
        if cell not in covering:
            raise InputError(f"{name} {list(shape)} has a hole: nothing is stored for {_shown(cell)}")
        yield cell, [part.crop(boxes.within(cell, box)) for box in covering[cell] for part in by_box[box]]


def _shown(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"
