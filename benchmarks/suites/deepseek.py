"""DeepSeek-V3 at its real widths, with two layers, 16 experts and a short vocabulary; and the whole model's plan."""

import json
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, peer, remove, reshard, speedup, timed
from benchmarks.models import nbytes_in, write_checkpoint
from tests.support import deepseek

_MIB = 1 << 20
_BUDGET_MIB = 256
# The released model without its multi-token-prediction layer, which the rank files do not hold.
_NEEDED_NBYTES = 673_150_611_808


def _plan(bench: Bench) -> Iterator[Row]:
    deepseek.write_sparse(sparse := bench.disk / "671b")
    command = reshard("convert", sparse, bench.disk / "out", "--to", "deepseek", "--tp", 16, "--dry-run", "--json")
    plan = bench.compare({"plan": command}, lambda: None, warm_up=False)["plan"]
    read = json.loads(plan.stdout)["bytes_read"] / _NEEDED_NBYTES
    met = plan.seconds < 10 and plan.peak_rss < 1e9 and read <= 1.05
    yield Row("plan 671B to 16 ranks", "", str(plan), "", f"reads {read:.4f}x", "10 s, 1 GB, 1.05x", met)


def run(bench: Bench) -> Iterator[Row]:
    yield from _plan(bench)
    ranks = 8 if bench.scale >= 1 else 2
    config = deepseek.V3 | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    config |= {"n_routed_experts": 2 * ranks, "vocab_size": 8192, "intermediate_size": 18432 if ranks == 8 else 2048}
    shapes = {name: shape for name, (_, shape) in deepseek.table(config).items() if "scale_inv" not in name}
    bf16, fp8, out = write_checkpoint(bench.tmpfs / "bf16", shapes, config), bench.tmpfs / "fp8", bench.tmpfs / "out"
    timed(reshard("convert", bf16, fp8, "--dtype", "fp8", "--max-shard-size", "500MB"))
    jobs = [
        ("BF16 to FP8", bf16, ["--dtype", "fp8"], peer("deepseek_torch", "quantise", bf16, out), 3),
        ("FP8 to BF16", fp8, ["--dtype", "bf16"], peer("deepseek_torch", "dequantise", fp8, out), 4),
        (
            f"FP8 to {ranks} ranks",
            fp8,
            ["--to", "deepseek", "--tp", ranks],
            peer("deepseek_torch", "split", fp8, out, ranks),
            3,
        ),
    ]
    for job, source, options, theirs, least in jobs:
        job, ours = f"{job}, {nbytes_in(source) / 1e9:.2f} GB", reshard("convert", source, out, *options)
        found = bench.compare({"ours": ours, "theirs": theirs}, lambda: remove(out), min(bench.repeats, 2))
        yield speedup(job, "plain torch", found["ours"], found["theirs"], least)
        imports = "import reshard.service.convert" + ", torch" * ("--dtype" in options)
        idle, tight = timed([ours[0], "-c", imports]), timed([*ours, "--memory", f"{_BUDGET_MIB}MiB"])
        used = (tight.peak_rss - idle.peak_rss) / _MIB
        job, target = f"{job}, --memory {_BUDGET_MIB}MiB", f"{_BUDGET_MIB} MiB or less"
        yield Row(job, "its imports alone", str(tight), str(idle), f"{used:.0f} MiB more", target, used <= _BUDGET_MIB)
        remove(out, bf16)
