"""torch tensors as lazy ones and back, with no file and no store: all that a kernel needs around it."""

import torch

from reshard.tensors import boxes
from reshard.tensors.devices import as_torch
from reshard.tensors.dtypes import BY_TORCH_NAME
from reshard.tensors.evaluate import Context
from reshard.tensors.kernels import as_array
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor


class _Held(Stored):
    def __init__(self, values):
        super().__init__(None, 0, BY_TORCH_NAME[str(values.dtype).removeprefix("torch.")], tuple(values.shape))
        self.array = as_array(values)


def in_memory(values: torch.Tensor) -> Tensor:
    return Tensor.of(_Held(values))


def fetch(source, box):
    return source.array[boxes.slices(box)]


def evaluated(tensor: Tensor, device: str = "cpu") -> torch.Tensor:
    return as_torch(Context(fetch, device).evaluate(tensor).copy(), tensor.dtype)
