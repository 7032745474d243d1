"""torch kernels over arrays of bit patterns. Importing this module imports torch."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from reshard.errors import ValuesError
from reshard.tensors.devices import as_torch as as_torch
from reshard.tensors.devices import device_of
from reshard.tensors.devices import torch_dtype as torch_dtype
from reshard.tensors.dtypes import BF16, F16, F32, F64, DType
from reshard.tensors.floats import NAN_BITS, all_finite
from reshard.tensors.sources import Array

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

_WIDENING = {(F16, F32), (BF16, F32), (F16, F64), (BF16, F64), (F32, F64)}


def as_array(tensor: torch.Tensor) -> Array:
    """The same memory of a CPU tensor, as bit patterns."""
    signed = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.view(signed).numpy().view(f"u{tensor.element_size()}")


def check_rounded(name: str, exact: torch.Tensor, out: Array, dtype: DType) -> None:
    """Fail if rounding `exact` into `out` overflowed, and give every NaN one bit pattern.

    torch's vector and scalar loops write different NaNs, and which of them runs depends on how the work was cut.
    """
    if all_finite(out, dtype):
        return
    rounded = as_torch(out, dtype)
    if count := int((rounded.isinf() & exact.isfinite()).sum()):
        raise ValuesError(
            f"{name} has at least {count} finite value{'s' * (count > 1)} beyond the range of {dtype.torch_name} "
            f"(up to {float(exact[exact.isfinite()].abs().max()):.6g}); choose a wider --dtype"
        )
    np.copyto(out, NAN_BITS[dtype], where=rounded.isnan().numpy())


def cast(name: str, array: Array, source: DType, out: Array, target: DType, context: "Context") -> None:
    """Devices may differ in their NaNs and in how they round F64, so the CPU has the last word on both."""
    if context.device != "cpu" and source != F64:
        with device_of(context) as device:
            device.store(device.load(array, source), out, target)
        if all_finite(out, target):
            return
    exact = as_torch(array, source)
    as_torch(out, target).copy_(exact)
    if (source, target) not in _WIDENING or source == F16:
        check_rounded(name, exact, out, target)
