"""Awkward shapes and every interface, start-up aside; how time grows; and start-up itself."""

import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import reshard as api
from benchmarks import models
from benchmarks.buckets import BUCKET, minio
from benchmarks.harness import Bench, Row, remove, reshard, timed
from benchmarks.peers.copy_objects import copy
from benchmarks.suites.matrix import best_of, copy_seconds
from reshard.units import MIB

SHAPES = {
    "9,000 small tensors to 2 ranks": (
        {"layers": 1000, "hidden": 256, "ffn": 384, "heads": 4, "kv_heads": 2},
        {"tp": 2},
    ),
    "two huge tensors to 8 ranks": ({"layers": 1, "hidden": 1024, "ffn": 1024, "vocab": 250_000}, {"tp": 8}),
    "odd sizes to 7 x 3 ranks": (
        {"layers": 7, "hidden": 2002, "ffn": 7707, "heads": 7, "kv_heads": 1, "vocab": 30011},
        {"tp": 7, "pp": 3},
    ),
    "64 ranks": ({"layers": 2, "heads": 64, "vocab": 8000}, {"tp": 64}),
    "a cast to fp16": ({"layers": 2, "vocab": 8000}, {"dtype": "fp16"}),
}


def _beside_copy(job: str, beside: str, ours: float, theirs: float, limit: float | None) -> Row:
    target = (f"{limit}x at most", ours <= limit * theirs) if limit else ()
    return Row(job, beside, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}x", *target)


def run(bench: Bench) -> Iterator[Row]:
    out = bench.tmpfs / "out"
    with minio(bench.tmpfs / "minio") as server:
        for name, (sizes, options) in SHAPES.items():
            folder, limit = models.llama(bench.tmpfs / "model", **sizes), 2 if "dtype" in options else 1.25
            plain = copy_seconds(folder, out)
            ours = best_of(2, functools.partial(api.convert, folder, out, **options), out)
            yield _beside_copy(f"{name}, tmpfs", "cp -r", ours, plain, limit)
            if name == "64 ranks":
                yield from _other_commands(folder, out, plain)
            source, times = server.upload(folder, "in"), []
            remove(folder, out)
            for call in (functools.partial(api.convert, **options), copy):
                started = time.perf_counter()
                call(source, f"{BUCKET}/out")
                times.append(time.perf_counter() - started)
                server.remove("out")
            server.remove("in")
            yield _beside_copy(f"{name}, MinIO", "a copy with boto3", *times, limit)
    yield from _growth(bench)
    yield from _start_up(bench)


def _other_commands(folder: Path, ranks: Path, plain: float) -> Iterator[Row]:
    calls = {
        "inspect": lambda: api.inspect(ranks),
        "verify": lambda: api.verify(ranks),
        "diff": lambda: api.diff(folder, ranks),
        "load, the whole model": lambda: api.load(ranks),
    }
    for name, call in calls.items():
        yield _beside_copy(f"{name}, from 64 ranks", "cp -r", best_of(2, call, ranks.with_name("none")), plain, None)
    command = reshard("convert", folder, again := ranks.with_name("again"), "--tp", 64, "--json")
    for name, mode, key in (("the command line", "off", "seconds"), ("Ray", "local", "moving_seconds")):
        yield _beside_copy(
            f"64 ranks through {name}", "cp -r", json.loads(timed([*command, "--ray", mode]).stdout)[key], plain, 1.25
        )
        remove(again)


def _growth(bench: Bench) -> Iterator[Row]:
    out = bench.tmpfs / "out"
    growing = {}
    growing["tensors"] = lambda n: {"layers": 200 * n, "hidden": 64, "ffn": 64, "heads": 4, "kv_heads": 2, "vocab": 64}
    growing["bytes"] = lambda n: {"layers": 2, "hidden": 1024, "ffn": 24576 * n, "vocab": 8000 * n}
    for what, sizes in growing.items():
        runs = []
        for n in (1, 10):
            folder = models.llama(bench.tmpfs / "model", **sizes(n))
            runs.append(
                bench.compare({"": reshard("convert", folder, out, "--tp", 2, "--json")}, lambda: remove(out), 1)[""]
            )
            remove(folder)
        small, large = (json.loads(run.stdout)["seconds"] for run in runs)
        ours, theirs = (
            f"{seconds:.2f} s, {run.peak_rss / MIB:.0f} MiB" for seconds, run in ((large, runs[1]), (small, runs[0]))
        )
        yield Row(
            f"ten times the {what}",
            "one tenth",
            ours,
            theirs,
            f"{large / small:.1f}x",
            "11x at most",
            large <= 11 * small,
        )


def _start_up(bench: Bench) -> Iterator[Row]:
    tiny, out = models.llama(bench.tmpfs / "tiny", 2, hidden=64, ffn=64, heads=8, vocab=64), bench.tmpfs / "out"
    commands = {
        "--help": reshard("--help"),
        "inspect": reshard("inspect", tiny),
        "a tiny job": reshard("convert", tiny, out, "--tp", 2),
    }
    for name, timing in bench.compare(commands, lambda: remove(out)).items():
        yield Row(f"{name}, the whole process", "", str(timing), "", "", "under 0.5 s", timing.seconds < 0.5)
