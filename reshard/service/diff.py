"""Comparing two checkpoints as models, whatever their layouts."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.engine.progress import Progress
from reshard.engine.threads import default_threads
from reshard.errors import ValuesError
from reshard.families.model import Model
from reshard.families.schema import HEAD
from reshard.layouts.base import Named
from reshard.layouts.hf_names import to_named
from reshard.layouts.scales import scales_apart
from reshard.options import Comparing, PathLike, Reading
from reshard.plan.chunks import Limits, Member, chunks, grain_of
from reshard.plan.tasks import Span
from reshard.service.reading import open_model, planning
from reshard.service.reports import Comparison, Difference
from reshard.tensors.dtypes import DType
from reshard.tensors.evaluate import Context, needs
from reshard.tensors.sources import Array
from reshard.tensors.tensor import Tensor
from reshard.units import MIB, ceil_div

_LIMITS = Limits(task_memory=128 * MIB, min_part_nbytes=0, part_nbytes=16 * MIB)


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

    def compare(self, work: tuple[Span, Span, bool]) -> float | str | None:
        """Nothing if two spans are equal bit for bit; else their largest difference, or why one cannot be read."""
        left, right, streams = work
        n, largest = min(ceil_div(left.nbytes, MIB), ceil_div(left.stop - left.start, left.grain)), None
        if not streams:
            self.fetcher.load(left.needs() + right.needs())
        try:
            for k in range(n):
                pairs = list(zip(left.cut(k, n).tensors(), right.cut(k, n).tensors()))
                if streams:
                    self.fetcher.load_tensors(tensor for pair in pairs for tensor in pair)
                for a, b in pairs:
                    x, y = self.contexts[0].evaluate(a), self.contexts[1].evaluate(b)
                    if a.dtype != b.dtype or not np.array_equal(x, y):
                        largest = max(largest or 0.0, _largest_difference(x, a.dtype, y, b.dtype))
        except ValuesError as error:
            return str(error)
        return largest


def _work(name: str, a: Tensor, b: Tensor) -> Iterator[tuple[Span, Span, bool]]:
    grain = grain_of(a, _LIMITS.task_memory)
    pair = [Member(Span(tensor, 0, tensor.numel, grain, name, 0), needs(tensor)) for tensor in (a, b)]
    for cutting in chunks(pair, _LIMITS) if a.numel else ():
        yield cutting.members[0].span, cutting.members[1].span, cutting.streams


def diff(a: PathLike, b: PathLike, options: Comparing) -> Comparison:
    with planning():
        first = open_model(a, Reading(config=options.config, family=options.family, src_option=options.src_option))
        second = open_model(b, Reading(config=options.config, family=options.family, src_option=options.dst_option))
        left, right = _comparable(first.model, second.model), _comparable(second.model, first.model)
        found = {name: Difference(name, "only in A") for name in left.keys() - right.keys()}
        found |= {name: Difference(name, "only in B") for name in right.keys() - left.keys()}
        work: list[tuple[Span, Span, bool]] = []
        for name in [name for name in left if name in right]:
            if left[name].shape != right[name].shape:
                found[name] = Difference(name, f"{left[name]} against {right[name]}")
            else:
                work += _work(name, left[name], right[name])
    progress, comparer = Progress("Compared", sum(span.nbytes for span, _, _ in work)), _Comparer()
    remote = any(file.location.scheme for file in first.inputs | second.inputs)
    pool = ThreadPoolExecutor(options.workers or default_threads(remote), thread_name_prefix="reshard-diff")
    try:
        for (span, _, _), result in zip(work, pool.map(lambda item: comparer.compare(item), work)):
            name = span.file
            progress.advance(span.nbytes)
            if isinstance(result, str):
                found[name] = Difference(name, result)
            elif result is not None:
                dtypes = left[name].dtype, right[name].dtype
                reason = "values differ" if dtypes[0] == dtypes[1] else f"{dtypes[0]} against {dtypes[1]}"
                earlier = found.setdefault(name, Difference(name, reason))
                earlier.max_abs_difference = max(earlier.max_abs_difference or 0.0, result)
    finally:
        pool.shutdown(cancel_futures=True)
    return Comparison(
        "different" if found else "equal", len(left.keys() | right.keys()), [found[n] for n in sorted(found)]
    )
