"""Which part of each slot a tensor, pipeline and expert rank holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from reshard.errors import DoesNotFitError
from reshard.families.model import Model
from reshard.families.schema import EMBED, Axes, Axis, Slot, layers_key
from reshard.layouts.base import Parallel, Rank
from reshard.tensors import boxes
from reshard.tensors.boxes import Box
from reshard.tensors.quantised import is_scaled, split_scales
from reshard.tensors.tensor import Tensor
from reshard.units import ceil_div

# The elements of an axis that rank r of n holds. What lies past the axis's end is zero padding.
Cut = Callable[[Axis, int, int], tuple[int, int]]

_PLURALS = {
    "heads": "attention heads",
    "kv_heads": "KV heads",
    "ffn": "MLP channels",
    "expert_ffn": "expert channels",
    "vocab": "vocabulary entries",
    "hidden": "hidden channels",
}
_LARGEST_LISTED = 256


def even(axis: Axis, n: int, r: int) -> tuple[int, int]:
    if axis.count % n:
        raise DoesNotFitError(f"{n} does not divide {axis.count} {_PLURALS.get(axis.name, 'experts')}")
    return r * axis.size // n, (r + 1) * axis.size // n


def even_or_repeated(axis: Axis, n: int, r: int) -> tuple[int, int]:
    """With fewer units than ranks, each unit goes whole to a run of ranks."""
    return even(axis, axis.count, r // (n // axis.count)) if n % axis.count == 0 else even(axis, n, r)


def chunked(axis: Axis, n: int, r: int) -> tuple[int, int]:
    """As `torch.chunk` cuts: the last ranks hold less, or nothing."""
    step = ceil_div(axis.size, n)
    return min(r * step, axis.size), min((r + 1) * step, axis.size)


def padded(multiple: Callable[[int], int]) -> Cut:
    """Evenly, once zeros have filled the axis up to a multiple of `multiple(n)`."""
    return lambda axis, n, r: even(Axis(axis.name, ceil_div(axis.size, multiple(n)) * multiple(n)), n, r)


def first_stages_longer(layers: int, pp: int) -> list[int]:
    return [layers // pp + (stage < layers % pp) for stage in range(pp)]


def equal_stages(layers: int, pp: int) -> list[int]:
    if layers % pp:
        raise DoesNotFitError(f"--pp {pp} does not divide {layers} layers; valid sizes: {_divisors(layers)}")
    return [layers // pp] * pp


def _divisors(count: int) -> str:
    return ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)


CUTS: Mapping[str, Cut] = {"heads": even, "kv_heads": even_or_repeated, "ffn": even, "expert_ffn": even, "vocab": even}


@dataclass(frozen=True)
class Spread:
    """`cuts` says how each named axis is cut over the tensor ranks; `by_role` replaces it for single roles.

    Tensor rank t holds expert group `t % ep`, and slice `t // ep` of each expert in it.
    """

    cuts: Mapping[str, Cut] = field(default_factory=lambda: CUTS)
    by_role: Mapping[str, Mapping[str, Cut]] = field(default_factory=dict)
    # The number of layers on each stage, from the totals.
    stages: Callable[[int, int], list[int]] = first_stages_longer
    # Whether layers and experts are numbered from 0 on every rank.
    local_layers: bool = False
    local_experts: bool = False
    # Whether the last stage of a tied model repeats the embedding.
    repeat_embedding: bool = False
    # Whether every stage holds all that lies outside the layers.
    ends_everywhere: bool = False

    def box(self, role: str, axes: Axes, parallel: Parallel, rank: Rank) -> Box:
        cuts, box = self.by_role.get(role, self.cuts), []
        for axis in axes:
            if axis.name == "stacked_experts":
                box.append(even(axis, parallel.ep, rank.tp % parallel.ep))
            elif axis.name not in cuts:
                box.append((0, axis.size))
            elif axis.name == "expert_ffn":
                box.append(cuts[axis.name](axis, parallel.tp // parallel.ep, rank.tp // parallel.ep))
            else:
                box.append(cuts[axis.name](axis, parallel.tp, rank.tp))
        return tuple(box)

    def shares(self, model: Model, parallel: Parallel) -> dict[Rank, dict[Slot, Tensor]]:
        """Every rank's parts of the slots. Sizes that do not fit are refused, with those that do."""
        family = model.need_family("cutting it into ranks")
        self.check(model, parallel)
        edges = {
            stack: [0, *accumulate(self.stages(model.sizes[layers_key(stack)].count, parallel.pp))]
            for stack in {slot.stack for slot in model.tensors if slot.layer is not None}
        }
        per_group = model.sizes["experts"].count // parallel.ep if "experts" in model.sizes else 1
        shares: dict[Rank, dict[Slot, Tensor]] = {rank: {} for rank in parallel.ranks()}
        known_boxes: dict[tuple[str, Axes], list[Box]] = {}
        for slot, tensor in model.tensors.items():
            local, holders = slot, range(parallel.tp)
            if slot.layer is None and self.ends_everywhere:
                stages = set(range(parallel.pp))
            elif slot.layer is None:
                stages = {0 if family.row(slot).stage == "first" else parallel.pp - 1}
                stages |= {parallel.pp - 1} if slot == EMBED and self.repeat_embedding and model.tied else set()
            else:
                stages = {stage := sum(edge <= slot.layer for edge in edges[slot.stack]) - 1}
                local = local._replace(layer=slot.layer - edges[slot.stack][stage]) if self.local_layers else local
            if slot.expert is not None:
                holders = holders[slot.expert // per_group :: parallel.ep]
                local = local._replace(expert=slot.expert % per_group) if self.local_experts else local
            if (key := (slot.role, model.axes[slot])) not in known_boxes:
                known_boxes[key] = [self.box(*key, parallel, Rank(t)) for t in range(parallel.tp)]
            for t in holders:
                part = _part(tensor, known_boxes[key][t])
                for stage in stages:
                    shares[Rank(t, stage)][local] = part
        return shares

    def check(self, model: Model, parallel: Parallel) -> None:
        depths = [model.sizes[layers_key(s)].count for s in {t.stack for t in model.tensors if t.layer is not None}]
        if parallel.pp > min(depths, default=1):
            most = min(depths, default=1)
            raise DoesNotFitError(f"--pp {parallel.pp} is more than the {most} layers; valid sizes: 1 to {most}")
        experts = model.sizes["experts"].count if "experts" in model.sizes else 1
        if experts % parallel.ep:
            cause = f"does not divide {experts} experts" if experts > 1 else "needs a mixture of experts"
            raise DoesNotFitError(f"--ep {parallel.ep} {cause}; valid sizes: {_divisors(experts)}")
        if fault := self._fault(model, _kinds(model), parallel):
            valid = ", ".join(map(str, self.valid_tp(model, parallel))) or "none at this --ep"
            raise DoesNotFitError(f"--tp {parallel.tp} does not fit: {fault}\nvalid sizes: {valid}")

    def valid_tp(self, model: Model, like: Parallel) -> list[int]:
        """The tensor-parallel sizes that fit: with `like`'s expert size, or with ep = tp if it has that."""
        kinds, experts = _kinds(model), model.sizes.get("experts", Axis("experts", 1)).count
        options = [Parallel(tp, 1, tp if like.ep == like.tp > 1 else like.ep) for tp in range(1, _LARGEST_LISTED + 1)]
        return [p.tp for p in options if not (p.tp % p.ep or experts % p.ep or self._fault(model, kinds, p))]

    def _fault(self, model: Model, kinds: list[Slot], parallel: Parallel) -> str | None:
        for slot in kinds:
            try:
                box = self.box(slot.role, model.axes[slot], parallel, Rank(parallel.tp - 1))
            except DoesNotFitError as error:
                return f"{error} ({model.name_of(slot)})"
            try:
                if is_scaled(tensor := model.tensors[slot]):
                    split_scales(model.name_of(slot), _part(tensor, box))
                    second = self.box(slot.role, model.axes[slot], parallel, Rank(min(parallel.ep, parallel.tp - 1)))
                    split_scales(model.name_of(slot), _part(tensor, second))
            except DoesNotFitError as error:
                return str(error)
        return None


def _kinds(model: Model) -> list[Slot]:
    """One slot of each kind, attention heads first, since they explain a size best."""
    kinds = {
        (slot.role, slot.param, slot.stack, tensor.dtype): slot for slot, tensor in reversed([*model.tensors.items()])
    }
    return sorted(
        kinds.values(), key=lambda slot: (model.axes[slot][0].name != "heads", slot.role, slot.param != "weight")
    )


def _part(tensor: Tensor, box: Box) -> Tensor:
    if (shape := boxes.shape_of(box)) == tensor.shape and not any(start for start, _ in box):
        return tensor
    part = tensor.crop(tuple([(min(start, size), min(stop, size)) for (start, stop), size in zip(box, tensor.shape)]))
    for axis, size in enumerate(shape):
        part = part if part.shape[axis] == size else part.padded(axis, size)
    return part
