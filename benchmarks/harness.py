"""Timing whole processes side by side: warmed up, interleaved, and by the median."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]

# A child's peak RSS starts from its parent's, so a small process in between starts it and reports for it.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - started} {usage.ru_maxrss * 1024}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timing(NamedTuple):
    seconds: float
    peak_rss: int
    stdout: str = ""
    stderr: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_rss / 2**20:.0f} MiB"


class Row(NamedTuple):
    """One line of a table. `met` is None where there is no target."""

    job: str
    beside: str
    ours: str
    theirs: str
    result: str
    target: str = ""
    met: bool | None = None


def table(rows: Iterable[Row]) -> Iterator[str]:
    yield f"| Job | Beside | reshard | Theirs | Result | Target | |\n{'|---' * 7}|"
    for row in rows:
        yield "| " + " | ".join([*row[:6], {True: "met", False: "**missed**", None: ""}[row.met]]) + " |"


def reshard(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "reshard", *map(str, arguments)]


def peer(script: str, *arguments: object) -> list[str]:
    return [sys.executable, str(Path(__file__).parent / "peers" / f"{script}.py"), *map(str, arguments)]


def timed(command: Command) -> Timing:
    with tempfile.NamedTemporaryFile("r") as figures:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *map(str, command)]
        result = subprocess.run(launch, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stderr[-3000:]}")
        seconds, peak_rss = figures.read().split()
    return Timing(float(seconds), int(peak_rss), result.stdout, result.stderr)


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def speedup(job: str, beside: str, ours: Timing, theirs: Timing, least: float) -> Row:
    ratio = theirs.seconds / ours.seconds
    return Row(job, beside, str(ours), str(theirs), f"{ratio:.2f}x", f"{least:g}x or more", ratio >= least)


@dataclass
class Bench:
    """`tmpfs` and `disk` are empty folders of the suite's own. `scale` shrinks its models, for a quick look."""

    tmpfs: Path
    disk: Path
    repeats: int
    scale: float

    def compare(
        self,
        commands: Mapping[str, Command],
        reset: Callable[[], None],
        repeats: int | None = None,
        warm_up: bool = True,
    ) -> dict[str, Timing]:
        """`reset` runs before every command, untimed."""
        runs: dict[str, list[Timing]] = {name: [] for name in commands}
        for _ in range((repeats or self.repeats) + warm_up):
            for name, command in commands.items():
                reset()
                os.sync()
                time.sleep(0.05)
                runs[name].append(timed(command))
        reset()
        return {
            name: Timing(
                statistics.median(t.seconds for t in found[warm_up:]), max(t.peak_rss for t in found), found[-1].stdout
            )
            for name, found in runs.items()
        }
