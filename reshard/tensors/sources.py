"""Where the elements of a tensor come from. Sources compare by identity."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from reshard.tensors.boxes import Box, Shape, row_major_strides
from reshard.tensors.dtypes import DType

if TYPE_CHECKING:
    from reshard.storage.base import File
    from reshard.tensors.evaluate import Context
    from reshard.tensors.tensor import Tensor

# Elements travel as unsigned integers of their width; see `DType.bits`.
Array = np.ndarray[Any, Any]


class Source:
    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape


class Stored(Source):
    """An array in a file. `byte_offset` is that of its first element; `strides` count elements."""

    __slots__ = ("byte_offset", "file", "strides")

    def __init__(
        self, file: "File", byte_offset: int, dtype: DType, shape: Shape, strides: Shape | None = None
    ) -> None:
        self.dtype, self.shape, self.file, self.byte_offset = dtype, shape, file, byte_offset
        self.strides = row_major_strides(shape) if strides is None else strides

    def span(self, box: Box) -> tuple[int, int]:
        """The bytes of the file from a box's first element to its last."""
        first = last = 0
        for (start, stop), stride in zip(box, self.strides):
            first += start * stride
            last += (stop - 1) * stride
        itemsize = self.dtype.itemsize
        return self.byte_offset + first * itemsize, self.byte_offset + (last + 1) * itemsize


class Enclosed(Stored, ABC):
    """An array somewhere in `nbytes` bytes at `byte_offset`, whose own header only a worker reads."""

    __slots__ = ("nbytes",)

    def __init__(self, file: "File", byte_offset: int, nbytes: int, dtype: DType, shape: Shape) -> None:
        super().__init__(file, byte_offset, dtype, shape)
        self.nbytes = nbytes

    @abstractmethod
    def locate(self, read: Callable[[int, int], bytes]) -> Stored:
        """The array's true place, with its dtype and shape checked. `read` takes a file offset and a size."""


class Constant(Source):
    """One value everywhere, given as its bit pattern.

    A derived reader ignores a constant, as padding, unless it is `checked`.
    """

    __slots__ = ("bits", "checked")

    def __init__(self, dtype: DType, bits: int = 0, checked: bool = False) -> None:
        self.dtype, self.shape, self.bits, self.checked = dtype, (), bits, checked


class Prepared(Source, ABC):
    """A small array that one task computes first, as a by-product for the tasks that use it."""

    __slots__ = ("key",)

    def __init__(self, key: str, dtype: DType, shape: Shape) -> None:
        self.key, self.dtype, self.shape = key, dtype, shape

    @abstractmethod
    def inputs(self) -> Sequence["Tensor"]:
        """Every tensor that `prepare` may fetch from."""

    @abstractmethod
    def prepare(self, fetch: Callable[["Tensor"], Array], device: str) -> Array: ...


class Computed(Source, ABC):
    """A function of other tensors that can produce any box of itself.

    Its value must not depend on which boxes are asked for. Where it would (sums, noise), set `tile`: the
    computation is then asked only for whole tiles of that grid, which are cached briefly and cropped.
    """

    __slots__ = ()
    tile: Shape | None = None
    # Whether this is a small result of work on a large tensor, such as new scales. Files keep these last.
    by_product = False
    uses_torch = True

    @abstractmethod
    def inputs(self, box: Box) -> Sequence["Tensor"]:
        """The values that a box is computed from."""

    @abstractmethod
    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        """The box, from its `inputs`, which may be strided and must not be changed.

        The result may be written into `out`, if that is given, or into `context.scratch`.
        """


class Invertible(Computed, ABC):
    """An elementwise computation of one `operand` that a derived reader can undo."""

    __slots__ = ()
    operand: "Tensor"
    # Whether the ranks' stored values add up to the operand, rather than each being a copy of it.
    summed = False

    @abstractmethod
    def undo(self, stored: "Tensor") -> "Tensor": ...

    def inputs(self, box: Box) -> Sequence["Tensor"]:
        return [self.operand.crop(box)]
