"""NumPy arrays as stored tensors."""

import numpy as np

from reshard.storage.location import Location
from reshard.storage.stores import open_store
from reshard.tensors.dtypes import I32
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor


def store_arrays(folder, arrays, fortran=False, dtype=I32):
    """Put arrays into one file, unaligned, and give a tensor for each."""
    order = "F" if fortran else "C"
    (folder / "arrays").write_bytes(b"".join(b"..." + array.tobytes(order) for array in arrays))
    file, offset, tensors = open_store(Location.parse(folder)).stat("arrays"), 0, []
    for array in arrays:
        strides = tuple(stride // array.itemsize for stride in np.empty_like(array, order=order).strides)
        tensors.append(Tensor.of(Stored(file, offset + 3, dtype, array.shape, strides)))
        offset += 3 + array.nbytes
    return tensors
