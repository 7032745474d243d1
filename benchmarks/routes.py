"""The ways in which users start a job. Each gives the job's report and its seconds, start-up aside."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import reshard as api
from benchmarks.buckets import minio
from benchmarks.harness import Bench, reshard, timed
from benchmarks.sites import TRIES, Bucket, Folder, Site
from reshard.engine import cluster
from tests.support.cluster import ray_cluster

Options = Mapping[str, Any]
Report = dict[str, Any]

# A new node's agents go on importing for a few seconds.
RAY_SETTLES_S = 5


def through_api(site: Site, options: Options) -> Report:
    return api.convert(site.source, site.out, ray="off", **options).as_dict()


def through_command_line(site: Site, options: Options) -> Report:
    """The report's seconds leave out starting Python, and not what the job itself imports."""
    flags = [f"--{key}={value}" for key, value in options.items() if key != "set"]
    flags += [f"--set={key}={value}" for key, value in options.get("set", {}).items()]
    return json.loads(timed(reshard("convert", site.source, site.out, *flags, "--json")).stdout)


def through_ray(site: Site, options: Options) -> Report:
    """Planning and moving, without the wait for the first actor."""
    planning = api.convert(site.source, site.out, dry_run=True, **options).seconds
    report = api.convert(site.source, site.out, **options)
    assert report.executor == "ray"
    return report.as_dict() | {"seconds": planning + report.moving_seconds}


class Route(NamedTuple):
    interface: str
    site: Site
    convert: Callable[[Site, Options], Report]

    def __str__(self) -> str:
        return f"{self.interface}, {self.site.name}"

    def best(self, options: Options, enough_s: Callable[[Report], float]) -> Report:
        """The quickest of some runs. One that is quick enough ends them."""
        reports = []
        while len(reports) < TRIES and not any(report["seconds"] <= enough_s(report) for report in reports):
            self.site.clear(self.site.out)
            reports.append(self.convert(self.site, options))
        return min(reports, key=lambda report: report["seconds"])


def _tmpfs(bench: Bench) -> Site:
    return Folder(bench.tmpfs, is_disk=False)


@contextmanager
def _local(bench: Bench) -> Iterator[list[Route]]:
    disk = Folder(bench.disk, is_disk=True)
    yield [Route("API", _tmpfs(bench), through_api), Route("command line", disk, through_command_line)]


@contextmanager
def _on_minio(bench: Bench) -> Iterator[list[Route]]:
    with minio(bench.tmpfs / "minio") as server:
        yield [Route("API", Bucket(server), through_api)]


@contextmanager
def _on_ray(bench: Bench) -> Iterator[list[Route]]:
    with ray_cluster(num_cpus=os.cpu_count()) as running, cluster.connected(running.address, 0):
        time.sleep(RAY_SETTLES_S)
        yield [Route("Ray", _tmpfs(bench), through_ray)]


def every_route(bench: Bench) -> Iterator[Route]:
    """One after another, so that no server runs beside a route that does not use it."""
    for opened in (_local, _on_minio, _on_ray):
        with opened(bench) as routes:
            for route in routes:
                yield route
                for path in (route.site.source, route.site.out):
                    route.site.clear(path)
