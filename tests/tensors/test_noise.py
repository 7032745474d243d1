"""Noise is a function of the seed, the name and the position, with the distribution that it claims."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from reshard.containers.fetch import materialise
from reshard.errors import ValuesError
from reshard.tensors.dtypes import BF16, F16, F32, F64
from reshard.tensors.kernels import as_array, as_torch, torch_dtype
from reshard.tensors.noise import noisy
from reshard.tensors.tensor import Tensor
from tests.support.arrays import store_arrays
from tests.support.upcycling import distance


def drawn(shape, scale=1.0, name="w", seed=0):
    return as_torch(materialise(noisy(name, Tensor.zeros(F32, shape), scale, seed)), F32)


@pytest.mark.parametrize("shape", [(1001, 777), (3, 300_001), (3, 500, 700), (600_000,)])
def test_a_part_is_the_same_alone(shape):
    tensor, random = noisy("w", Tensor.zeros(BF16, shape), 1, 3), np.random.default_rng(0)
    whole = materialise(tensor)
    for _ in range(5):
        box = tuple(tuple(sorted(random.choice(size + 1, 2, replace=False).tolist())) for size in shape)
        assert np.array_equal(materialise(tensor.crop(box)), whole[tuple(slice(*run) for run in box)])


def test_values_are_normal_and_independent():
    values = drawn((1024, 1024))
    assert distance(values, Normal(0, 1)) < 1.95
    assert abs(values.pow(4).mean() - 3) < 0.03
    others = [
        values.roll(1),
        values.roll(1, 0),
        values.roll(256, 0),
        drawn((1024, 1024), name="v"),
        drawn((1024, 1024), seed=1),
    ]
    assert max(abs((values * other).mean()) for other in others) < 0.004


@pytest.mark.parametrize(("dtype", "rows"), [(BF16, 300), (F16, 300), (F16, 2100), (F32, 300), (F64, 300)])
def test_the_sum_is_rounded_to_the_nearest(tmp_path, dtype, rows):
    weights = torch.randn(rows, 1001, generator=torch.Generator().manual_seed(0)).to(torch_dtype(dtype))
    weights[0, :3] = torch.tensor([float("inf"), float("-inf"), float("nan")])
    [stored] = store_arrays(tmp_path, [as_array(weights)], dtype=dtype)
    found = as_torch(materialise(noisy("w", stored, 0.1, 0)), dtype)
    expected = (weights + drawn((rows, 1001), 0.1)).to(weights.dtype)
    # Exact ties in BF16 go away from zero.
    assert (~found.isclose(expected, 0, 0, equal_nan=True)).float().mean() <= (1e-4 if dtype == BF16 else 0)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_overflow_fails():
    with pytest.raises(ValuesError, match="beyond the range of float16"):
        materialise(noisy("w", Tensor.zeros(F16, (9, 9)), 1e5, 0))
