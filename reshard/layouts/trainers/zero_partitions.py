"""ZeRO's flat vectors, and the parameters that lie in them with no regard for rows."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod

from reshard.errors import InputError
from reshard.layouts.base import Named
from reshard.tensors import boxes
from reshard.tensors.boxes import Shape
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor, placed
from reshard.units import ceil_div

# The elements [start, stop) of a vector.
Run = tuple[Stored, int, int]


def shaped(name: str, shape: Shape, runs: Sequence[Run]) -> Tensor:
    """A parameter from its elements in row-major order. What follows its last one is padding."""
    regions, position, numel = [], 0, prod(shape)
    for vector, start, stop in runs:
        if len(vector.shape) != 1 or (vector.shape[0] > 1 and vector.strides != (1,)):
            raise InputError(f"{vector.file.shown} does not hold {name} in a flat vector")
        for box in boxes.flat_boxes(shape, position, min(position + stop - start, numel)):
            byte_offset = vector.byte_offset + start * vector.dtype.itemsize
            regions.append((box, Tensor.of(Stored(vector.file, byte_offset, vector.dtype, boxes.shape_of(box)))))
            start, position = start + boxes.volume(box), position + boxes.volume(box)
    if position != numel:
        raise InputError(f"{name} {list(shape)} has a hole: only {position:,} of its {numel:,} elements are stored")
    return placed(shape, regions) if regions else Tensor(runs[0][0].dtype, shape, [])


def joined(name: str, shape: Shape, vectors: Sequence[Stored]) -> Tensor:
    """A parameter that has vectors of its own, one for each rank."""
    if any(prod(vector.shape) != ceil_div(prod(shape), len(vectors)) for vector in vectors):
        raise InputError(f"the parts of {name} do not make up {list(shape)}; are the files from different saves?")
    return shaped(name, shape, [(vector, 0, prod(vector.shape)) for vector in vectors])


def _mismatch(vector: Stored, needed: int, stored: int) -> InputError:
    return InputError(
        f"{vector.file.shown}: the model file lists a group of {needed:,} elements, and {stored:,} are stored; "
        "are the files from different saves, or were the masters offloaded to NVMe?"
    )


def by_group(shapes: Mapping[str, Shape], gaps: Sequence[int], vectors: Sequence[Stored]) -> Named:
    """Stages 1 and 2: a group's parameters lie end to end, each followed by its gap, and the ranks cut the whole."""
    edges = [0, *accumulate(prod(vector.shape) for vector in vectors)]
    starts = [0, *accumulate(prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True))]
    # A rank's share is even. The padding at the end of the group may have been cut off.
    share = 2 * ceil_div(starts[-1], 2 * len(vectors))
    ends = [min(rank * share, edges[-1]) for rank in range(len(edges))]
    if edges != ends or edges[-1] < starts[-1] - sum(gaps[-1:]):
        odd = next((rank for rank in range(len(vectors)) if edges[rank + 1] != ends[rank + 1]), -1)
        raise _mismatch(vectors[odd], starts[-1], edges[-1])

    def runs(start: int, stop: int) -> Iterator[Run]:
        for rank in range(min(bisect_right(edges, start), len(vectors)) - 1, len(vectors)):
            yield vectors[rank], max(start - edges[rank], 0), min(stop, edges[rank + 1]) - edges[rank]
            if stop <= edges[rank + 1]:
                return

    return {
        name: shaped(name, shape, list(runs(start, start + prod(shape))))
        for (name, shape), start in zip(shapes.items(), starts)
    }


def by_parameter(shapes: Mapping[str, Shape], vectors: Sequence[Stored]) -> Named:
    """Stage 3: the ranks cut each parameter into equal parts, and a rank's parts lie end to end."""
    edges = [0, *accumulate(ceil_div(prod(shape), len(vectors)) for shape in shapes.values())]
    for vector in vectors:
        if prod(vector.shape) != edges[-1]:
            raise _mismatch(vector, edges[-1], prod(vector.shape))
    return {
        name: shaped(name, shape, [(vector, start, stop) for vector in vectors])
        for (name, shape), start, stop in zip(shapes.items(), edges, edges[1:])
    }
