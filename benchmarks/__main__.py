"""Run benchmark suites, print their tables, and keep them in out/bench/."""

import argparse
import compileall
import importlib
import itertools
import json
import pkgutil
import tempfile
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import Bench, table
from tests.support.isolation import isolate


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each command, after one to warm up")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the models; the targets are for 1")
    parser.add_argument("--tmpfs", default="/dev/shm")
    arguments = parser.parse_args()
    isolate()
    # pip compiles what it installs, the peers' libraries included, but not an editable checkout.
    compileall.compile_dir(Path(__file__).parents[1] / "reshard", quiet=1)
    out = Path("out/bench").resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or names:
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        print(f"\n{suite.__doc__}\n")
        with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as tmpfs, tempfile.TemporaryDirectory(dir=out) as disk:
            shown, kept = itertools.tee(suite.run(Bench(Path(tmpfs), Path(disk), arguments.repeats, arguments.scale)))
            for line in table(shown):
                print(line, flush=True)
        (out / f"{name}.json").write_text(json.dumps([row._asdict() for row in kept], indent=1))


main()
