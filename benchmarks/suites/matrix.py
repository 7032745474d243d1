"""Each layout that we write, read back into each that shares a family: the worst target of each source, on tmpfs.

Jobs run through the Python API in a warm process, so start-up is aside. The copy is `cp -r` of the larger side.
"""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import reshard
from benchmarks import models
from benchmarks.harness import Bench, Row, remove
from reshard.layouts.registry import layouts
from tests.support import deepseek

_LLAMA = {"hidden_size": 2304, "intermediate_size": 6144, "num_attention_heads": 18, "num_key_value_heads": 6}
_DEEPSEEK = {"hidden_size": 2048, "n_routed_experts": 16, "num_attention_heads": 16, "num_key_value_heads": 16}
CONFIGS = {
    "llama": _LLAMA | {"num_hidden_layers": 4, "vocab_size": 12032},
    "gptj": {"n_embd": 2304, "n_head": 12, "n_layer": 3, "vocab_size": 12032, "rotary_dim": 64},
    "t5": {"d_model": 1280, "d_kv": 64, "d_ff": 5120, "num_heads": 20, "num_layers": 5, "vocab_size": 12032},
    "deepseek_v3": deepseek.V3
    | _DEEPSEEK
    | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "vocab_size": 12032},
}
# Layouts that transpose, add or cast. The others only move bytes.
COMPUTING = ("mesh-jax", "gptj-split")


class Pair(NamedTuple):
    ratio: float
    target: str
    ours: float
    copy: float
    overread: float


def best_of(repeats: int, call: Callable[[], object], out: Path) -> float:
    times = []
    for _ in range(repeats):
        remove(out)
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def copy_seconds(folder: Path, out: Path) -> float:
    seconds = best_of(2, lambda: subprocess.run(["cp", "-r", folder, out], check=True), out)
    remove(out)
    return seconds


def _options(name: str) -> dict[str, object]:
    layout = layouts()[name]
    return {"to": name, "tp": 2 if "tp" in layout.sizes else 1, "set": {"lr": 3e-4} if "lr" in layout.settings else {}}


def _walk(bench: Bench, family: str, done: set[tuple[str, str]]) -> Iterator[tuple[str, Pair]]:
    names = [name for name, layout in layouts().items() if layout.write and family in (layout.families or [family])]
    model = models.of_family(bench.tmpfs / family, {**CONFIGS[family], "model_type": family})
    source, out, reports = bench.tmpfs / "source", bench.tmpfs / "out", []
    for origin in [name for name in names if layouts()[name].read]:
        if targets := [name for name in names if (origin, name) not in done]:
            reshard.convert(model, source, **_options(origin))
            per_byte = copy_seconds(source, out) / models.nbytes_in(source)
        for target in targets:
            options = _options(target) | {"config": model}
            if (target, family) == ("vllm", "gptj"):
                options["set"] = {"version": "0.30"}
            ours = best_of(2, lambda options=options: reports.append(reshard.convert(source, out, **options)), out)
            copy = per_byte * max(reports[-1].source_bytes, reports[-1].bytes_written)
            yield origin, Pair(ours / copy, target, ours, copy, reports[-1].bytes_read / reports[-1].source_bytes)
            done.add((origin, target))
        remove(source, out)
    remove(model)


def run(bench: Bench) -> Iterator[Row]:
    groups: dict[tuple[str, bool], list[Pair]] = {}
    done: set[tuple[str, str]] = set()
    for family in CONFIGS:
        for origin, pair in _walk(bench, family, done):
            groups.setdefault((origin, origin in COMPUTING or pair.target in COMPUTING), []).append(pair)
    for (origin, computes), pairs in groups.items():
        worst, limit = max(pairs), 2 if computes else 1.25
        job = f"{origin} to {len(pairs)} layouts, {'computing' if computes else 'moving'}; worst: {worst.target}"
        result = f"{worst.ratio:.2f}x (median {statistics.median(pair.ratio for pair in pairs):.2f}x)"
        yield Row(
            job,
            "cp -r",
            f"{worst.ours:.2f} s",
            f"{worst.copy:.2f} s",
            result,
            f"{limit}x at most",
            worst.ratio <= limit,
        )
    most = max(pair.overread for pairs in groups.values() for pair in pairs)
    yield Row(
        f"bytes read, worst of {len(done)} pairs",
        "the source's size",
        "",
        "",
        f"{most:.3f}x",
        "1.1x at most",
        most <= 1.1,
    )
