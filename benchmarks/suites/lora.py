"""A rank-16 adapter on every linear layer, merged into a 2 GB Llama-shaped model on tmpfs."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import models
from benchmarks.harness import Bench, Row, peer, remove, reshard, speedup, timed
from reshard.units import MIB, show_size

_RANK = 16


def write_adapter(folder: Path, base: Path, dora: bool = False) -> Path:
    """In F32, as peft saves one."""
    generator, state, targets = torch.Generator().manual_seed(0), {}, set()
    for path in sorted(base.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in (name for name in file.keys() if name.endswith("_proj.weight")):  # noqa: SIM118
                rows, columns = file.get_slice(name).get_shape()
                module = "base_model.model." + name.removesuffix(".weight")
                state[f"{module}.lora_A.weight"] = torch.randn(_RANK, columns, generator=generator) * 0.02
                state[f"{module}.lora_B.weight"] = torch.randn(rows, _RANK, generator=generator) * 0.02
                state |= {f"{module}.lora_magnitude_vector": torch.rand(rows, generator=generator) + 1} if dora else {}
                targets.add(module.rpartition(".")[2])
    folder.mkdir()
    save_file(state, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 32, "target_modules": sorted(targets), "use_dora": dora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run(bench: Bench) -> Iterator[Row]:
    base, out = models.llama(bench.tmpfs / "base", max(1, round(4 * bench.scale))), bench.tmpfs / "out"
    adapter, size = write_adapter(bench.tmpfs / "adapter", base), show_size(models.nbytes_in(base))
    merge = reshard("convert", base, out, "--adapter", adapter, "--json")
    commands = {"ours": merge, "ranks": [*merge, "--tp", "8"], "peft": peer("peft_merge", base, adapter, out)}
    times = bench.compare(commands, lambda: remove(out))
    yield speedup(f"LoRA into {size}", "peft: load, merge, save", times["ours"], times["peft"], 3)
    yield speedup(f"LoRA into {size}, cut to 8 ranks", "peft, with no cut", times["ranks"], times["peft"], 3)
    report = json.loads(times["ours"].stdout)
    figures, ratio = (report["bytes_read"], report["source_bytes"]), report["bytes_read"] / report["source_bytes"]
    yield Row("bytes read", "both sources", *map(show_size, figures), f"{ratio:.3f}x", "1.1x at most", ratio <= 1.1)

    tiny = models.llama(bench.tmpfs / "tiny", 1, hidden=64, ffn=64, heads=8, vocab=64)
    idle = timed(reshard("convert", tiny, out, "--adapter", write_adapter(bench.tmpfs / "small", tiny))).peak_rss
    for kind, folder in (("LoRA", adapter), ("DoRA", write_adapter(bench.tmpfs / "dora", base, dora=True))):
        remove(out)
        peak = timed(reshard("convert", base, out, "--adapter", folder, "--memory", "256MiB")).peak_rss
        figures = f"{peak / MIB:.0f} MiB", f"{idle / MIB:.0f} MiB", f"{(peak - idle) / MIB:+.0f} MiB"
        yield Row(
            f"{kind}, --memory 256MiB", "the idle process", *figures, "within the budget", peak - idle <= 256 * MIB
        )
