"""Random values that depend only on a seed, a name and their position."""

import functools
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from reshard.errors import ValuesError
from reshard.tensors.boxes import Box
from reshard.tensors.dtypes import BF16, F16, F32, FLOATS, I64
from reshard.tensors.floats import INFINITY_BITS, all_finite
from reshard.tensors.sources import Array, Computed
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

Distribution = Literal["normal", "uniform"]

# Each tile has a stream of its own, so this size is part of what a seed means.
_TILE_NUMEL = 1 << 18
_BLOCK_NUMEL = 1 << 16
_LEVELS = 1 << 16
# NumPy converts F16 several times slower than torch, which a small tensor would not repay importing.
_TORCH_PAYS_FROM_NUMEL = 1 << 21


@functools.lru_cache(maxsize=32)
def _levels(distribution: Distribution, scale: float) -> Array:
    """Equally likely values, so that a draw is 16 random bits and a look-up."""
    unit = _normal() if distribution == "normal" else (np.arange(_LEVELS) * 2 + 1) / _LEVELS - 1
    return (unit * scale).astype("f4")


@functools.cache
def _normal() -> Array:
    from statistics import NormalDist

    quantile = NormalDist().inv_cdf
    lower = np.array([quantile((level + 0.5) / _LEVELS) for level in range(_LEVELS // 2)])
    return np.concatenate([lower, -lower[::-1]])


class Noise(Computed):
    """`operand` plus `scale` times N(0, 1) or U(-1, 1), added in F32 and rounded to the operand's dtype."""

    def __init__(self, name: str, operand: Tensor, scale: float, seed: int, distribution: Distribution) -> None:
        assert operand.dtype in FLOATS and operand.ndim, operand
        super().__init__(operand.dtype, operand.shape)
        self.name, self.operand, self.scale, self.seed, self.distribution = name, operand, scale, seed, distribution
        self.uses_torch = operand.dtype == F16 and operand.numel >= _TORCH_PAYS_FROM_NUMEL
        tile, room = [], _TILE_NUMEL
        for size in reversed(operand.shape):
            tile.append(max(1, min(size, room)))
            room //= max(1, size)
        self.tile = tuple(tile[::-1])

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.operand.crop(box)]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        assert out is not None and out.flags.c_contiguous
        key = hashlib.sha256(f"{self.seed} {self.name} {[start for start, _ in box]}".encode()).digest()
        stream, levels = np.random.SFC64(int.from_bytes(key[:16])), _levels(self.distribution, self.scale)
        values, result = arrays[0].reshape(-1), out.reshape(-1)
        drawn, wide = context.scratch(F32, (2, min(_BLOCK_NUMEL, out.size))).view("f4")
        draws = context.scratch(I64, drawn.shape).view(np.intp)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, out.size, _BLOCK_NUMEL):
                block = slice(start, start + _BLOCK_NUMEL)
                count = len(result[block])
                draws[:count] = stream.random_raw((count + 3) // 4).view("<u2")[:count]
                levels.take(draws[:count], out=drawn[:count], mode="wrap")
                self._add(values[block], drawn[:count], wide[:count], result[block])
        if not all_finite(result, self.dtype) and (self._finite(values) & ~self._finite(result)).any():
            raise ValuesError(f"noise takes {self.name} beyond the range of {self.dtype.torch_name}; lower its scale")
        return out

    def _add(self, values: Array, drawn: Array, wide: Array, out: Array) -> None:
        if self.dtype == BF16:
            bits = wide.view("u4")
            np.left_shift(values, 16, out=bits, dtype="u4")
            wide += drawn
            bits += 0x8000  # To the nearest, with ties away from zero.
            np.right_shift(bits, 16, out=out, casting="unsafe")
        elif self.uses_torch:
            from reshard.tensors.kernels import as_torch

            exact = as_torch(wide, F32).copy_(as_torch(values, F16)).add_(as_torch(drawn, F32))
            as_torch(out, F16).copy_(exact)
        else:
            floats = f"f{self.dtype.itemsize}"
            np.add(values.view(floats), drawn, out=out.view(floats), casting="same_kind")

    def _finite(self, bits: Array) -> Array:
        finite: Array = bits & INFINITY_BITS[self.dtype] != INFINITY_BITS[self.dtype]
        return finite


def noisy(name: str, tensor: Tensor, scale: float, seed: int, distribution: Distribution = "normal") -> Tensor:
    """Tensors of different names get independent noise."""
    return Tensor.of(Noise(name, tensor, scale, seed, distribution)) if scale else tensor
