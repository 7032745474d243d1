"""MinIO for the benchmarks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support import servers

BUCKET = "s3://bench"


class Minio(NamedTuple):
    endpoint: str
    folder: Path

    def upload(self, folder: Path, prefix: str) -> str:
        client = servers.s3_client(self.endpoint)
        for file in filter(Path.is_file, folder.rglob("*")):
            client.upload_file(str(file), "bench", f"{prefix}/{file.relative_to(folder)}")
        return f"{BUCKET}/{prefix}"

    def remove(self, prefix: str) -> None:
        client = servers.s3_client(self.endpoint)
        for page in client.get_paginator("list_objects_v2").paginate(Bucket="bench", Prefix=f"{prefix}/"):
            for entry in page.get("Contents", ()):
                client.delete_object(Bucket="bench", Key=entry["Key"])
        # MinIO keeps what was deleted for minutes, and its folder is in memory.
        for path in (self.folder / ".minio.sys/tmp/.trash").iterdir():
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def minio(folder: Path) -> Iterator[Minio]:
    """A server with one bucket. Commands reach it through `AWS_ENDPOINT_URL`."""
    with servers.minio(folder) as endpoint:
        servers.s3_client(endpoint).create_bucket(Bucket="bench")
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        try:
            yield Minio(endpoint, folder)
        finally:
            del os.environ["AWS_ENDPOINT_URL"]
