"""Bit patterns to NumPy floats and back, for arithmetic too small to repay importing torch."""

import numpy as np

from reshard.errors import ValuesError
from reshard.tensors.dtypes import BF16, F16, F32, F64, DType
from reshard.tensors.sources import Array

INFINITY_BITS = {F16: 0x7C00, BF16: 0x7F80, F32: 0x7F80_0000, F64: 0x7FF0 << 48}
NAN_BITS = {F16: 0x7E00, BF16: 0x7FC0, F32: 0x7FC0_0000, F64: 0x7FF8 << 48}


def all_finite(array: Array, dtype: DType) -> bool:
    """Two quick passes: as unsigned integers the negative values are the largest, and as signed the positive."""
    infinity, sign = INFINITY_BITS[dtype], 1 << (8 * dtype.itemsize - 1)
    return bool(array.max() < sign | infinity and array.view(f"i{dtype.itemsize}").max() < infinity)


def values_of(bits: Array, dtype: DType) -> Array:
    """Exactly, as NumPy floats. BF16, which NumPy lacks, comes as F32."""
    if dtype == BF16:
        wide: Array = np.asarray(bits).astype("u4")
        wide <<= 16
        return wide.view("f4")
    return bits.view(f"f{dtype.itemsize}")


def bits_of(name: str, values: Array | float, dtype: DType) -> Array:
    """Rounded to the nearest, as torch rounds. A finite value that would become infinite fails the run."""
    exact = np.asarray(values)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == BF16:
            single = exact.astype("f4", copy=False).view("u4")
            wide = np.asarray(single >> 16)
            wide &= 1
            wide += 0x7FFF
            wide += single
            wide >>= 16
            bits: Array = wide.astype("u2")
        else:
            bits = exact.astype(f"f{dtype.itemsize}").view(dtype.bits)
        # 65504, the largest F16, is safe in every type. The comparisons are false for NaN.
        if not exact.size or (exact.min() >= -65504 and exact.max() <= 65504):
            return bits
        if count := int(np.count_nonzero(np.isinf(values_of(bits, dtype)) & np.isfinite(exact))):
            raise ValuesError(
                f"{name} has at least {count} finite value{'s' * (count > 1)} beyond the range of {dtype.torch_name}; "
                "choose a wider --dtype"
            )
    return np.where(np.isnan(exact), np.array(NAN_BITS[dtype], dtype.bits), bits)
