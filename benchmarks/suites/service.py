"""Resuming, the journal's cost, and clusters of 1, 2 and 4 nodes, each behind a link of its own."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import models
from benchmarks.buckets import BUCKET, minio
from benchmarks.harness import Bench, Row, remove, reshard, timed
from reshard.units import show_size
from tests.support.cluster import NODE, ray_cluster
from tests.support.relay import relay

LINK_BYTES_PER_S = 30_000_000
_NO_JOURNAL = "import reshard.engine.journal as j, reshard.cli.main as m; j.Journal.add = lambda *a: None; m.main()"


def _staged_nbytes(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.glob(".reshard/*/*"))


def run(bench: Bench) -> Iterator[Row]:
    source, out = models.llama(bench.tmpfs / "llama", max(1, round(4 * bench.scale))), bench.tmpfs / "out"
    nbytes, cut = models.nbytes_in(source), reshard("convert", source, out, "--tp", 8, "--json")
    size = show_size(nbytes)
    with subprocess.Popen(cut, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while _staged_nbytes(out) < 0.8 * nbytes:
            time.sleep(0.002)
        job.kill()
    again = json.loads(timed(cut).stdout)["bytes_written"]
    share = again / nbytes
    yield Row(
        f"rerun of {size}, killed at 80%",
        "the whole",
        show_size(again),
        size,
        f"{share:.0%}",
        "25% at most",
        share <= 0.25,
    )

    commands = {"with": cut, "without": [cut[0], "-c", _NO_JOURNAL, *cut[3:]]}
    times = bench.compare(commands, lambda: remove(out), 2 * bench.repeats + 1)
    cost = times["with"].seconds / times["without"].seconds - 1
    yield Row(f"{size} on tmpfs", "no journal", *map(str, times.values()), f"{cost:+.1%}", "under 5%", cost < 0.05)
    yield from _nodes(bench, source)


def _nodes(bench: Bench, folder: Path) -> Iterator[Row]:
    with minio(bench.tmpfs / "minio") as server, ExitStack() as stack:
        source, size = server.upload(folder, "llama"), show_size(models.nbytes_in(folder))
        cluster = stack.enter_context(ray_cluster(num_cpus=0))
        job = reshard("convert", source, f"{BUCKET}/out", "--tp", 2, "--ray", cluster.address, "--json")
        for nodes in (1, 2, 4):
            while len(cluster.worker_nodes) < nodes:
                os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(relay(server.endpoint, 0.03, LINK_BYTES_PER_S))
                cluster.add_node(**NODE)
            os.environ["AWS_ENDPOINT_URL"] = server.endpoint
            whole = timed(job)
            server.remove("out")
            times = {
                "whole process": whole.seconds,
                "from the first worker on": json.loads(whole.stdout)["moving_seconds"],
            }
            if nodes == 1:
                alone = times
                continue
            for what, seconds in times.items():
                share, figures = alone[what] / nodes / seconds, (f"{seconds:.1f} s", f"{alone[what]:.1f} s")
                job_name = f"{size}, {nodes} nodes at {show_size(LINK_BYTES_PER_S)}/s, {what}"
                yield Row(job_name, "1 node", *figures, f"{share:.0%} of linear", "90% or more", share >= 0.9)
