"""Multiples and means of tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from reshard.tensors.boxes import Box
from reshard.tensors.dtypes import F32, F64
from reshard.tensors.sources import Array, Computed
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context


class Blend(Computed):
    """`factor` times the mean of the terms, computed in F32 or wider and rounded once."""

    def __init__(self, name: str, terms: Sequence[Tensor], factor: float) -> None:
        super().__init__(terms[0].dtype, terms[0].shape)
        self.name, self.terms, self.factor = name, terms, factor

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [term.crop(box) for term in self.terms]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        from reshard.tensors import kernels

        wide = F64 if self.dtype == F64 else F32
        running = context.scratch(wide, arrays[0].shape)
        exact = kernels.as_torch(running, wide).copy_(kernels.as_torch(arrays[0], self.dtype))
        for array in arrays[1:]:
            exact.add_(kernels.as_torch(array, self.dtype))
        if len(arrays) > 1:
            exact.div_(len(arrays))
        if self.factor != 1:
            exact.mul_(self.factor)
        out = context.scratch(self.dtype, running.shape) if out is None else out
        kernels.cast(self.name, running, wide, out, self.dtype, context)
        return out


def times(name: str, tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else Tensor.of(Blend(name, [tensor], factor))


def mean(name: str, terms: Sequence[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else Tensor.of(Blend(name, terms, 1))
