"""Checkpoints that FSDP2 and DeepSpeed saved in F32, merged into Hugging Face files on tmpfs; and planning a large DCP."""

import io
import pickle
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from benchmarks import models
from benchmarks.buckets import BUCKET, minio
from benchmarks.harness import Bench, Command, Row, peer, remove, reshard, timed
from reshard.units import MIB, show_size
from tests.peers.launching import DEEPSPEED_PYTHON, launch
from tests.support.relay import relay

_SAVER = "benchmarks.peers.save_sharded"


def merged(bench: Bench, job: str, source: Path, beside: str, theirs: Command) -> Iterator[Row]:
    """`cp -r` copies the weights alone: as many bytes as are written, with no optimizer state."""
    hf, out = bench.tmpfs / "hf", bench.tmpfs / "out"
    ours = reshard("convert", source, out, "--config", hf)
    commands = {"ours": ours, "theirs": theirs, "copy": ["cp", "-r", hf, out]}
    times = bench.compare(commands, lambda: remove(out), min(bench.repeats, 2), warm_up=False)
    over_peer, over_copy = (times[name].seconds / times["ours"].seconds for name in ("theirs", "copy"))
    yield Row(
        f"{job}, {show_size(models.nbytes_in(hf))}",
        f"{beside}; cp -r",
        str(times["ours"]),
        f"{times['theirs']}; {times['copy'].seconds:.2f} s",
        f"{over_peer:.2f}x; {over_copy:.2f}x",
        "5x or more, or 1x cp -r",
        over_peer >= 5 or over_copy >= 1,
    )
    idle, peak = (timed([*ours, *flags]).peak_rss for flags in (["--dry-run"], ["--memory", "256MiB"]))
    figures = f"{peak / MIB:.0f} MiB", f"{idle / MIB:.0f} MiB", f"{(peak - idle) / MIB:+.0f} MiB"
    yield Row(f"{job}, --memory 256MiB", "the idle process", *figures, "within the budget", peak - idle <= 256 * MIB)
    remove(out, source)


def many_chunks(hf: Path, folder: Path, ranks: int) -> int:
    """The DCP that FSDP2 would save on that many ranks, from PyTorch's own classes. Returns its count of chunks."""
    folder.mkdir()
    shutil.copy(hf / "config.json", folder)
    state = {name: t for file in hf.glob("*.safetensors") for name, t in load_file(file).items()}
    entries, places, files = {}, {}, [io.BytesIO() for _ in range(ranks)]
    for name, tensor in state.items():
        key, part, chunks = f"model.{name}", tensor.chunk(ranks)[0].clone(), []
        torch.save(part, saved := io.BytesIO())
        for rank, file in enumerate(files):
            offsets = torch.Size([rank * len(part), 0][: part.ndim])
            chunks.append(dcp.ChunkStorageMetadata(offsets, part.shape))
            place = _StorageInfo(f"__{rank}_0.distcp", file.tell(), file.write(saved.getvalue()))
            places[dcp.MetadataIndex(key, offsets, rank)] = place
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), tensor.shape, chunks)
    for rank, file in enumerate(files):
        (folder / f"__{rank}_0.distcp").write_bytes(file.getvalue())
    paths = {f"model.{name}": ("model", name) for name in state}
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, paths, places)))
    return len(places)


def planned(bench: Bench) -> Iterator[Row]:
    sizes = {"hidden": 256, "ffn": 640, "heads": 4, "kv_heads": 2, "vocab": 1024}
    hf = models.llama(bench.tmpfs / "narrow", max(1, round(44 * bench.scale)), **sizes)
    count = many_chunks(hf, bench.tmpfs / "chunks", 128)
    with minio(bench.tmpfs / "minio") as server, relay(server.endpoint, 0.03) as slow:
        source = server.upload(bench.tmpfs / "chunks", "chunks")
        for to in (["--to", "hf"], ["--to", "vllm", "--tp", "2"]):
            plan = reshard("convert", source, f"{BUCKET}/out", *to, "--dry-run")
            ours = timed(["env", f"AWS_ENDPOINT_URL={slow}", *plan])
            job = f"planning a DCP of {count:,} chunks on MinIO behind 30 ms, {' '.join(to)}"
            yield Row(job, "", str(ours), "", f"{ours.seconds:.1f} s", "under 15 s", ours.seconds < 15)


def run(bench: Bench) -> Iterator[Row]:
    root, out = bench.tmpfs, bench.tmpfs / "out"
    sizes = {"hidden": 2048, "ffn": 5632, "kv_heads": 4, "vocab": round(32000 * bench.scale)}
    hf = models.llama(root / "hf", max(1, round(3 * bench.scale)), **sizes, dtype=torch.float32)
    launch(sys.executable, _SAVER, 4, hf, root, "fsdp")
    for kind, beside in (("dcp", "dcp_to_torch_save"), ("safetensors", "consolidate_safetensors_files")):
        yield from merged(bench, f"{kind} of 4 ranks", root / kind, beside, peer("merge_dcp", kind, root / kind, out))
    launch(DEEPSPEED_PYTHON, _SAVER, 2, hf, root, "zero")
    for stage in (2, 3):
        source = root / f"zero{stage}"
        script = [DEEPSPEED_PYTHON, source / "zero_to_fp32.py", source, out, "--safe_serialization"]
        theirs = ["env", "DS_ACCELERATOR=cpu", *script]
        yield from merged(bench, f"ZeRO {stage} of 2 ranks", source, "zero_to_fp32.py", theirs)
    remove(hf)
    yield from planned(bench)
