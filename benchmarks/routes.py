"""Every interface on every store."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.buckets import minio
from benchmarks.harness import Bench
from benchmarks.interfaces import Api, CommandLine, Interface, Options, Ray, Report
from benchmarks.sites import TRIES, Bucket, Folder, Site


class Route(NamedTuple):
    interface: Interface
    site: Site

    def __str__(self) -> str:
        return f"{self.interface.name}, {self.site.name}"

    def convert(self, options: Options, enough_s: Callable[[Report], float]) -> Report:
        """The quickest of some runs. One that is quick enough ends them."""
        reports = []
        while len(reports) < TRIES and not any(report["seconds"] <= enough_s(report) for report in reports):
            self.site.clear(self.site.out)
            reports.append(self.interface.convert(self.site.source, self.site.out, options))
        return min(reports, key=lambda report: report["seconds"])

    def examine(self, command: str, path: str, config: Path | None = None) -> float:
        """The best time of a command on a checkpoint. `diff` compares it with the site's source."""
        paths = [self.site.source, path] if command == "diff" else [path]
        options = {"config": config} if config and command != "verify" else {}
        return min(self.interface.seconds(command, paths, options) for _ in range(TRIES))


def _sites(bench: Bench) -> Iterator[Site]:
    yield Folder(bench.tmpfs, is_disk=False)
    yield Folder(bench.disk, is_disk=True)
    with minio(bench.tmpfs / "minio") as server:
        yield Bucket(server)


def every_route(bench: Bench) -> Iterator[Route]:
    """One after another, so that no server runs beside a route that does not use it."""
    for site in _sites(bench):
        for interface in (Api(), CommandLine(), Ray()):
            with interface.started():
                yield Route(interface, site)
        for path in (site.source, site.out):
            site.clear(path)
