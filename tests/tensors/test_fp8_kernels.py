"""The kernels against the plain formulas, on each device. `pytest --noconftest` runs this on a bare GPU machine."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from reshard.errors import ValuesError
from reshard.tensors import devices, fp8, ops
from reshard.tensors.dtypes import BF16, F16, F32
from reshard.tensors.quantised import BLOCK, WHOLE, Scaled, split_scales
from reshard.tensors.tensor import Tensor
from tests.support.deepseek import FP8, dequantised, quantised
from tests.support.memory import evaluated, in_memory

TARGETS = {BF16: torch.bfloat16, F16: torch.float16, F32: torch.float32}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU that torch can use")


@pytest.fixture(params=["cpu", "staged", pytest.param("cuda", marks=NO_GPU)])
def device(request, monkeypatch):
    """`staged` takes the GPU's path through its buffers, with the CPU standing in for it."""
    if request.param != "staged":
        return request.param
    monkeypatch.setattr(devices, "_thread", SimpleNamespace(stream=None))
    monkeypatch.setattr(devices.Gpu, "_pinned", devices.Gpu.empty)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: None))
    return "cpu:0"


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def every_code(rows, width, nan=False):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes if nan else codes[codes & 0x7F != 0x7F]
    return codes.repeat(rows * width // len(codes) + 1)[: rows * width].view(rows, width).view(FP8)


def scaled(codes, scales, block=BLOCK):
    return Tensor.of(Scaled(in_memory(codes), in_memory(scales), block))


def assert_bits(actual, expected):
    """The same bits, but any NaN for a NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    nan, integer = expected.float().isnan(), {1: torch.int8, 2: torch.int16, 4: torch.int32}[expected.element_size()]
    assert torch.equal(actual.float().isnan(), nan)
    assert torch.equal(actual.view(integer)[~nan], expected.view(integer)[~nan])


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("nan", [False, True])
def test_every_code_at_extreme_scales(device, target, nan):
    codes, small = every_code(3, 128, nan), [0.0, -0.0, 1e-45, 3e-42, 1.1e-38, 7e-31, 1.3e-7, 2.1e-4, -0.37, 1.0, 146.0]
    large = [1e20, 7.5e35, 2.0**121, float("inf")] if target != F16 else []
    for scale in [*small, *large, float("nan")]:
        scales = torch.tensor([[scale]])
        actual = evaluated(fp8.dequantise("w", scaled(codes, scales), target), device)
        assert_bits(actual, dequantised(codes, scales, TARGETS[target]))


@pytest.mark.parametrize("block", [BLOCK, (64, 32), (1, 128), (1, WHOLE), (WHOLE, WHOLE)])
def test_slices_of_ragged_blocks(device, block):
    codes, edges = every_code(300, 333), (min(block[0], 300), min(block[1], 333))
    scales = random(-(-300 // edges[0]), -(-333 // edges[1])).exp()
    tensor, expected = fp8.dequantise("w", scaled(codes, scales, block), BF16), dequantised(codes, scales, block=edges)
    for rows in (0, 300), (5, 6), (127, 129), (100, 290), (256, 300):
        for columns in (0, 333), (127, 129), (126, 129), (130, 140), (70, 330):
            assert_bits(evaluated(tensor.crop((rows, columns)), device), expected[slice(*rows), slice(*columns)])
    assert_bits(evaluated(tensor.transposed().narrow(0, 3, 200), device), expected.T[3:200])


def test_stacked_experts(device):
    codes, scales = every_code(3 * 130, 140).view(3, 130, 140), random(3, 2, 2).exp()
    tensor = fp8.dequantise("w", scaled(codes, scales, (1, *BLOCK)), BF16)
    assert_bits(evaluated(tensor, device), dequantised(codes, scales))
    assert_bits(evaluated(tensor.select(0, 2), device), dequantised(codes, scales)[2])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu, torch.bfloat16, torch.float16])
def test_types_of_scale(device, dtype):
    codes, exponents = every_code(130, 260), torch.tensor([[113, 120, 127], [130, 140, 126]], dtype=torch.uint8)
    exponents[0, 0] = 0 if dtype.itemsize == 1 else 113
    values = torch.ldexp(torch.ones(2, 3, dtype=torch.float64), exponents.int() - 127).float()
    stored = exponents.view(dtype) if dtype.itemsize == 1 else values.to(dtype)
    assert_bits(
        evaluated(fp8.dequantise("w", scaled(codes, stored), F32), device), dequantised(codes, values, torch.float)
    )


def test_e5m2_codes(device):
    codes, scales = every_code(2, 128, nan=True).view(torch.float8_e5m2), torch.tensor([[0.3]])
    assert_bits(evaluated(fp8.dequantise("w", scaled(codes, scales), BF16), device), dequantised(codes, scales))


def test_dequantising_past_the_range_fails(device):
    with pytest.raises(ValuesError, match=r"w has .* beyond the range of float16"):
        evaluated(fp8.dequantise("w", scaled(every_code(2, 128), torch.tensor([[147.0]])), F16), device)


@pytest.mark.parametrize("powers_of_two", [False, True])
@pytest.mark.parametrize("dtype", [*TARGETS.values(), torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (128, 256), (300, 333), (1100, 600), (130, 4200)])
def test_quantising(device, shape, dtype, powers_of_two):
    weight = (random(*shape) * random(shape[0], 1).exp() * 0.02).to(dtype)
    weight[128:256, :128] = 0
    codes, scales, _ = split_scales("w", fp8.quantise("w", in_memory(weight), powers_of_two))
    expected = quantised(weight, powers_of_two)
    assert_bits(evaluated(codes, device), expected[0])
    assert_bits(evaluated(scales, device), expected[1])
    inner = tuple((size // 3, size) for size in shape)
    assert_bits(evaluated(codes.crop(inner), device), expected[0][shape[0] // 3 :, shape[1] // 3 :])


@pytest.mark.parametrize("powers_of_two", [False, True])
def test_quantising_every_bfloat16(device, powers_of_two):
    """A block for each exponent from 2^-118 up, with the 127 exponents below it beside it."""
    bits = (torch.arange(9, 255)[:, None, None] - torch.arange(128)[:, None]).clamp(min=0) * 128 + torch.arange(128)
    weight = bits.short().view(torch.bfloat16).view(-1, 128)
    weight = torch.cat([weight, -weight], 1)
    codes, scales, _ = split_scales("w", fp8.quantise("w", in_memory(weight), powers_of_two))
    for actual, expected in zip((codes, scales), quantised(weight, powers_of_two)):
        assert_bits(evaluated(actual, device), expected)


def test_a_nearly_dead_block_stays_finite(device):
    weight = torch.tensor([[0.0, 1e-37, -3e-39]])
    assert quantised(weight)[0].float().isnan().any()
    back = evaluated(fp8.dequantise("w", fp8.quantise("w", in_memory(weight)), F32), device)
    torch.testing.assert_close(back, weight, rtol=0.07, atol=0)


@pytest.mark.parametrize("value", [float("inf"), -float("inf"), float("nan")])
@pytest.mark.parametrize("dtype", TARGETS.values())
def test_quantising_a_non_finite_weight_fails(device, dtype, value):
    weight = random(130, 140).to(dtype)
    weight[129, 139] = value
    with pytest.raises(ValuesError, match="the name holds NaN or infinite values"):
        evaluated(fp8.quantise("the name", in_memory(weight)), device)


@pytest.mark.parametrize(("source", "target"), [(a, b) for a in TARGETS for b in TARGETS if a != b], ids=str)
def test_casts(device, source, target):
    values = (random(70, 90) * random(70, 1).mul(9).clamp(max=8).exp()).to(TARGETS[source])
    for first in (1.0, float("nan"), float("inf")):
        values[0, 0] = first
        actual = evaluated(ops.cast("w", in_memory(values), target), device)
        assert_bits(actual, values.to(TARGETS[target]))
        assert torch.equal(
            actual.view(torch.uint8), evaluated(ops.cast("w", in_memory(values), target)).view(torch.uint8)
        )


def test_kernels_need_no_cluster_and_no_cloud_client():
    script = f"import sys, benchmarks.kernels, {__name__}, reshard.tensors.fp8_kernels; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "fsspec", "s3fs", "gcsfs", "botocore", "awscrt", "huggingface_hub"} & set(modules)
