"""Quantised tensors. Their scales belong to the source, so they follow every cut and fusion by themselves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from reshard.errors import DoesNotFitError, InputError
from reshard.tensors import boxes
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.sources import Array, Computed
from reshard.tensors.tensor import Along, Piece, Tensor, placed
from reshard.units import ceil_div

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context


class Scaled(Computed):
    """FP8 `codes`, each worth itself times the scale of its `block`. As bytes, it is the codes."""

    uses_torch = False

    def __init__(self, codes: Tensor, scales: Tensor, block: Shape) -> None:
        super().__init__(codes.dtype, codes.shape)
        self.codes, self.scales, self.block = codes, scales, block

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.codes.crop(box)]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        return arrays[0]


def is_scaled(tensor: Tensor) -> bool:
    return any(isinstance(piece.source, Scaled) for piece in tensor.pieces)


def grid_of(shape: Shape, block: Shape) -> Shape:
    return tuple([ceil_div(size, edge) for size, edge in zip(shape, block)])


def split_scales(name: str, tensor: Tensor) -> tuple[Tensor, Tensor, Shape]:
    """A quantised tensor's codes, scales and block. A cut or a seam inside a block is refused here."""
    if isinstance(source := tensor.whole_source(), Scaled):
        return source.codes, source.scales, source.block
    codes, scales, blocks = [], [], set()
    for piece in tensor.pieces:
        if not isinstance(piece.source, Scaled):
            raise InputError(f"{name} would be only partly quantised; --dtype bf16 dequantises it")
        block, on_grid = _on_grid(name, piece, piece.source, tensor.shape)
        blocks.add(block)
        codes.append((piece.box, piece.source.codes.through(piece)))
        scales.append((on_grid.box, piece.source.scales.through(on_grid)))
    if len(blocks) > 1:
        raise InputError(f"{name} would mix blocks of different sizes; --dtype bf16 dequantises it")
    return placed(tensor.shape, codes), placed(grid_of(tensor.shape, block), scales), block


def _on_grid(name: str, piece: Piece, source: Scaled, shape: Shape) -> tuple[Shape, Piece]:
    """The block along the tensor's axes, and the piece of the scale grid that matches a piece of the codes."""
    block = [1] * len(shape)
    index: list[int | Along] = []
    for entry, edge in zip(piece.index, source.block):
        if isinstance(entry, int):
            index.append(entry // edge)
            continue
        block[entry.axis] = edge
        start, stop = piece.box[entry.axis]
        on_edges = start % edge == 0 and (stop % edge == 0 or stop == shape[entry.axis])
        if edge > 1 and not (on_edges and isinstance(entry.positions, int) and entry.positions % edge == 0):
            raise DoesNotFitError(f"{name} would be cut inside an FP8 block of {edge}; --dtype bf16 dequantises it")
        index.append(Along(entry.axis, entry.positions // edge))
    box = tuple([(start // edge, ceil_div(stop, edge)) for (start, stop), edge in zip(piece.box, block)])
    assert boxes.volume(box)
    return tuple(block), Piece(box, source.scales.pieces[0].source, tuple(index))
