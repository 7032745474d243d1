"""How each axis grows or shrinks, in whole units such as heads."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.errors import InputError
from reshard.tensors.blends import mean
from reshard.tensors.tensor import Tensor, concat


class Change(NamedTuple):
    """The new axis is `runs` end to end: each a range of old units, or a number of new ones.

    With `merged` above 1, the old units are first replaced by the mean of each run of that many.
    """

    runs: Sequence[range | int]
    merged: int = 1

    @property
    def computes(self) -> bool:
        return self.merged > 1 or any(isinstance(run, int) for run in self.runs)

    def applied(self, name: str, tensor: Tensor, axis: int, unit: int, fresh: Tensor) -> Tensor:
        """`fresh` has the result's shape, and gives the new units."""
        if self.merged > 1:
            units = tensor.split(axis, tensor.shape[axis] // unit)
            tensor = mean(name, [concat(units[first :: self.merged], axis) for first in range(self.merged)])
        parts, at = [], 0
        for run in self.runs:
            if isinstance(run, int):
                parts.append(fresh.narrow(axis, at, at + run * unit))
            else:
                parts.append(tensor.narrow(axis, run.start * unit, run.stop * unit))
            at += parts[-1].shape[axis]
        return concat(parts, axis)


def in_groups(old_groups: int, old_size: int, groups: int, size: int) -> Change:
    """Groups, and the units inside each, are added or dropped at the end."""
    runs: list[range | int] = []
    for group in range(min(old_groups, groups)):
        runs += [range(group * old_size, group * old_size + min(old_size, size)), max(0, size - old_size)]
    return Change([run for run in (*runs, max(0, groups - old_groups) * size) if run])


def at_the_end(old: int, new: int) -> Change:
    return in_groups(1, old, 1, new)


def head_changes(old_heads: int, old_kv: int, heads: int, kv: int) -> dict[str, Change]:
    """The changes of `heads` and `kv_heads`.

    Query head h reads KV head `h // (heads / kv)`, so heads added after the last would regroup all the others.
    """
    old_size, size = old_heads // old_kv, heads // kv
    if size != old_size and kv > old_kv and kv % old_kv == 0:
        queries = in_groups(old_kv, old_size, old_kv, heads // old_kv)
        keys = Change([range(head, head + 1) for head in range(old_kv) for _ in range(kv // old_kv)])
    elif size != old_size and kv < old_kv and old_kv % kv == 0:
        queries, keys = in_groups(kv, old_heads // kv, kv, size), Change([range(kv)], old_kv // kv)
    elif size == old_size or kv == old_kv or (kv > old_kv and size > old_size):
        queries, keys = in_groups(old_kv, old_size, kv, size), at_the_end(old_kv, kv)
    else:
        raise InputError(
            f"--resize has no faithful rule from {old_kv} KV heads to {kv}, with {heads} query heads; "
            f"choose a multiple or a divisor of {old_kv}, or keep {old_size} query heads for each"
        )
    return {"heads": queries, "kv_heads": keys}
