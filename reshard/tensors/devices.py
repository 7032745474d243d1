"""Where a kernel's tensors live. A kernel is written once, against `Device`. Importing this module imports torch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from reshard.tensors.boxes import Shape
from reshard.tensors.dtypes import DType
from reshard.tensors.sources import Array

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

_thread = threading.local()


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def as_torch(array: Array, dtype: DType) -> torch.Tensor:
    """The same memory, as a torch tensor of its true dtype."""
    if not hasattr(_thread, "ready") and threading.current_thread().name.startswith("reshard"):
        # Workers run a kernel per thread. Asking first makes torch set the thread up now, not later over our setting.
        _thread.ready = torch.get_num_threads()
        torch.set_num_threads(1)
    if not (array.flags.writeable and array.flags.aligned):
        array = array.copy()
    return torch.from_numpy(array).view(torch_dtype(dtype))


class Device:
    """The CPU, where a kernel works on the arrays themselves."""

    def __init__(self, context: "Context") -> None:
        self.context = context

    def load(self, array: Array, dtype: DType) -> torch.Tensor:
        return as_torch(array, dtype)

    def empty(self, dtype: DType, shape: Shape) -> torch.Tensor:
        return as_torch(self.context.scratch(dtype, shape), dtype)

    def store(self, values: torch.Tensor, out: Array, dtype: DType) -> None:
        """Round `values` into `out`, and wait for them."""
        as_torch(out, dtype).copy_(values)


class Gpu(Device):
    """Arrays travel through pinned buffers, which torch's allocator keeps for the next tile."""

    def _pinned(self, dtype: DType, shape: Shape) -> torch.Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), pin_memory=True)

    def load(self, array: Array, dtype: DType) -> torch.Tensor:
        pinned = self._pinned(dtype, array.shape).copy_(as_torch(array, dtype))
        return self.empty(dtype, array.shape).copy_(pinned, non_blocking=True)

    def empty(self, dtype: DType, shape: Shape) -> torch.Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.context.device)

    def store(self, values: torch.Tensor, out: Array, dtype: DType) -> None:
        pinned = self._pinned(dtype, out.shape).copy_(values.to(torch_dtype(dtype)), non_blocking=True)
        torch.cuda.current_stream().synchronize()
        super().store(pinned, out, dtype)


@contextmanager
def device_of(context: "Context") -> Iterator[Device]:
    """Each thread has a CUDA stream of its own, so one thread's copies overlap another's kernels."""
    if context.device == "cpu":
        yield Device(context)
        return
    if not hasattr(_thread, "stream"):
        _thread.stream = torch.cuda.Stream()
    with torch.cuda.stream(_thread.stream):
        yield Gpu(context)
