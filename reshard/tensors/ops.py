"""Elementwise computations. torch is imported only when one of them runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from reshard.errors import ValuesError
from reshard.tensors.boxes import Box
from reshard.tensors.dtypes import F32, DType
from reshard.tensors.sources import Array, Computed, Constant, Invertible
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context


class Same(Computed):
    """Copies that must be equal, bit for bit."""

    uses_torch = False

    def __init__(self, name: str, copies: Sequence[Tensor]) -> None:
        super().__init__(copies[0].dtype, copies[0].shape)
        self.name, self.copies = name, copies

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [copy.crop(box) for copy in self.copies]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        if not all(np.array_equal(arrays[0], other) for other in arrays[1:]):
            raise ValuesError(
                f"the copies of {self.name} differ, though they should be equal; "
                f"--trust-first-copy '{self.name}' takes the first"
            )
        return arrays[0]


class Cast(Invertible):
    """torch's conversion between floats. A finite value that would become infinite fails the run."""

    def __init__(self, name: str, operand: Tensor, dtype: DType) -> None:
        super().__init__(dtype, operand.shape)
        self.name, self.operand = name, operand

    def undo(self, stored: Tensor) -> Tensor:
        return stored

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        from reshard.tensors import kernels

        out = context.scratch(self.dtype, arrays[0].shape) if out is None else out
        kernels.cast(self.name, arrays[0], self.operand.dtype, out, self.dtype, context)
        return out


def cast(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """A tensor of plain floats in another float type. `name` is for the message if it overflows."""
    if tensor.dtype == dtype:
        return tensor
    if all(isinstance(piece.source, Constant) and not piece.source.bits for piece in tensor.pieces):
        return Tensor.zeros(dtype, tensor.shape)
    return Tensor.of(Cast(name, tensor, dtype))


class Sum(Computed):
    """Terms added in F32, in their order, and rounded once."""

    def __init__(self, name: str, terms: Sequence[Tensor], dtype: DType) -> None:
        super().__init__(dtype, terms[0].shape)
        self.name, self.terms = name, terms

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [term.crop(box) for term in self.terms]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        from reshard.tensors import kernels

        running = context.scratch(F32, arrays[0].shape)
        exact = kernels.as_torch(running, F32).copy_(kernels.as_torch(arrays[0], self.terms[0].dtype))
        for array, term in zip(arrays[1:], self.terms[1:]):
            exact.add_(kernels.as_torch(array, term.dtype))
        out = context.scratch(self.dtype, running.shape) if out is None else out
        kernels.cast(self.name, running, F32, out, self.dtype, context)
        return out


def total(name: str, terms: Sequence[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else Tensor.of(Sum(name, terms, terms[0].dtype))
