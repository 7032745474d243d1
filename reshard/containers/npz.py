"""What `numpy.savez` writes: an uncompressed zip of .npy arrays."""

import io
from collections.abc import Mapping
from math import prod
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from reshard.containers.files import OutputFile
from reshard.containers.safetensors import MAX_AXES
from reshard.containers.zips import Content, Window, Zip, zip_segments
from reshard.errors import InputError
from reshard.storage.base import File
from reshard.tensors import boxes, dtypes
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor

MAX_HEADER_NBYTES = 1024

# NumPy has no bfloat16. ml_dtypes' is saved as two opaque bytes.
_DESCRS = {
    dtype: "<V2" if dtype == dtypes.BF16 else np.dtype(dtype.torch_name).str
    for dtype in dtypes.ALL
    if not dtype.name.startswith("F8")
}
_DTYPES = {np.dtype(descr): dtype for dtype, descr in _DESCRS.items()}
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def _array(file: File, archive: Zip, name: str) -> Tensor:
    start, head = archive.locate(name, MAX_HEADER_NBYTES)
    stream = io.BytesIO(head)
    try:
        shape, fortran_order, descr = _HEADER_READERS[npy.read_magic(stream)](stream)
        if len(shape) > MAX_AXES or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
            raise ValueError("an impossible shape")
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise InputError(f"{file.shown} has a damaged or overlong header for {name}: {error!r:.200}") from None
    if descr.names or (dtype := _DTYPES.get(descr)) is None:
        raise InputError(f"{file.shown}: {name} has the dtype {descr.str}, which reshard does not read")
    nbytes = archive.members[name].size - stream.tell()
    if nbytes != prod(shape) * dtype.itemsize:
        raise InputError(f"{file.shown}: {name} has {nbytes:,} bytes, which does not fit {dtype}{list(shape)}")
    strides = boxes.row_major_strides(shape[::-1])[::-1] if fortran_order else None
    return Tensor.of(Stored(file, start + stream.tell(), dtype, shape, strides))


def read_npz(file: File) -> dict[str, Tensor]:
    """The arrays under the names that `numpy.load` gives them."""
    archive = Zip(Window.of(file))
    if other := next((name for name in archive.members if not name.endswith(".npy")), None):
        raise InputError(f"{file.shown} holds {other!r}, which is not an .npy array")
    return {name.removesuffix(".npy"): _array(file, archive, name) for name in archive.members}


def _member(tensor: Tensor) -> Content:
    if tensor.dtype not in _DESCRS:
        raise InputError(f"an npz file cannot hold {tensor.dtype} tensors; choose another --dtype")
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": _DESCRS[tensor.dtype], "fortran_order": False, "shape": tensor.shape})
    return header.getvalue(), tensor


def npz_file(name: str, arrays: Mapping[str, Tensor]) -> OutputFile:
    return OutputFile(name, zip_segments({f"{key}.npy": _member(tensor) for key, tensor in arrays.items()}))
