"""Comparing two checkpoints as models, whatever their layouts."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.engine.progress import Progress
from reshard.engine.threads import default_threads
from reshard.engine.tiles import walk
from reshard.errors import ValuesError
from reshard.families.model import Model
from reshard.families.schema import HEAD
from reshard.layouts.base import Named
from reshard.layouts.hf_names import to_named
from reshard.layouts.scales import scales_apart
from reshard.options import Comparing, PathLike, Reading
from reshard.plan.chunks import Member, member_of, steps_for
from reshard.plan.tasks import Chunk
from reshard.service.reading import open_model, planning
from reshard.service.reports import Comparison, Difference
from reshard.tensors.dtypes import DType
from reshard.tensors.evaluate import Context
from reshard.tensors.sources import Array
from reshard.tensors.tensor import Tensor
from reshard.units import MIB

_STEP_MEMORY = 128 * MIB


def _comparable(model: Model, other: Model) -> Named:
    """Under one spelling of the names, and with a head if the other stores one."""
    if model.tied and model.family and HEAD in other.tensors:
        model = model.with_head()
    return scales_apart(to_named(model.but(prefixes={}) if other.family else model))


def _largest_difference(a: Array, a_dtype: DType, b: Array, b_dtype: DType) -> float:
    from reshard.tensors.kernels import as_torch

    left, right = as_torch(a, a_dtype).double(), as_torch(b, b_dtype).double()
    differing = (left != right) & ~(left.isnan() & right.isnan())
    return (
        float((left - right)[differing].abs().nan_to_num(float("inf"), float("inf")).max()) if differing.any() else 0.0
    )


class _Comparer(threading.local):
    def __init__(self) -> None:
        self.fetcher = Fetcher()
        self.contexts = Context(self.fetcher), Context(self.fetcher)

    def compare(self, step: Sequence[Chunk]) -> list[Difference]:
        """Each chunk holds the same elements of two tensors, and its spans' `file` is their name."""
        found = []
        for left, right in walk(step, self.fetcher):
            try:
                for a, b in zip(left.tensors, right.tensors, strict=True):
                    x, y = self.contexts[0].evaluate(a), self.contexts[1].evaluate(b)
                    if a.dtype != b.dtype or not np.array_equal(x, y):
                        reason = "values differ" if a.dtype == b.dtype else f"{a.dtype} against {b.dtype}"
                        found.append(Difference(left.span.file, reason, _largest_difference(x, a.dtype, y, b.dtype)))
            except ValuesError as error:
                found.append(Difference(left.span.file, str(error)))
        return found


def _pair(name: str, a: Tensor, b: Tensor) -> list[Member]:
    """With one grain, so that both are cut at the same elements."""
    left, right = (member_of(tensor, _STEP_MEMORY, name) for tensor in (a, b))
    return [left, right._replace(span=right.span._replace(grain=left.span.grain))]


def _gravity(difference: Difference) -> tuple[bool, float]:
    """A tensor that cannot be read is reported as that; any other by its largest difference."""
    return difference.max_abs_difference is None, difference.max_abs_difference or 0.0


def diff(a: PathLike, b: PathLike, options: Comparing) -> Comparison:
    with planning():
        first = open_model(a, Reading(config=options.config, family=options.family, src_option=options.src_option))
        second = open_model(b, Reading(config=options.config, family=options.family, src_option=options.dst_option))
        left, right = _comparable(first.model, second.model), _comparable(second.model, first.model)
        found = {name: Difference(name, "only in A") for name in left.keys() - right.keys()}
        found |= {name: Difference(name, "only in B") for name in right.keys() - left.keys()}
        pairs = []
        for name in [name for name in left if name in right]:
            if left[name].shape != right[name].shape:
                found[name] = Difference(name, f"{left[name]} against {right[name]}")
            elif left[name].numel:
                pairs.append(_pair(name, left[name], right[name]))
        remote = any(file.location.scheme for file in first.inputs | second.inputs)
        steps = steps_for(pairs, _STEP_MEMORY, remote)
    progress, comparer = Progress("Compared", sum(pair[0].span.nbytes for pair in pairs)), _Comparer()
    pool = ThreadPoolExecutor(options.workers or default_threads(remote), thread_name_prefix="reshard-diff")
    try:
        for step, differences in zip(steps, pool.map(lambda step: comparer.compare(step), steps)):
            progress.advance(sum(chunk.spans[0].nbytes for chunk in step))
            for difference in differences:
                found[difference.name] = max(found.get(difference.name, difference), difference, key=_gravity)
    finally:
        pool.shutdown(cancel_futures=True)
    return Comparison(
        "different" if found else "equal", len(left.keys() | right.keys()), [found[n] for n in sorted(found)]
    )
