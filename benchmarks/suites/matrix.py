"""Every layout that we read, into every one that we write and that shares a family, by every route.

Also `inspect`, `verify`, `diff` and `load` of each. Every single figure goes to stderr.
"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import reshard
from benchmarks import models
from benchmarks.harness import Bench, Row, remove
from benchmarks.interfaces import Report
from benchmarks.routes import Route, every_route
from reshard.layouts.registry import layouts
from tests.peers.launching import DEEPSPEED_PYTHON, launch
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


class Origin(NamedTuple):
    """A checkpoint, the size of its weights, and the layouts that it is converted to."""

    layout: str
    family: str
    folder: Path
    model: Path
    nbytes: int
    targets: list[str]


class Figure(NamedTuple):
    ratio: float
    case: str
    ours: float
    copy: float


def _options(name: str, family: str) -> dict[str, Any]:
    layout = layouts()[name]
    settings = {"lr": 3e-4} if "lr" in layout.settings else {}
    settings |= {"version": "0.30"} if (name, family) == ("vllm", "gptj") else {}
    return {"to": name, "tp": 2 if "tp" in layout.sizes else 1, "set": settings}


def _written(root: Path) -> Iterator[Origin]:
    """Each pair of layouts once, with the first family that both hold."""
    done: set[tuple[str, str]] = set()
    for family, config in CONFIGS.items():
        names = [name for name, layout in layouts().items() if layout.write and family in (layout.families or [family])]
        model = models.of_family(root / family, {**config, "model_type": family})
        for name in [name for name in names if layouts()[name].read]:
            if targets := [target for target in names if (name, target) not in done]:
                reshard.convert(model, folder := root / f"{family}-{name}", **_options(name, family))
                yield Origin(name, family, folder, model, models.nbytes_in(folder), targets)
                done.update((name, target) for target in targets)


def _trained(root: Path, like: Origin) -> Iterator[Origin]:
    """The layouts that only trainers write, from the real ones. ZeRO keeps F32 weights beside the optimizer's state."""
    launch(sys.executable, "benchmarks.peers.save_sharded", 2, like.model, root, "verl")
    yield like._replace(layout="dtensor", folder=root / "dtensor")
    half = models.of_family(root / "half", {**CONFIGS["llama"], "model_type": "llama", "num_hidden_layers": 1})
    launch(DEEPSPEED_PYTHON, "benchmarks.peers.save_sharded", 2, half, root, "zero")
    remove(root / "zero2")
    yield like._replace(layout="zero", folder=root / "zero3", model=half, nbytes=2 * models.nbytes_in(half))


def _pair(route: Route, origin: Origin, target: str, per_byte: float, limit: float) -> tuple[Figure, float]:
    """Beside a copy of the larger side; and the bytes read for each one needed."""

    def needed(report: Report) -> int:
        return max(origin.nbytes, report["bytes_written"])

    options = _options(target, origin.family) | {"config": origin.model / "config.json"}
    report = route.convert(options, lambda report: limit * per_byte * needed(report))
    ours, copy = report["seconds"], per_byte * needed(report)
    overread = report["bytes_read"] / min(needed(report), report["source_bytes"])
    return Figure(ours / copy, f"{origin.layout} to {target}", ours, copy), overread


def _summary(job: str, beside: str, figures: list[Figure], limit: float | None) -> Row:
    worst, result = max(figures), f"median {statistics.median(figure.ratio for figure in figures):.2f}x"
    times = f"{worst.ours:.2f} s", f"{worst.copy:.2f} s"
    row = Row(f"{job}; worst: {worst.case}", beside, *times, f"{worst.ratio:.2f}x; {result}")
    if limit is None:
        return row
    within = f"{sum(figure.ratio <= limit for figure in figures)} of {len(figures)} within"
    return row._replace(result=f"{row.result}; {within}", target=f"{limit}x at most", met=worst.ratio <= limit)


def walk(route: Route, origins: list[Origin], overreads: list[float]) -> Iterator[Row]:
    groups: dict[tuple[str, float | None], list[Figure]] = {("moving", 1.25): [], ("computing", 2): []}

    def add(kind: tuple[str, float | None], figure: Figure) -> None:
        groups.setdefault(kind, []).append(figure)
        print(f"{route}, {kind[0]}, {figure.case}: {figure.ours:.2f} s, {figure.ratio:.2f}x", file=sys.stderr)

    for origin in origins:
        per_byte = route.site.copy_seconds(origin.folder) / models.nbytes_in(origin.folder)
        for target in origin.targets:
            kind = ("computing", 2) if origin.layout in COMPUTING or target in COMPUTING else ("moving", 1.25)
            figure, overread = _pair(route, origin, target, per_byte, kind[1])
            add(kind, figure)
            overreads.append(overread)
        route.site.clear(route.site.out)
        for command in route.interface.commands:
            if command != "verify" or layouts()[origin.layout].write:
                ours = route.examine(command, route.site.source, origin.model / "config.json")
                label = "diff with itself" if command == "diff" else command
                add((label, None), Figure(ours / (copy := per_byte * origin.nbytes), origin.layout, ours, copy))
    for (kind, limit), figures in groups.items():
        if figures:
            yield _summary(f"{route}, {kind}", route.site.copier, figures, limit)


def run(bench: Bench) -> Iterator[Row]:
    origins = list(_written(bench.disk))
    origins += _trained(bench.disk, origins[0])
    overreads: list[float] = []
    for route in every_route(bench):
        yield from walk(route, origins, overreads)
    job, most = f"bytes read, worst of {sum(len(origin.targets) for origin in origins)} pairs", max(overreads)
    yield Row(job, "those needed", "", "", f"{most:.3f}x", "1.1x at most", most <= 1.1)
