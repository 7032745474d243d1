"""A Llama-shaped model cut to 8 ranks, on tmpfs and on disk."""

import json
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import models
from benchmarks.harness import Bench, Row, peer, remove, reshard, speedup, timed
from benchmarks.interfaces import one_node
from reshard.units import MIB, show_size

# Both sides remove the last output at the same point, since memory that was freed earlier can be slower to touch.
_ONCE_STARTED = """
import contextlib, os, shutil, sys, time, reshard.api
from reshard.engine.cluster import connected
from reshard.engine.queue import Queue
source, out, ray, when = sys.argv[1:]
pop, removing = Queue.pop, 0
def first_pop(queue):
    global removing
    Queue.pop, started = pop, time.monotonic()
    shutil.rmtree(out + ".old")
    removing = time.monotonic() - started
    return pop(queue)
with contextlib.nullcontext() if ray == "off" else connected(ray, 0):
    os.makedirs(out, exist_ok=True)
    if when == "job":
        shutil.rmtree(out)
    else:
        os.rename(out, out + ".old")
        Queue.pop = first_pop
    print(reshard.convert(source, out, tp=8, ray=ray).moving_seconds - removing)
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

    yield from _ray(bench, source, out)

    source, out = shutil.move(source, bench.disk / "llama"), bench.disk / "out"
    copy = ["sh", "-c", 'cp -r "$0" "$1" && sync', source, out]
    times = bench.compare({"ours": reshard("convert", source, out, "--tp", 8), "cp": copy}, lambda: remove(out))
    yield speedup(f"{size} on disk", "cp -r and sync", times["ours"], times["cp"], 1)
    remove(source)
    yield from _memory(bench)


def _ray(bench: Bench, source: Path, out: Path) -> Iterator[Row]:
    with one_node() as address:
        for when in ("first task", "job"):
            moving: dict[str, list[float]] = {address: [], "off": []}
            for _ in range(4 * bench.repeats):
                for mode, found in moving.items():
                    found.append(float(timed([sys.executable, "-c", _ONCE_STARTED, source, out, mode, when]).stdout))
            ray, threads = (statistics.median(found[1:]) for found in moving.values())
            figures = f"{ray:.2f} s", f"{threads:.2f} s", f"{ray / threads - 1:+.0%}"
            job = f"Ray, once started; memory freed just before the {when}"
            yield Row(job, "threads", *figures, "within 15%", ray <= 1.15 * threads)
    remove(out)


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
