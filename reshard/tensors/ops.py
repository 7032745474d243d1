"""Elementwise computations. torch is imported only when a cast needs it."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from reshard.errors import InputError, ValuesError
from reshard.tensors.boxes import Box, Shape, slices
from reshard.tensors.dtypes import BF16, F32, FLOATS, DType
from reshard.tensors.floats import bits_of, values_of
from reshard.tensors.lora import rounded_anew
from reshard.tensors.sources import Array, Computed, Constant, Invertible
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

# Temporaries of this many elements stay in the cache, and are small enough for the allocator to reuse.
_SUM_BAND_NUMEL = 1 << 16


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
        # BF16 is the upper half of F32.
        self.uses_torch = (operand.dtype, dtype) != (BF16, F32)

    def undo(self, stored: Tensor) -> Tensor:
        return stored

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        out = context.scratch(self.dtype, arrays[0].shape) if out is None else out
        if not self.uses_torch:
            np.left_shift(arrays[0], 16, out=out, dtype=out.dtype)
            return out
        from reshard.tensors import kernels

        kernels.cast(self.name, arrays[0], self.operand.dtype, out, self.dtype, context)
        return out


def cast(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """A tensor of plain floats in another float type. `name` is for the message if it overflows."""
    if tensor.dtype == dtype:
        return tensor
    if all(isinstance(piece.source, Constant) and not piece.source.bits for piece in tensor.pieces):
        return Tensor.zeros(dtype, tensor.shape)
    if isinstance(source := tensor.whole_source(), Sum):
        return Tensor.of(Sum(name, source.terms, dtype))  # Rounded once, not twice.
    return rounded_anew(tensor, dtype) or Tensor.of(Cast(name, tensor, dtype))


class Sum(Computed):
    """Terms added in their order, in F32 or wider, and rounded once."""

    uses_torch = False

    def __init__(self, name: str, terms: Sequence[Tensor], dtype: DType) -> None:
        if others := {term.dtype.name for term in terms if term.dtype not in FLOATS}:
            raise InputError(f"{name} is a sum, and cannot be made of {min(others)} values")
        super().__init__(dtype, terms[0].shape)
        self.name, self.terms = name, terms
        # One F32 addition is rounded correctly, but a chain of them is not.
        widest = max(term.dtype.itemsize for term in terms)
        self.accumulator = "f8" if widest == 8 or (widest == 4 and len(terms) > 2) else "f4"

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [term.crop(box) for term in self.terms]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        out = context.scratch(self.dtype, arrays[0].shape) if out is None else out
        step = max(1, _SUM_BAND_NUMEL // prod(out.shape[1:]))
        for band in [slice(at, at + step) for at in range(0, len(out), step)] if out.ndim else [...]:
            first, *rest = (values_of(array[band], term.dtype) for array, term in zip(arrays, self.terms))
            running = first.astype(self.accumulator, copy=self.terms[0].dtype != BF16)
            with np.errstate(over="ignore", invalid="ignore"):
                for values in rest:
                    running += values
            out[band] = bits_of(self.name, running, self.dtype)
        return out


def total(name: str, terms: Sequence[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else Tensor.of(Sum(name, terms, terms[0].dtype))


class Addend(Invertible):
    """Term `index` of `count` whose sum is exactly a small `operand`.

    The terms are equal where dividing loses nothing. Otherwise the first is the operand and the others are zero.
    """

    summed = True
    uses_torch = False

    def __init__(self, operand: Tensor, index: int, count: int) -> None:
        super().__init__(operand.dtype, operand.shape)
        self.operand, self.index, self.count = operand, index, count

    def undo(self, stored: Tensor) -> Tensor:
        return stored

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.operand]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        whole = values_of(arrays[0], self.dtype).astype("f8")
        term = bits_of("", whole / self.count, self.dtype)
        if not np.array_equal(values_of(term, self.dtype).astype("f8") * self.count, whole):
            # A negative zero keeps its sign only if every term has it.
            term = np.where(whole == 0, arrays[0], 0) if self.index else arrays[0]
        return term[slices(box)]


class Literal(Computed):
    """A small array of bit patterns that is known while planning."""

    uses_torch = False

    def __init__(self, bits: Array, dtype: DType) -> None:
        super().__init__(dtype, bits.shape)
        self.bits = bits

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return ()

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        return self.bits[slices(box)]


def full(value: float, dtype: DType, shape: Shape = ()) -> Tensor:
    """One float everywhere."""
    return Tensor.filled(Constant(dtype, int(bits_of("a constant", value, dtype))), shape)
