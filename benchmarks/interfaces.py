"""The ways in which users start a job, each timed with its start-up aside."""

import json
import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import reshard
from benchmarks.harness import timed
from benchmarks.sites import seconds_of
from reshard.engine import cluster
from tests.support.cluster import ray_cluster

Options = Mapping[str, Any]
Report = dict[str, Any]

# A new node's agents go on importing for a few seconds.
_RAY_SETTLES_S = 5


@contextmanager
def one_node() -> Iterator[str]:
    """The address of a running cluster that has this machine's cores."""
    with ray_cluster(num_cpus=os.cpu_count()) as running:
        time.sleep(_RAY_SETTLES_S)
        yield running.address


class Interface(ABC):
    name: str
    # What it offers besides `convert`.
    commands: tuple[str, ...] = ()

    @contextmanager
    def started(self) -> Iterator[None]:
        yield

    @abstractmethod
    def convert(self, source: str, out: str, options: Options) -> Report: ...

    def seconds(self, command: str, paths: list[str], options: Options) -> float:
        return seconds_of(lambda: getattr(reshard, command)(*paths, **options))


class Api(Interface):
    name, commands = "API", ("inspect", "verify", "diff", "load")

    def convert(self, source: str, out: str, options: Options) -> Report:
        return reshard.convert(source, out, ray="off", **options).as_dict()


class CommandLine(Interface):
    """The whole process, less the time that Python says it spent importing."""

    name, commands = "command line", ("inspect", "verify", "diff")

    def _run(self, command: str, paths: list[str], options: Options) -> Report:
        flags = [f"--{key}={value}" for key, value in options.items() if key != "set"]
        flags += [f"--set={key}={value}" for key, value in options.get("set", {}).items()]
        run = timed([sys.executable, "-X", "importtime", "-m", "reshard", command, *paths, *flags, "--json"])
        importing = sum(map(int, re.findall(r"^import time: +(\d+) ", run.stderr, re.MULTILINE))) / 1e6
        assert 0 < importing < run.seconds
        return json.loads(run.stdout) | {"seconds": run.seconds - importing}

    def convert(self, source: str, out: str, options: Options) -> Report:
        return self._run("convert", [source, out], options)

    def seconds(self, command: str, paths: list[str], options: Options) -> float:
        return self._run(command, paths, options)["seconds"]


class Ray(Interface):
    """The whole call, less the wait for the first actor."""

    name = "Ray"

    @contextmanager
    def started(self) -> Iterator[None]:
        with one_node() as address, cluster.connected(address, 0):
            yield

    def convert(self, source: str, out: str, options: Options) -> Report:
        report = reshard.convert(source, out, **options)
        assert report.executor == "ray"
        return report.as_dict() | {"seconds": report.seconds - report.starting_seconds}
