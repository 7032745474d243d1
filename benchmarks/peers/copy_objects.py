"""A plain copy through this machine, from one S3 folder into another: 8 MiB ranges and parts, 16 in flight."""

import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
from botocore.config import Config

PART = 8 << 20


def copy(source: str, destination: str) -> None:
    unhashed = {"request_checksum_calculation": "when_required", "s3": {"payload_signing_enabled": False}}
    client = boto3.client("s3", config=Config(max_pool_connections=16, **unhashed))
    (bucket, prefix), (out_bucket, out_prefix) = (url[5:].split("/", 1) for url in (source, destination))
    with ThreadPoolExecutor(16) as pool:
        for entry in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]:
            target = {"Bucket": out_bucket, "Key": out_prefix + entry["Key"].removeprefix(prefix)}
            target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]

            def part(start: int, key: str = entry["Key"], target: dict[str, str] = target) -> dict[str, object]:
                body = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{start + PART - 1}")[
                    "Body"
                ].read()
                number = start // PART + 1
                return {
                    "PartNumber": number,
                    "ETag": client.upload_part(**target, PartNumber=number, Body=body)["ETag"],
                }

            parts = list(pool.map(part, range(0, entry["Size"], PART)))
            client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})


if __name__ == "__main__":
    copy(*sys.argv[1:])
