"""A Llama-shaped model cut to 8 ranks, from one MinIO bucket into another. MinIO shares the machine's cores."""

import json
from collections.abc import Iterator

from benchmarks import models
from benchmarks.buckets import BUCKET, minio
from benchmarks.harness import Bench, Row, peer, remove, reshard, speedup, timed
from reshard.units import MIB, show_size
from tests.support.relay import relay

GIGABIT = 125_000_000


def run(bench: Bench) -> Iterator[Row]:
    folder = models.llama(bench.tmpfs / "llama", max(1, round(5 * bench.scale)))
    nbytes, out = models.nbytes_in(folder), f"{BUCKET}/out"
    size = show_size(nbytes)
    with minio(bench.tmpfs / "minio") as server:
        source = server.upload(folder, "llama")
        remove(folder)
        cut = reshard("convert", source, out, "--tp", 8, "--json")
        commands = {"ours": cut, "script": peer("split_ranks", source, out, 8, bench.tmpfs)}
        times = bench.compare(commands, lambda: server.remove("out"))
        yield speedup(f"{size}, MinIO to MinIO", "download, script, upload", times["ours"], times["script"], 3)
        read = json.loads(times["ours"].stdout)["bytes_read"]
        yield Row(
            "bytes read",
            "the source's size",
            show_size(read),
            size,
            f"{read / nbytes:.3f}x",
            "1.05x at most",
            read <= 1.05 * nbytes,
        )

        idle = timed([*cut, "--dry-run"]).peak_rss
        peak = timed([*cut, "--memory", "256MiB"]).peak_rss
        figures = f"{peak / MIB:.0f} MiB", f"{idle / MIB:.0f} MiB", f"{(peak - idle) / MIB:+.0f} MiB"
        yield Row("--memory 256MiB", "the idle process", *figures, "within the budget", peak - idle <= 256 * MIB)

        with relay(server.endpoint, 0.03, GIGABIT) as slow:
            slowly = ["env", f"AWS_ENDPOINT_URL={slow}", *cut]
            ours = bench.compare({"ours": slowly}, lambda: server.remove("out"), repeats=1, warm_up=False)["ours"]
        share = nbytes / GIGABIT / ours.seconds
        yield Row(
            f"{size}, behind 1 Gbit/s and 30 ms",
            "the link's limit",
            str(ours),
            f"{nbytes / GIGABIT:.2f} s",
            f"{share:.0%}",
            "85% or more",
            share >= 0.85,
        )
