"""DeepSeek-V3 671B from bucket to bucket: its real plan, the driver's measured speed, and a projection from those."""

import time
from collections.abc import Iterator
from pathlib import Path

import reshard
from benchmarks import models
from benchmarks.buckets import BUCKET, minio
from benchmarks.harness import Bench, Row
from reshard.engine import cluster
from reshard.engine.journal import Journal
from reshard.engine.queue import Queue
from reshard.engine.record import Record
from reshard.engine.worker import Assignment, Result
from reshard.options import Options, Reading
from reshard.plan.tasks import Plan
from reshard.service.convert import Conversion
from reshard.service.reading import open_model, planning
from reshard.storage.base import Receipt
from reshard.storage.location import Location
from reshard.storage.s3 import S3Store
from reshard.storage.stores import open_store, open_writable
from reshard.units import GIB, show_size
from tests.support import deepseek

CORES, LINK_BYTES_PER_S = 32, 12.5e9


def _driver_seconds(plan: Plan, folder: Path) -> float:
    """The CPU time in which the driver hands out and journals every task, to real actors that do no I/O."""
    from reshard.engine import actors

    class Idle(actors._Actor):
        def run(self, tasks):
            return [
                Result(t.id, [Receipt(part.number, part.offset, part.size, 0) for part in t.parts], {}) for t in tasks
            ]

    store = open_writable(Location.parse(folder))
    journal = Journal(store, Record("id", "writing", "", {}, {}, "", 0, []), plan)
    queue = Queue(plan, [], lambda task, result: journal.add(result, task.nbytes), journal.tick)
    with cluster.connected("local", 2):
        pool = actors.ActorPool(queue, Assignment(store.location, {}, GIB), actors.Demand(2, 192, []))
        pool._remote_class = actors.ray.remote(Idle)
        started = time.process_time()
        pool.run()
        return time.process_time() - started


def run(bench: Bench) -> Iterator[Row]:
    deepseek.write_sparse(sparse := bench.disk / "671b")
    with minio(bench.tmpfs / "minio") as server:
        source = server.upload(models.llama(bench.tmpfs / "llama", 2), "llama")
        started = time.process_time()
        rate = reshard.convert(source, f"{BUCKET}/out", tp=8, ray="off").bytes_written / (time.process_time() - started)
        # Plan the reads as if the sparse files were in the bucket too.
        stand_in = open_store(Location.parse(sparse))
        stand_in.gap_nbytes, stand_in.request_nbytes = S3Store.gap_nbytes, S3Store.request_nbytes
        started = time.perf_counter()
        with planning():
            job = Conversion(
                open_model(sparse, Reading()), {"source": ""}, f"{BUCKET}/671b", Options(to="deepseek", tp=16)
            )
        plan_s, plan = time.perf_counter() - started, job.transaction.plan
    requests = plan.requests + sum(len(task.parts) for task in plan.tasks)
    figures = (
        f"{plan_s:.1f} s",
        "",
        f"{len(plan.tasks):,} tasks, {requests:,} requests, {show_size(plan.peak_memory)} a task at most",
    )
    yield Row(f"planning {show_size(plan.nbytes)} in 16 ranks, for a bucket", "", *figures)
    yield Row("a worker, bucket to bucket", "", f"{show_size(rate)}/s", "", "per second of its own CPU time")
    driver_rate = plan.nbytes / (driver_s := _driver_seconds(plan, bench.tmpfs / "journal"))
    figures = f"{driver_s:.1f} s of CPU", "", f"{show_size(driver_rate)}/s"
    yield Row("the driver, with workers that do no I/O", "", *figures, "64 GB/s or more", driver_rate >= 64e9)
    for nodes in (4, 16):
        bounds = {"cores": nodes * CORES * rate, "links": nodes * LINK_BYTES_PER_S, "the driver": driver_rate}
        bound = min(bounds, key=bounds.__getitem__)
        seconds = plan_s + plan.nbytes / bounds[bound]
        result = f"bound by {bound}; {requests / (seconds - plan_s):,.0f} requests/s; {CORES * 2} GiB of buffers a node at most"
        yield Row(f"projected: {nodes} nodes of {CORES} cores and 100 Gbit/s", "", f"{seconds:.0f} s", "", result)
