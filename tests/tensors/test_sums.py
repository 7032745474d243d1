"""Sums and roundings in NumPy, judged by torch."""

import numpy as np
import pytest
import torch

from reshard.containers.fetch import materialise
from reshard.errors import ValuesError
from reshard.tensors import ops
from reshard.tensors.dtypes import BF16, F16, F32
from reshard.tensors.kernels import as_array, as_torch, torch_dtype
from reshard.tensors.tensor import Tensor


def literal(values, dtype):
    return Tensor.of(ops.Literal(as_array(values.to(torch_dtype(dtype))), dtype))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_sums_round_as_torch_does(dtype):
    every = as_torch(np.arange(1 << 16, dtype="u2"), dtype).reshape(-1, 4)
    other = torch.randn(every.shape, generator=torch.Generator().manual_seed(0))
    added = Tensor.of(ops.Sum("x", [literal(every, dtype), literal(other, F32)], dtype))
    for target in (dtype, F32):
        found, expected = as_torch(materialise(ops.cast("x", added, target)), target), every.float() + other
        torch.testing.assert_close(found, expected.to(found.dtype), atol=0, rtol=0, equal_nan=True)


def test_a_sum_that_overflows_fails():
    with pytest.raises(ValuesError, match="x has at least 1 finite value beyond the range of float16"):
        materialise(ops.total("x", [literal(torch.tensor([1.0, 40000]), F16)] * 2))


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("count", [2, 3, 8, 12])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_addends_add_up_exactly(dtype, count, scale):
    whole = literal(torch.randn(300, generator=torch.Generator().manual_seed(0)) * scale, dtype)
    terms = [Tensor.of(ops.Addend(whole, index, count)) for index in range(count)]
    assert np.array_equal(materialise(ops.total("x", terms)), materialise(whole))
