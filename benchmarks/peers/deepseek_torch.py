"""What DeepSeek's convert.py and fp8_cast_bf16.py do, and transformers' quantiser, as plain torch on a CPU.

usage: deepseek_torch.py split SRC DST RANKS | dequantise SRC DST | quantise SRC DST
"""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

ROWS = re.compile(r"embed_tokens|lm_head|q_b_proj|kv_b_proj|gate_proj|up_proj")
COLUMNS = re.compile(r"o_proj|down_proj")


def split(source, destination, ranks):
    """Every rank's state is built in memory, and then saved. Names are left as they are, which costs the same."""
    ranks, experts = int(ranks), json.loads((source / "config.json").read_text())["n_routed_experts"]
    states = [{} for _ in range(ranks)]
    for path in sorted(source.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                if expert := re.search(r"\.experts\.(\d+)\.", name):
                    states[int(expert[1]) // (experts // ranks)][name] = tensor
                    continue
                axis = 0 if ROWS.search(name) else 1 if COLUMNS.search(name) else None
                for rank, state in enumerate(states):
                    state[name] = tensor if axis is None else tensor.chunk(ranks, axis)[rank].contiguous()
    for rank, state in enumerate(states):
        save_file(state, destination / f"model{rank}-mp{ranks}.safetensors")


def blocks(matrix):
    """In F32, as [row blocks, 128, column blocks, 128], so that scales broadcast and need not be expanded."""
    rows, width = matrix.shape
    matrix = matrix.float()
    if rows % 128 or width % 128:
        matrix = torch.nn.functional.pad(matrix, (0, -width % 128, 0, -rows % 128))
    return matrix.view(len(matrix) // 128, 128, -1, 128)


def matrix_of(blocked, shape, dtype):
    return blocked.view(len(blocked) * 128, -1)[: shape[0], : shape[1]].to(dtype).contiguous()


def dequantise(source, destination):
    weight_map = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    for path in sorted(source.glob("*.safetensors")):
        state = {}
        for name, tensor in load_file(path).items():
            if tensor.dtype == torch.float8_e4m3fn:
                with safe_open(source / weight_map[name + "_scale_inv"], "pt") as file:
                    scales = file.get_tensor(name + "_scale_inv")
                state[name] = matrix_of(blocks(tensor) * scales[:, None, :, None], tensor.shape, torch.bfloat16)
            elif not name.endswith("_scale_inv"):
                state[name] = tensor
        save_file(state, destination / path.name)


def quantise(source, destination):
    for path in sorted(source.glob("*.safetensors")):
        state = load_file(path)
        for name in [name for name in state if "_proj" in name]:
            blocked = blocks(state[name])
            largest = blocked.abs().amax((1, 3))
            factors = torch.where(largest > 0, 448 / largest, 1.0)
            scaled = (blocked * factors[:, None, :, None]).clamp(-448, 448)
            state[name] = matrix_of(scaled, state[name].shape, torch.float8_e4m3fn)
            state[name + "_scale_inv"] = 1 / factors
        save_file(state, destination / path.name)


if __name__ == "__main__":
    job, source, destination, *rest = sys.argv[1:]
    Path(destination).mkdir()
    {"split": split, "dequantise": dequantise, "quantise": quantise}[job](Path(source), Path(destination), *rest)
