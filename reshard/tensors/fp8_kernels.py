"""FP8 to floats and back, a tile at a time, on any device. Importing this module imports torch."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from reshard.errors import ValuesError
from reshard.tensors import boxes
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.devices import Device, as_torch, device_of, torch_dtype
from reshard.tensors.dtypes import BF16, BY_NAME, F8_E4M3, F8_E8M0, F16, F32, F64, U8, DType
from reshard.tensors.kernels import check_rounded
from reshard.tensors.quantised import BLOCK, grid_of, on_grid
from reshard.tensors.sources import Array
from reshard.units import ceil_div

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

_I8, _I16, _I32 = BY_NAME["I8"], BY_NAME["I16"], BY_NAME["I32"]
_LARGEST_CODE = 448.0
_LEAST_NORMAL = 2.0**-126
# An E4M3 code's bits, moved into an F16, are worth this many times less, subnormal codes included.
_F16_RATIO = 256
# A band of a wide matrix is multiplied a few rows at a time, so that its F32 products fit the scratch memory.
_PRODUCTS_NUMEL = 1 << 19


class Grid(NamedTuple):
    """An F32 factor for each block that `box` touches. Blocks are counted from the corner of the whole tensor."""

    factors: Array
    block: Shape
    box: Box

    def multiply(self, values: torch.Tensor, device: Device) -> torch.Tensor:
        """In place. A row of factors is made as wide as the box, and serves a whole band of rows."""
        factors = self.factors
        if factors.ndim and 1 < factors.shape[-1] < values.shape[-1]:
            skipped = self.box[-1][0] % self.block[-1]
            factors = np.repeat(factors, self.block[-1], axis=-1)[..., skipped : skipped + values.shape[-1]]
        rows = device.load(np.asarray(factors), F32)
        if factors.ndim < 2 or factors.shape[-2] in (1, values.shape[-2]):
            return values.mul_(rows)
        edge = self.block[-2]
        for band, start in enumerate(range(-(self.box[-2][0] % edge), values.shape[-2], edge)):
            values[..., max(start, 0) : start + edge, :].mul_(rows[..., band : band + 1, :])
        return values


def scale_values(scales: Array, dtype: DType) -> Array:
    """Stored scales as F32 numbers. A U8, like an E8M0, is an exponent."""
    return scales.view("f4") if dtype == F32 else as_torch(scales, F8_E8M0 if dtype == U8 else dtype).float().numpy()


def dequantise(
    name: str, codes: Array, source: DType, grid: Grid, out: Array, target: DType, context: "Context"
) -> None:
    """`out = codes * scales`: one multiplication in F32, and one rounding."""
    cannot_overflow = float(np.abs(grid.factors).max()) * _LARGEST_CODE <= torch.finfo(torch_dtype(target)).max
    if (
        source != F8_E4M3
        or target == F64
        or not cannot_overflow
        or codes.max() == 0xFF
        or codes.view("i1").max() == 0x7F
    ):
        exact = grid.multiply(as_torch(codes, source).float(), Device(context))
        as_torch(out, target).copy_(exact)
        check_rounded(name, exact, out, target)
        return
    # With no NaN codes, F16 hardware can decode them, many times faster than torch's own conversion.
    with device_of(context) as device:
        halves = device.empty(_I16, codes.shape).copy_(device.load(codes, _I8))
        halves.mul_(1 << 7).bitwise_and_(~0x4000)
        values = device.empty(F32, codes.shape).copy_(halves.view(torch.float16))
        device.store(grid._replace(factors=grid.factors * _F16_RATIO).multiply(values, device), out, target)


def _block_maxima(matrix: torch.Tensor, dtype: DType, device: Device) -> torch.Tensor:
    """The largest magnitude in each block, on the CPU. Without their signs, floats are ordered as integers, NaN last."""
    (rows, width), integer = matrix.shape, _I16 if dtype.itemsize == 2 else _I32
    bands, columns = grid_of((rows, width), BLOCK)
    magnitudes = device.empty(integer, (min(rows, BLOCK[0]), width))
    by_column = device.empty(integer, (bands, columns * BLOCK[1])).zero_()
    for band, bits in enumerate(matrix.view(magnitudes.dtype).split(BLOCK[0])):
        unsigned = torch.bitwise_and(bits, torch.iinfo(bits.dtype).max, out=magnitudes[: len(bits)])
        torch.amax(unsigned, 0, out=by_column[band, :width])
    return by_column.view(bands, columns, BLOCK[1]).amax(2).cpu().view(matrix.dtype).float()


def _factors(maxima: torch.Tensor, powers_of_two: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """What each block is multiplied by, and its stored scale, with the roundings of transformers' quantiser."""
    factors = torch.where(maxima > 0, maxima.reciprocal() * _LARGEST_CODE, 1.0)
    # Below about 1e-36 that overflows, and would turn the block's zeros into NaN.
    factors.nan_to_num_(posinf=1 / _LEAST_NORMAL)
    if not powers_of_two:
        return factors, factors.reciprocal()
    exponents = factors.reciprocal().clamp(min=_LEAST_NORMAL).log2().ceil().int()
    scales = ((exponents + 127) << 23).view(torch.float32)
    return scales.reciprocal(), scales


def quantise(name: str, matrix: Array, source: DType, out: Array, powers_of_two: bool, context: "Context") -> Array:
    """Write the E4M3 codes of whole blocks into `out`, and return their F32 scales."""
    if source not in (BF16, F16, F32):
        matrix, source = as_torch(matrix, source).float().numpy(), F32
    with device_of(context) as device:
        loaded = device.load(matrix, source)
        maxima = _block_maxima(loaded, source, device)
        if not np.isfinite(maxima.numpy()).all():
            raise ValuesError(f"{name} holds NaN or infinite values, so it cannot be quantised")
        factors, scales = _factors(maxima, powers_of_two)
        rows, width = matrix.shape
        step = ceil_div(rows, ceil_div(rows * width, _PRODUCTS_NUMEL))
        products = device.empty(F32, (step, width))
        for start in range(0, rows, step):
            box = ((start, stop := min(start + step, rows)), (0, width))
            grid = Grid(factors.numpy()[boxes.slices(on_grid(box, BLOCK))], BLOCK, box)
            # No product passes 448 by more than a rounding error, so there is nothing to clamp.
            values = grid.multiply(products[: stop - start].copy_(loaded[start:stop]), device)
            device.store(values, out[start:stop], F8_E4M3)
    return scales.numpy()
