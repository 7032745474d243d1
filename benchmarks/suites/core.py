"""A Llama-shaped model cut to 8 ranks, on tmpfs and on disk."""

import json
import shutil
import statistics
import sys
from collections.abc import Iterator

from benchmarks import models
from benchmarks.harness import Bench, Row, peer, remove, reshard, speedup, timed
from benchmarks.interfaces import one_node
from reshard.units import MIB, show_size

# Both sides remove the last output just before their job, since memory that was freed earlier can be slower to touch.
_ONCE_STARTED = """
import contextlib, shutil, sys, reshard.api
from reshard.engine.cluster import connected
source, out, ray = sys.argv[1:]
with contextlib.nullcontext() if ray == "off" else connected(ray, 0):
    shutil.rmtree(out, ignore_errors=True)
    print(reshard.convert(source, out, tp=8, ray=ray).moving_seconds)
"""


def run(bench: Bench) -> Iterator[Row]:
    source, out = models.llama(bench.tmpfs / "llama", max(1, round(8 * bench.scale))), bench.tmpfs / "out"
    size = show_size(models.nbytes_in(source))
    cut = reshard("convert", source, out, "--tp", 8, "--json")
    commands = {"ours": cut, "script": peer("split_ranks", source, out, 8), "cp": ["cp", "-r", source, out]}
    times = bench.compare(commands, lambda: remove(out), 2 * bench.repeats - 1)
    yield speedup(f"{size} on tmpfs", "load_file, chunk, save_file", times["ours"], times["script"], 3)
    yield speedup(f"{size} on tmpfs", "cp -r", times["ours"], times["cp"], 1)
    report = json.loads(times["ours"].stdout)
    ratio = report["bytes_read"] / report["source_bytes"]
    yield Row(
        "bytes read",
        "the source's size",
        show_size(report["bytes_read"]),
        size,
        f"{ratio:.3f}x",
        "1.05x at most",
        ratio <= 1.05,
    )

    with one_node() as address:
        moving: dict[str, list[float]] = {address: [], "off": []}
        for _ in range(4 * bench.repeats):
            for mode, found in moving.items():
                found.append(float(timed([sys.executable, "-c", _ONCE_STARTED, source, out, mode]).stdout))
    remove(out)
    ray, threads = (statistics.median(found[1:]) for found in moving.values())
    yield Row(
        "Ray, once started",
        "threads",
        f"{ray:.2f} s",
        f"{threads:.2f} s",
        f"{ray / threads - 1:+.0%}",
        "within 15%",
        ray <= 1.15 * threads,
    )

    source, out = shutil.move(source, bench.disk / "llama"), bench.disk / "out"
    copy = ["sh", "-c", 'cp -r "$0" "$1" && sync', source, out]
    times = bench.compare({"ours": reshard("convert", source, out, "--tp", 8), "cp": copy}, lambda: remove(out))
    yield speedup(f"{size} on disk", "cp -r and sync", times["ours"], times["cp"], 1)
    remove(source)
    yield from _memory(bench)


def _memory(bench: Bench) -> Iterator[Row]:
    out = bench.tmpfs / "out"
    tiny = models.llama(bench.tmpfs / "tiny", 1, hidden=64, ffn=64, heads=8, vocab=64)
    idle = timed(reshard("convert", tiny, out, "--tp", 8)).peak_rss
    for layers in (2, 20):
        remove(out)
        source = models.llama(bench.tmpfs / "wide", layers, hidden=2048, ffn=2048, vocab=262144)
        peak = timed(reshard("convert", source, out, "--tp", 8, "--memory", "256MiB")).peak_rss
        job = f"--memory 256MiB, 1 GiB tensors, {layers} layers"
        figures = f"{peak / MIB:.0f} MiB", f"{idle / MIB:.0f} MiB", f"{(peak - idle) / MIB:+.0f} MiB"
        yield Row(job, "the idle process", *figures, "within the budget", peak - idle <= 256 * MIB)
        remove(source, out)
