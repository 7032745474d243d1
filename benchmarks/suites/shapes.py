"""Awkward shapes by every route, start-up aside."""

from collections.abc import Iterator
from pathlib import Path

import reshard
from benchmarks import models
from benchmarks.harness import Bench, Row
from benchmarks.routes import every_route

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
MERGED = "64 ranks, merged"
# The shapes whose output is also inspected, verified, compared and loaded.
EXAMINED = ("9,000 small tensors to 2 ranks", "64 ranks")


def _beside_copy(job: str, beside: str, ours: float, theirs: float, limit: float | None) -> Row:
    target = (f"{limit}x at most", ours <= limit * theirs) if limit else ()
    return Row(job, beside, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}x", *target)


def run(bench: Bench) -> Iterator[Row]:
    folders = {name: models.llama(bench.disk / str(n), **sizes) for n, (name, (sizes, _)) in enumerate(SHAPES.items())}
    folders[MERGED] = Path(reshard.convert(folders["64 ranks"], bench.disk / "ranks", tp=64).destination)
    jobs = {name: options for name, (_, options) in SHAPES.items()} | {MERGED: {"to": "hf"}}
    for route in every_route(bench):
        for name, options in jobs.items():
            plain, limit = route.site.copy_seconds(folders[name]), 2 if "dtype" in options else 1.25
            ours = route.convert(options, lambda report: 0)["seconds"]
            yield _beside_copy(f"{name}; {route}", route.site.copier, ours, plain, limit)
            for command in route.interface.commands if name in EXAMINED else ():
                ours = route.examine(command, route.site.out)
                yield _beside_copy(f"{command} of {name}; {route}", route.site.copier, ours, plain, None)
