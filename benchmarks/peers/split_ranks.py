"""The usual script: load, chunk, save. With s3:// paths it downloads first and uploads afterwards."""

import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file


def split(source: Path, destination: Path, ranks: int) -> None:
    state = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    destination.mkdir(exist_ok=True)
    for rank in range(ranks):
        shard = {
            name: t if t.ndim == 1 else t.chunk(ranks, int("o_proj" in name or "down_proj" in name))[rank].contiguous()
            for name, t in state.items()
        }
        save_file(shard, destination / f"rank{rank}.safetensors")


source, destination, ranks = sys.argv[1], sys.argv[2], int(sys.argv[3])
if source.startswith("s3://"):
    import boto3

    client = boto3.client("s3")
    (bucket, prefix), (out_bucket, out_prefix) = (url[5:].split("/", 1) for url in (source, destination))
    with tempfile.TemporaryDirectory(dir=sys.argv[4]) as scratch:
        for entry in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]:
            client.download_file(bucket, entry["Key"], f"{scratch}/{Path(entry['Key']).name}")
        split(Path(scratch), Path(scratch, "out"), ranks)
        for file in Path(scratch, "out").iterdir():
            client.upload_file(str(file), out_bucket, f"{out_prefix}/{file.name}")
else:
    split(Path(source), Path(destination), ranks)
