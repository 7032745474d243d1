"""The speed of each kernel from host memory to host memory: `python -m benchmarks.kernels --device cuda`.

It needs only torch and NumPy, so that it runs on a bare GPU machine.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from reshard.tensors import fp8, ops
from reshard.tensors.dtypes import BF16, F8_E4M3, F16, F32, DType
from reshard.tensors.evaluate import SCRATCH_NBYTES, Context
from reshard.tensors.quantised import BLOCK, Scaled, grid_of
from reshard.tensors.tensor import Tensor
from tests.support.memory import fetch, in_memory

_SHAPE, _TILE_ROWS, _PASSES = (2048, 7168), 128, 10


def _jobs() -> dict[str, Tensor]:
    weight = torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0))
    scaled = Scaled(in_memory(weight.to(torch.float8_e4m3fn)), in_memory(torch.rand(grid_of(_SHAPE, BLOCK))), BLOCK)
    casts: list[tuple[DType, DType, torch.Tensor]] = [(F32, BF16, weight), (BF16, F16, weight.bfloat16())]
    return {
        f"{F8_E4M3} to BF16": fp8.dequantise("weight", Tensor.of(scaled), BF16),
        f"BF16 to {F8_E4M3}": fp8.quantise("weight", in_memory(weight.bfloat16())),
    } | {f"{source} to {target}": ops.cast("weight", in_memory(values), target) for source, target, values in casts}


def _worker(tensor: Tensor, device: str) -> Callable[[int], None]:
    def work(passes: int) -> None:
        scratch = np.empty(SCRATCH_NBYTES, np.uint8)
        for start in np.tile(np.arange(0, _SHAPE[0], _TILE_ROWS), passes).tolist():
            Context(fetch, device, scratch).evaluate(tensor.narrow(0, start, start + _TILE_ROWS))

    return work


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: this machine has no GPU that torch can use.")
        return
    print(f"| Kernel on {arguments.device}, {arguments.threads} threads | G elements/s |\n|---|---|")
    with ThreadPoolExecutor(arguments.threads, thread_name_prefix="reshard-task") as pool:
        for name, tensor in _jobs().items():
            work = _worker(tensor, arguments.device)
            list(pool.map(work, [1] * arguments.threads))
            started = time.perf_counter()
            list(pool.map(work, [_PASSES] * arguments.threads))
            print(
                f"| {name} | {tensor.numel * _PASSES * arguments.threads / (time.perf_counter() - started) / 1e9:.2f} |"
            )


if __name__ == "__main__":
    main()
