"""Dequantising and quantising, as lazy tensors. torch is imported only when one of them runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from reshard.errors import InputError
from reshard.tensors import boxes
from reshard.tensors.boxes import Box
from reshard.tensors.dtypes import F8_E4M3, F32, DType
from reshard.tensors.quantised import BLOCK, Scaled, grid_of, on_grid
from reshard.tensors.sources import Array, Computed, Constant, Source
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

_TILE_NUMEL = 1 << 19


class Dequantised(Computed):
    """Each code times its scale in F32, rounded once."""

    def __init__(self, name: str, scaled: Scaled, dtype: DType) -> None:
        super().__init__(dtype, scaled.shape)
        self.name, self.scaled = name, scaled

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.scaled.codes.crop(box), self.scaled.scales.crop(on_grid(box, self.scaled.block))]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        from reshard.tensors import fp8_kernels

        out = context.scratch(self.dtype, arrays[0].shape) if out is None else out
        scales = fp8_kernels.scale_values(arrays[1], self.scaled.scales.dtype)
        grid = fp8_kernels.Grid(scales, self.scaled.block, box)
        fp8_kernels.dequantise(self.name, arrays[0], self.scaled.dtype, grid, out, self.dtype, context)
        return out


def dequantise(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """A quantised tensor as plain floats, however it has been cut. `name` is for the message if it overflows."""

    def plain(source: Source) -> Source:
        if isinstance(source, Constant) and not source.bits:
            return Constant(dtype)
        if not isinstance(source, Scaled):
            raise InputError(f"{name} is FP8 and has no scale")
        return Dequantised(name, source, dtype)

    return tensor.substituted(dtype, plain)


class _CodesAndScales(Computed):
    """A matrix in block FP8. Each row holds its codes, and then the bytes of the F32 scales of its blocks.

    Both come from one pass over a tile, which the tile cache keeps while the two stored tensors take their parts.
    """

    def __init__(self, name: str, operand: Tensor, powers_of_two: bool) -> None:
        (rows, self.width), self.grid = operand.shape, grid_of(operand.shape, BLOCK)
        super().__init__(F8_E4M3, (rows, self.width + F32.itemsize * self.grid[1]))
        self.name, self.operand, self.powers_of_two = name, operand, powers_of_two
        # A power of two, so that the cuts between ranks tend to fall between tiles.
        self.bands = 1 << max(0, (_TILE_NUMEL // (BLOCK[0] * self.width)).bit_length() - 1)
        self.tile = (self.bands * BLOCK[0], self.shape[1])

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.operand.narrow(0, *box[0])]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        from reshard.tensors import fp8_kernels

        out = context.scratch(self.dtype, boxes.shape_of(box)) if out is None else out
        codes = out[:, : self.width]
        scales = fp8_kernels.quantise(self.name, arrays[0], self.operand.dtype, codes, self.powers_of_two, context)
        out[:, self.width :] = np.repeat(scales.view("u1"), BLOCK[0], axis=0)[: len(out)]
        return out


class _NewScales(Computed):
    by_product = True

    def __init__(self, both: _CodesAndScales) -> None:
        super().__init__(F32, both.grid)
        self.both, self.tile = both, (both.bands, both.grid[1])

    def inputs(self, box: Box) -> Sequence[Tensor]:
        rows = (box[0][0] * BLOCK[0], (box[0][1] - 1) * BLOCK[0] + 1)
        return [Tensor.of(self.both).crop((rows, (self.both.width, self.both.shape[1])))]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        return np.ascontiguousarray(arrays[0][:: BLOCK[0]]).view(F32.bits)


def quantise(name: str, matrix: Tensor, powers_of_two: bool = False) -> Tensor:
    """A matrix of plain floats in FP8 blocks. With `powers_of_two`, the scales are ue8m0, held as F32."""
    both = _CodesAndScales(name, matrix, powers_of_two)
    return Tensor.of(Scaled(Tensor.of(both).narrow(1, 0, both.width), Tensor.of(_NewScales(both)), BLOCK))


class ScalesInF32(Computed):
    """Scales of any stored type, as the F32 numbers that they stand for."""

    def __init__(self, scales: Tensor) -> None:
        super().__init__(F32, scales.shape)
        self.scales = scales

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return [self.scales.crop(box)]

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        from reshard.tensors import fp8_kernels

        return fp8_kernels.scale_values(arrays[0], self.scales.dtype).view(F32.bits)
