"""Raw files: one tensor's little-endian elements, row-major, with no header."""

from math import prod

from reshard.containers.files import Data, OutputFile
from reshard.errors import InputError
from reshard.storage.base import File
from reshard.tensors.boxes import Shape
from reshard.tensors.dtypes import DType
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor


def read_raw(file: File, dtype: DType, shape: Shape) -> Tensor:
    """The file records neither dtype nor shape, so its size is all that can be checked."""
    if file.size != (nbytes := prod(shape) * dtype.itemsize):
        raise InputError(f"{file.shown} has {file.size:,} bytes, and {dtype}{list(shape)} takes {nbytes:,}")
    return Tensor.of(Stored(file, 0, dtype, shape))


def raw_file(name: str, tensor: Tensor) -> OutputFile:
    return OutputFile(name, [Data(tensor)])
