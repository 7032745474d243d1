"""A Llama-shaped model upcycled to 8 experts, on tmpfs."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks import models
from benchmarks.harness import Bench, Row, remove, reshard, speedup
from reshard.units import MIB, show_size
from tests.support.upcycling import save_tokenizer

ROOT = Path(__file__).parents[2]


def run(bench: Bench) -> Iterator[Row]:
    subprocess.run(["make", "--silent", "mergekit"], cwd=ROOT, check=True)
    layers = max(1, round(16 * bench.scale))
    base = models.llama(bench.tmpfs / "base", layers, hidden=1024, ffn=2816, heads=16, kv_heads=8)
    save_tokenizer(base)
    recipe, out = bench.tmpfs / "moe.yml", bench.tmpfs / "out"
    ours = reshard("moe", recipe, out)
    theirs = [ROOT / ".tools/mergekit/bin/mergekit-moe", recipe, out]
    for noise, least in (({}, 5), ({"noise_scale": 0.01}, 2.5)):
        experts = [{"source_model": str(base)} | noise for _ in range(8)]
        recipe.write_text(yaml.safe_dump({"base_model": str(base), "gate_mode": "random", "experts": experts}))
        job = f"8 experts from {show_size(models.nbytes_in(base))}, {'with' if noise else 'no'} noise"
        times = bench.compare({"ours": ours, "theirs": theirs}, lambda: remove(out), min(2, bench.repeats), not noise)
        yield speedup(job, "mergekit-moe", times["ours"], times["theirs"], least)
        peak, their_peak = times["ours"].peak_rss, times["theirs"].peak_rss
        sizes = f"{peak / MIB:.0f} MiB", f"{their_peak / MIB:.0f} MiB"
        yield Row(
            "peak memory", "mergekit-moe", *sizes, f"{peak / their_peak:.3f}x", "0.25x at most", 4 * peak <= their_peak
        )
    small = bench.compare({"ours": [*ours, "--memory", "256MiB"]}, lambda: remove(out), 1, warm_up=False)["ours"]
    peak = f"{small.peak_rss / MIB:.0f} MiB"
    yield Row(
        "with noise, --memory 256MiB",
        "the budget",
        str(small),
        "",
        peak,
        "256 MiB at most",
        small.peak_rss <= 256 * MIB,
    )
