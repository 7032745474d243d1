"""Reading a layout by running its writer on placeholders, and turning every piece around."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from reshard.containers.fetch import materialise
from reshard.errors import DoesNotFitError, InputError, listed
from reshard.families.model import Model
from reshard.families.schema import HEAD, Slot
from reshard.layouts.base import Named
from reshard.layouts.source import Source
from reshard.tensors.assemble import Region, assemble
from reshard.tensors.boxes import Box, shape_of
from reshard.tensors.dtypes import F32
from reshard.tensors.ops import total
from reshard.tensors.sources import Constant, Invertible
from reshard.tensors.sources import Source as TensorSource
from reshard.tensors.tensor import Piece, Tensor, turned

# Stored tensors by file, or by whatever else names a rank in a message.
Files = Mapping[str, Mapping[str, Tensor]]


class Placeholder(TensorSource):
    """Stands for a slot whose values are not known yet. Its dtype means nothing."""

    __slots__ = ("optional", "regions", "summed")

    def __init__(self, shape: tuple[int, ...], optional: bool = False) -> None:
        self.dtype, self.shape, self.optional = F32, shape, optional
        self.regions: list[Region] = []
        self.summed = False


def skeleton(model: Model, head: bool) -> Model:
    """The model that a config describes, with placeholders in its slots."""
    shapes = {axes: tuple(axis.size for axis in axes) for axes in set(model.axes.values())}
    slots = {slot: axes for slot, axes in model.axes.items() if head or slot != HEAD}
    optional = {row.role for row in model.family.rows if row.optional} if model.family else set()
    return model.but(
        tensors={slot: Tensor.of(Placeholder(shapes[axes], slot.role in optional)) for slot, axes in slots.items()}
    )


@contextmanager
def sizes_as_stored(source: Source) -> Iterator[None]:
    """Around a forward run at a checkpoint's own parallel sizes, where a misfit is no fault of the user's flags."""
    try:
        yield
    except DoesNotFitError as error:
        cause = str(error).partition("valid sizes")[0].strip("; \n").removeprefix("--")
        raise InputError(f"{source.folder} does not match its config: its {cause}") from None


def read_back(
    source: Source,
    model: Model,
    forward: Callable[[Model], Files],
    stored: Files,
    omitted: Mapping[Slot, Box] | None = None,
) -> Model:
    """Fill a `skeleton`'s slots from the files that `forward` would make of it.

    Refuses what is missing or of another shape. What `forward` does not make is returned among the extras.
    A slot that `forward` leaves out entirely is left out of the result; the caller supplies it or drops it.
    So is one of an optional row that the files lack. The regions that the format has `omitted` are read as zeros.
    """
    with sizes_as_stored(source):
        expected = forward(model)
    missing, misshapen = [], []
    for file, tensors in expected.items():
        held = stored.get(file, {})
        for name, pattern in tensors.items():
            if (tensor := held.get(name)) is None:
                if not _is_optional(pattern):
                    missing.append(_located(name, file, stored))
            elif tensor.shape != pattern.shape:
                misshapen.append(f"{_located(name, file, stored)} is {list(tensor.shape)}, not {list(pattern.shape)}")
            else:
                for piece in pattern.pieces:
                    _turn(name, piece, tensor, summed=False)
    copies: dict[str, list[Tensor]] = {}
    for file, tensors in stored.items():
        for name in tensors.keys() - expected.get(file, {}).keys():
            copies.setdefault(name, []).append(tensors[name])
    if missing or misshapen:
        raise InputError(_mismatch(source, missing, misshapen, sorted(copies)))
    extras: Named = {name: source.combine(name, copies[name]) for name in sorted(copies)}
    filled = {slot: _filled(source, model, slot, (omitted or {}).get(slot)) for slot in model.tensors}
    return model.but(tensors={slot: tensor for slot, tensor in filled.items() if tensor}, extras=extras)


def read_whole(source: Source, model: Model, forward: Callable[[Model], Named], stored: Named) -> Model:
    """`read_back` for a layout with one set of names."""
    return read_back(source, model, lambda slots: {"": forward(slots)}, {"": stored})


def _is_optional(pattern: Tensor) -> bool:
    return isinstance(origin := pattern.whole_source(), Placeholder) and origin.optional


def _located(name: str, file: str, stored: Files) -> str:
    return f"{name} in {file}" if len(stored) > 1 else name


def _mismatch(source: Source, missing: list[str], misshapen: list[str], unknown: list[str]) -> str:
    faults = [f"{source.folder} does not match its config."]
    if missing:
        faults.append(f"These tensors are missing:{listed(missing)}")
    if misshapen:
        faults.append(f"These have other shapes than the config gives:{listed(misshapen)}")
    if missing and unknown:
        faults.append(f"These are not known; --select PREFIX or --rename OLD=NEW changes names:{listed(unknown, 4)}")
    return "\n".join(faults)


def _turn(name: str, piece: Piece, stored: Tensor, summed: bool) -> None:
    origin = piece.source
    if isinstance(origin, Placeholder):
        origin.regions += turned(piece, stored)
        origin.summed |= summed
    elif isinstance(origin, Constant):
        if origin.checked and (materialise(stored.crop(piece.box)) != origin.bits).any():
            raise InputError(f"{name} holds other values than its layout prescribes")
    else:
        assert isinstance(origin, Invertible), f"{type(origin).__name__} does not declare how {name} is read"
        undone = origin.undo(stored.crop(piece.box))
        for inner in origin.operand.through(piece).pieces:
            _turn(name, inner, undone, summed or origin.summed)


def _filled(source: Source, model: Model, slot: Slot, omitted: Box | None) -> Tensor | None:
    if not (tensor := model.tensors[slot]).pieces:
        return Tensor(F32, tensor.shape, [])
    placeholder = tensor.pieces[0].source
    if not isinstance(placeholder, Placeholder):
        return tensor
    if not (regions := placeholder.regions):
        return None
    if omitted:
        regions = [*regions, (omitted, Tensor.zeros(regions[0][1].dtype, shape_of(omitted)))]
    if len(regions) == 1 and regions[0][1].shape == tensor.shape:
        return regions[0][1]
    combine = total if placeholder.summed else source.combine
    return assemble(model.name_of(slot), regions[0][1].dtype, tensor.shape, regions, combine)
