"""Quantised tensors. Their scales belong to the source, so they follow every cut and fusion by themselves."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from reshard.errors import DoesNotFitError, InputError
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.dtypes import F8_E4M3
from reshard.tensors.ops import Same
from reshard.tensors.sources import Array, Computed
from reshard.tensors.tensor import Along, Piece, Tensor, placed
from reshard.units import ceil_div

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

# DeepSeek's block, which `--dtype fp8` makes too.
BLOCK = (128, 128)
# The edge of a block that spans its axis, however that is cut: both axes per tensor, and the last per channel.
WHOLE = 1 << 62

_WAY_OUT = "--dtype bf16 dequantises it"


class Spelling(NamedTuple):
    """How a file holds a weight's scales: under which last name, and less how many of their grid's last axes."""

    leaf: str = "weight_scale_inv"
    squeezed: int = 0


class Scaled(Computed):
    """FP8 `codes`, each worth itself times the scale of its `block`. As bytes, it is the codes.

    `attached` holds single values that every part of the weight keeps, such as `input_scale`, by their last names.
    Sources with the same `module` are segments of one weight.
    """

    __slots__ = ("attached", "block", "codes", "module", "scales", "spelling")
    uses_torch = False

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        block: Shape,
        spelling: Spelling = Spelling(),  # noqa: B008
        attached: Mapping[str, Tensor] = {},
        module: str | None = None,
    ) -> None:
        self.dtype, self.shape = codes.dtype, codes.shape
        self.codes, self.scales, self.block = codes, scales, block
        self.spelling, self.attached, self.module = spelling, attached, module

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.codes.crop(box)]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        return arrays[0]


def is_scaled(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 1 and any(isinstance(piece.source, Scaled) for piece in tensor.pieces)


def is_block_fp8(tensor: Tensor) -> bool:
    """Whether it is what quantising makes, and what DeepSeek's own code reads."""
    sources = (piece.source for piece in tensor.pieces)
    return tensor.dtype == F8_E4M3 and all(isinstance(s, Scaled) and s.block[-2:] == BLOCK for s in sources)


def grid_of(shape: Shape, block: Shape) -> Shape:
    return tuple([ceil_div(size, edge) for size, edge in zip(shape, block)])


def on_grid(box: Box, block: Shape) -> Box:
    """The scales of the blocks that a box touches."""
    return tuple([(start // edge, ceil_div(stop, edge)) for (start, stop), edge in zip(box, block)])


def split_scales(name: str, tensor: Tensor) -> tuple[Tensor, Tensor, Shape]:
    """A quantised tensor's codes, scales and block."""
    whole = as_scaled(name, tensor)
    return whole.codes, whole.scales, whole.block


def as_scaled(name: str, tensor: Tensor) -> Scaled:
    """A quantised tensor as one source, with a grid of its own. A cut or a seam inside a block is refused here."""
    if isinstance(source := tensor.whole_source(), Scaled):
        return source
    codes, blocks = [], set()
    scales: dict[Box, list[tuple[Scaled, Tensor]]] = {}
    for piece in tensor.pieces:
        if not isinstance(source := piece.source, Scaled):
            raise DoesNotFitError(f"{name} would be only partly quantised; {_WAY_OUT}")
        block, grid_piece = _grid_piece(name, piece, source, tensor.shape)
        blocks.add(block)
        codes.append((piece.box, source.codes.through(piece)))
        scales.setdefault(grid_piece.box, []).append((source, source.scales.through(grid_piece)))
    sources = [source for users in scales.values() for source, _ in users]
    if len(blocks) > 1 or len({frozenset(source.attached) for source in sources}) > 1:
        raise InputError(f"{name} would join weights that are quantised in different ways; {_WAY_OUT}")
    first, block = sources[0], blocks.pop()
    grid = placed(grid_of(tensor.shape, block), [(box, _shared(name, "scale", users)) for box, users in scales.items()])
    attached = {leaf: _shared(name, leaf, [(s, s.attached[leaf]) for s in sources]) for leaf in first.attached}
    return Scaled(placed(tensor.shape, codes), grid, block, first.spelling, attached, first.module)


def _shared(name: str, what: str, users: Sequence[tuple[Scaled, Tensor]]) -> Tensor:
    """The one value of several pieces. They must be of one weight, whose segments each store a copy."""
    copies = dict(users)
    if len(copies) == 1:
        return users[0][1]
    if len({source.module or source for source in copies}) > 1:
        raise InputError(f"{name} would join weights that each have their own {what}; {_WAY_OUT}")
    return Tensor.of(Same(f"the {what} of {name}", list(copies.values())))


def _grid_piece(name: str, piece: Piece, source: Scaled, shape: Shape) -> tuple[Shape, Piece]:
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
        if edge in (1, WHOLE):
            index.append(entry if edge == 1 else Along(entry.axis, 0))
        elif on_edges and isinstance(entry.positions, int) and entry.positions % edge == 0:
            index.append(Along(entry.axis, entry.positions // edge))
        else:
            raise DoesNotFitError(f"{name} would be cut inside an FP8 block of {edge}; {_WAY_OUT}")
    return tuple(block), Piece(on_grid(piece.box, tuple(block)), source, tuple(index))


def combine_scaled(name: str, copies: Sequence[Tensor], combine: Callable[[str, Sequence[Tensor]], Tensor]) -> Tensor:
    """One quantised tensor for several copies: `combine` is applied to their codes, and to their scales."""
    wholes = [as_scaled(name, copy) for copy in copies]
    if len({(whole.block, frozenset(whole.attached)) for whole in wholes}) > 1:
        raise InputError(f"the copies of {name} are quantised in different ways")
    first = wholes[0]
    codes, scales = combine(name, [w.codes for w in wholes]), combine(name, [w.scales for w in wholes])
    attached = {leaf: combine(name, [w.attached[leaf] for w in wholes]) for leaf in first.attached}
    return Tensor.of(Scaled(codes, scales, first.block, first.spelling, attached, first.module))
