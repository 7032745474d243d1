"""How time and the workers' memory grow with the job; and start-up."""

import json
import re
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import models
from benchmarks.harness import Bench, Command, Row, Timing, remove, reshard, timed
from benchmarks.interfaces import one_node
from reshard.units import MIB

GROWING = {
    "tensors": lambda n: {"layers": 200 * n, "hidden": 64, "ffn": 64, "heads": 4, "kv_heads": 2, "vocab": 64},
    "bytes": lambda n: {"layers": 2, "hidden": 1024, "ffn": 24576 * n, "vocab": 8000 * n},
}


def run(bench: Bench) -> Iterator[Row]:
    for what, sizes in GROWING.items():
        folders = [models.llama(bench.tmpfs / str(n), **sizes(n)) for n in (10, 1)]
        yield from _growth(bench, f"ten times the {what}", folders)
        remove(*folders)
    yield from _start_up(bench)


def _actors_peak_rss(command: Command) -> int:
    """Of the actors that this process's cluster starts while a command runs, the largest."""
    peaks = []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(timed, command)
        while not wait([job], timeout=0.005).done:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError):
                    if process.name().startswith("ray::_Actor"):
                        peaks += re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        job.result()
    return max(map(int, peaks)) * 1024


def _reported(bench: Bench, command: Command, out: Path) -> Timing:
    """The median of the seconds that a job reports, after one run to warm up."""
    runs = [bench.compare({"": command}, lambda: remove(out), 1, warm_up=False)[""] for _ in range(1 + bench.repeats)]
    seconds = statistics.median(json.loads(run.stdout)["seconds"] for run in runs[1:])
    return Timing(seconds, max(run.peak_rss for run in runs))


def _growth(bench: Bench, job: str, folders: list[Path]) -> Iterator[Row]:
    out = bench.tmpfs / "out"
    commands = {folder.name: reshard("convert", folder, out, "--tp", 2, "--json") for folder in folders}
    # Not in turns: the large job alone would then always write into memory that has lain idle.
    large, small = (_reported(bench, command, out) for command in commands.values())
    ratio = large.seconds / small.seconds
    yield Row(job, "one tenth", str(large), str(small), f"{ratio:.1f}x", "11x at most", ratio <= 11)
    peaks = []
    with one_node() as address:
        for command in commands.values():
            peaks.append(_actors_peak_rss([*command, "--ray", address]))
            remove(out)
    figures, ratio = [f"{peak / MIB:.0f} MiB" for peak in peaks], peaks[0] / peaks[1]
    yield Row(f"{job}, a Ray actor's memory", "one tenth", *figures, f"{ratio - 1:+.0%}", "within 5%", ratio <= 1.05)


def _start_up(bench: Bench) -> Iterator[Row]:
    tiny, out = models.llama(bench.tmpfs / "tiny", 2, hidden=64, ffn=64, heads=8, vocab=64), bench.tmpfs / "out"
    commands = {
        "--help": reshard("--help"),
        "inspect": reshard("inspect", tiny),
        "a tiny job": reshard("convert", tiny, out, "--tp", 2),
    }
    for name, timing in bench.compare(commands, lambda: remove(out)).items():
        yield Row(f"{name}, the whole process", "", str(timing), "", "", "under 0.5 s", timing.seconds < 0.5)
