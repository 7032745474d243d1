"""Where a rank's pickled `DTensor` or `ShardedTensor` lies in the whole."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from reshard.containers.pickles import Call, Global
from reshard.containers.records import counts
from reshard.containers.torch_files import plain_tensor
from reshard.errors import InputError
from reshard.tensors import boxes
from reshard.tensors.boxes import Box, Shape
from reshard.units import ceil_div


class Held(NamedTuple):
    """The whole tensor's shape, and the rank's parts of it as pickled plain tensors."""

    shape: Shape
    parts: list[tuple[Box, Any]]


def _fields(state: Any) -> dict[str, Any]:
    """An object's attributes, which are pickled as a pair where its class has slots."""
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)


def _count(size: Any) -> int:
    """The ranks along one axis of a mesh, which is nested where several axes were flattened into it."""
    return (
        prod(n for part in size for n in (part if isinstance(part, tuple) else [part])) if type(size) is tuple else size
    )


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if ranks := plain_tensor(mesh.get("mesh")):
        return counts(ranks.args[2])
    layout = mesh["_layout"].state
    return counts(
        [*map(_count, [axis.state["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"])]
    )


def _cut_order(name: str, placements: Sequence[Call], mesh: Shape, ndim: int) -> list[list[int]]:
    """For each axis of a tensor the axes of the mesh that cut it, in the order in which they do.

    A strided shard, as FSDP makes over TP, comes after the later mesh axes whose sizes make up its split factor.
    """
    orders: list[list[int]] = [[] for _ in range(ndim)]
    for mesh_axis, placement in reversed(list(enumerate(placements))):
        if placement.name == "Replicate":
            continue
        if placement.name not in ("Shard", "_StridedShard"):
            raise InputError(f"{name} has the placement {placement.name}, which reshard does not read")
        order, factor = orders[placement.state["dim"]], placement.state.get("split_factor", 1)
        cuts = [prod(mesh[axis] for axis in order[:count]) for count in range(len(order) + 1)]
        if factor not in cuts:
            raise InputError(f"{name} is strided by {factor}, which its mesh {list(mesh)} does not account for")
        order.insert(cuts.index(factor), mesh_axis)
    return orders


def _dtensor(name: str, value: Call) -> Held:
    shape, fields = counts(value.args[2][2]), _fields(value.args[3])
    spec = fields["_spec"].state
    mesh = spec["mesh"].state
    if (coordinate := mesh["_coordinate_on_dim"]) is None:
        return Held(shape, [])
    sizes, box = _mesh_shape(mesh), []
    if not len(sizes) == len(counts(coordinate)) == len(spec["placements"]):
        raise ValueError("its mesh and its placements have different lengths")
    for stop, order in zip(shape, _cut_order(name, spec["placements"], sizes, len(shape))):
        start = 0
        for mesh_axis in order:
            step = ceil_div(stop - start, sizes[mesh_axis])
            start = min(start + coordinate[mesh_axis] * step, stop)
            stop = min(start + step, stop)
        box.append((start, stop))
    return Held(shape, [(tuple(box), fields["_local_tensor"])])


def _sharded(state: tuple[Any, ...]) -> Held:
    parts = []
    for shard in state[0]:
        fields = _fields(shard.state)
        place = _fields(fields["metadata"].state)
        parts.append((boxes.at(counts(place["shard_offsets"]), counts(place["shard_sizes"])), fields["tensor"]))
    return Held(counts(_fields(state[1].state)["size"]), parts)


def held(name: str, value: Any) -> Held | None:
    """Nothing for a value that is no tensor. A plain tensor is a copy of the whole."""
    if not isinstance(value, Call):
        return None
    if plain := plain_tensor(value):
        shape = counts(plain.args[2])
        return Held(shape, [(boxes.whole(shape), value)])
    if value.name.startswith("_rebuild_parameter"):
        return held(name, value.args[0])
    if not value.name.startswith("_rebuild"):
        return None
    kind = value.args[1].name if isinstance(value.args[1], Global) else value.name
    if kind == "DTensor":
        return _dtensor(name, value)
    if kind == "ShardedTensor":
        return _sharded(value.args[3])
    raise InputError(f"{name} is stored as a {kind}, which reshard does not read")
