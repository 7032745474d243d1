"""A plain copy through this machine, from one S3 folder into another: 8 MiB ranges and parts, 16 in flight."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
from botocore.config import Config

PART = 8 << 20


def copy(source: str, destination: str) -> None:
    unhashed = {"request_checksum_calculation": "when_required", "s3": {"payload_signing_enabled": False}}
    client = boto3.client("s3", config=Config(max_pool_connections=24, **unhashed))
    (bucket, prefix), (out_bucket, out_prefix) = (url[5:].split("/", 1) for url in (source, destination))

    def copy_object(entry: dict[str, Any]) -> None:
        origin = {"Bucket": bucket, "Key": entry["Key"]}
        target = {"Bucket": out_bucket, "Key": out_prefix + entry["Key"].removeprefix(prefix)}
        if entry["Size"] <= PART:
            client.put_object(**target, Body=client.get_object(**origin)["Body"].read())
            return
        target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]

        def copy_part(start: int) -> dict[str, object]:
            body = client.get_object(**origin, Range=f"bytes={start}-{start + PART - 1}")["Body"].read()
            number = start // PART + 1
            return {"PartNumber": number, "ETag": client.upload_part(**target, PartNumber=number, Body=body)["ETag"]}

        parts = list(pool.map(copy_part, range(0, entry["Size"], PART)))
        client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})

    with ThreadPoolExecutor(16) as pool, ThreadPoolExecutor(8) as objects:
        list(objects.map(copy_object, client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]))


if __name__ == "__main__":
    copy(*sys.argv[1:])
