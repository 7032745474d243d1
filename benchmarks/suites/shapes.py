"""Awkward shapes and every interface, start-up aside; how time grows; and start-up itself."""

import json
from collections.abc import Iterator

import reshard as api
from benchmarks import models
from benchmarks.harness import Bench, Row, remove, reshard
from benchmarks.routes import Route, every_route
from benchmarks.sites import TRIES, seconds_of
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
# The shapes whose output is also inspected, verified, compared and loaded.
EXAMINED = ("9,000 small tensors to 2 ranks", "64 ranks")


def _beside_copy(job: str, beside: str, ours: float, theirs: float, limit: float | None) -> Row:
    target = (f"{limit}x at most", ours <= limit * theirs) if limit else ()
    return Row(job, beside, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}x", *target)


def run(bench: Bench) -> Iterator[Row]:
    folders = {name: models.llama(bench.disk / str(n), **sizes) for n, (name, (sizes, _)) in enumerate(SHAPES.items())}
    for route in every_route(bench):
        for name, (_, options) in SHAPES.items():
            route.site.hold(folders[name])
            plain, limit = route.site.copy_seconds(), 2 if "dtype" in options else 1.25
            ours = route.best(options, lambda report: 0)["seconds"]
            yield _beside_copy(f"{name}; {route}", route.site.copier, ours, plain, limit)
            if route.interface == "API" and name in EXAMINED:
                yield from _other_commands(route, name, plain)
    yield from _growth(bench)
    yield from _start_up(bench)


def _other_commands(route: Route, shape: str, plain: float) -> Iterator[Row]:
    source, ranks = route.site.source, route.site.out
    calls = {
        "inspect": lambda: api.inspect(ranks),
        "verify": lambda: api.verify(ranks),
        "diff": lambda: api.diff(source, ranks),
        "load": lambda: api.load(ranks),
    }
    for name, call in calls.items():
        ours = min(seconds_of(call) for _ in range(TRIES))
        yield _beside_copy(f"{name} of {shape}; {route}", route.site.copier, ours, plain, None)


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
