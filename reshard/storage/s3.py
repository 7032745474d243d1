"""S3 and its compatibles, through s3fs. An upload is a multipart upload."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import aiohttp
import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions as boto
from botocore.handlers import add_expect_header
from botocore.utils import parse_timestamp

from reshard.errors import InputError, StorageError
from reshard.storage.base import ConflictError, File, Listing, Receipt, Upload, UploadGoneError, crc32c, join
from reshard.storage.bucket import BucketStore, Held, decode_crc, encode_crc
from reshard.storage.location import Location, Option
from reshard.storage.requests import PASSING_STATUSES, Body, PassingError, describe, request, timeout_s
from reshard.units import MIB

_BROKEN = (TimeoutError, ConnectionError, aiohttp.ClientError, boto.HTTPClientError, boto.ConnectionError)
_BROKEN_BODY = (boto.IncompleteReadError, boto.ResponseStreamingError)
# Completing a large upload can take minutes, so it gets the deadline of a request of this size.
_COMPLETE_NBYTES = 160 * MIB


class _NoSuchKeyError(StorageError):
    pass


_BY_CODE: dict[str, type[Exception]] = {
    "NoSuchKey": _NoSuchKeyError,
    "404": _NoSuchKeyError,
    "NoSuchUpload": UploadGoneError,
    "InvalidPart": UploadGoneError,
    "PreconditionFailed": ConflictError,
    "ConditionalRequestConflict": PassingError,
    "RequestTimeout": PassingError,
    "IncompleteBody": PassingError,
    "BadDigest": PassingError,
    "InternalError": PassingError,
}


@functools.cache
def _filesystem(options: tuple[tuple[str, Option], ...], environment: tuple[tuple[str, str], ...]) -> Any:
    given = dict(options)
    writing = {"StorageClass": given.get("storage_class"), "ACL": given.get("acl"), "SSEKMSKeyId": given.get("kms_key")}
    session = AioSession(profile=given.get("profile"))
    # Waiting for "100 Continue" would cost every part a round trip.
    session.unregister("before-call.s3", add_expect_header)
    # dateutil would parse every answer's date, which we seldom look at.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    filesystem = s3fs.S3FileSystem(
        session=session,
        **{key: given[key] for key in ("anon", "endpoint_url", "requester_pays") if key in given},
        client_kwargs={"region_name": given.get("region")},
        config_kwargs={
            "max_pool_connections": 128,
            "connect_timeout": min(10, timeout_s()),
            "read_timeout": timeout_s(_COMPLETE_NBYTES),
            "retries": {"total_max_attempts": 1},
            # Every part carries our own CRC32C, so hashing it again would only cost time.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "s3": {"payload_signing_enabled": False},
        },
        s3_additional_kwargs={key: value for key, value in writing.items() if value}
        | ({"ServerSideEncryption": "aws:kms"} if "kms_key" in given else {}),
        skip_instance_cache=True,
    )
    filesystem.retries = 1
    return filesystem


class S3Store(BucketStore):
    known_options = ("acl", "anon", "endpoint_url", "kms_key", "profile", "region", "requester_pays", "storage_class")

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        environment = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self.fs = _filesystem(location.options, environment)
        default = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        self.endpoint = str(self.options.get("endpoint_url", default))

    def _explain(self, name: str, error: Exception) -> Exception:
        cause = error.__cause__ if isinstance(error.__cause__, boto.ClientError | boto.BotoCoreError) else error
        if isinstance(cause, boto.ClientError):
            code = cause.response.get("Error", {}).get("Code", "")
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if code == "NoSuchBucket":
                return StorageError(f"the bucket s3://{self.bucket} does not exist")
            kind = _BY_CODE.get(code, PassingError if status in PASSING_STATUSES else StorageError)
            return kind(describe(self.shown(name), cause))
        if isinstance(cause, boto.NoCredentialsError | boto.ProfileNotFound | boto.PartialCredentialsError):
            return InputError(
                f"{self.location.shown}: no AWS credentials ({cause}); for a public bucket, set anon=true"
            )
        passing = isinstance(cause, _BROKEN + _BROKEN_BODY)
        return (PassingError if passing else StorageError)(describe(self.shown(name), cause))

    async def _send(self, operation: str, **parameters: Any) -> Any:
        return await self.fs._call_s3(operation, Bucket=self.bucket, **self.fs.req_kw, **parameters)

    def _call(self, operation: str, name: str, nbytes: int = 0, **parameters: Any) -> Any:
        if "Prefix" not in parameters:
            parameters["Key"] = self.key(name)
        return request(lambda: self._send(operation, **parameters), functools.partial(self._explain, name), nbytes)

    def _pages(self, operation: str, name: str, markers: dict[str, str], **parameters: Any) -> Iterator[Any]:
        while True:
            page = self._call(operation, name, **parameters)
            yield page
            if not page.get("IsTruncated"):
                return
            parameters |= {marker: page[following] for marker, following in markers.items()}

    def listing(self, folder: str = "") -> Listing:
        found, prefix = Listing({}, []), self.folder_key(folder)
        markers = {"ContinuationToken": "NextContinuationToken"}
        for page in self._pages("list_objects_v2", folder, markers, Prefix=prefix, Delimiter="/"):
            found.folders.extend(entry["Prefix"][len(prefix) : -1] for entry in page.get("CommonPrefixes", ()))
            for entry in page.get("Contents", ()):
                if name := entry["Key"][len(prefix) :]:
                    found.files[name] = self._file(join(folder, name), entry["Size"], entry)
        return found

    def _file(self, name: str, size: int, entry: dict[str, Any]) -> File:
        mtime = int(parse_timestamp(entry["LastModified"]).timestamp()) if "LastModified" in entry else 0
        return File(self.location, name, size, entry["ETag"].strip('"'), mtime)

    def stat(self, name: str) -> File | None:
        with suppress(_NoSuchKeyError):
            head = self._call("head_object", name)
            return self._file(name, head["ContentLength"], head)
        return None

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        async def get() -> None:
            span = f"bytes={offset}-{offset + len(out) - 1}"
            response = await self._send("get_object", Key=self.key(file.name), Range=span, IfMatch=f'"{file.version}"')
            body, filled = response["Body"], 0
            try:
                if response["ETag"].strip('"') != file.version:
                    raise _NoSuchKeyError
                if response["ContentLength"] != len(out):
                    raise StorageError(f"{file.shown}: asked for {len(out)} bytes and got {response['ContentLength']}")
                while chunk := await body.read(MIB):
                    out[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
            finally:
                body.close()
            if filled != len(out):
                raise PassingError(f"{file.shown}: the response was cut short")

        try:
            request(get, functools.partial(self._explain, file.name), len(out))
        except (ConflictError, _NoSuchKeyError):
            raise file.changed() from None

    def put(self, name: str, data: bytes, replacing: File | None = None, durable: bool = True) -> File:
        condition = {"IfMatch": f'"{replacing.version}"'} if replacing else {"IfNoneMatch": "*"}
        try:
            response = self._call(
                "put_object", name, len(data), Body=data, ChecksumCRC32C=encode_crc(crc32c(data)), **condition
            )
        except _NoSuchKeyError:
            raise ConflictError(f"{self.shown(name)} was removed by another process") from None
        return self._file(name, len(data), response)

    def delete(self, file: File) -> None:
        with suppress(ConflictError, _NoSuchKeyError):
            self._call("delete_object", file.name, IfMatch=f'"{file.version}"')

    def begin(self, name: str, size: int, staging: str) -> Upload:
        response = self._call("create_multipart_upload", name, ChecksumAlgorithm="CRC32C", ChecksumType="FULL_OBJECT")
        return Upload(name, response["UploadId"])

    def send_part(self, upload: Upload, receipt: Receipt, data: memoryview) -> None:
        part = {"UploadId": upload.token, "PartNumber": receipt.number, "ChecksumCRC32C": encode_crc(receipt.crc)}
        self._call("upload_part", upload.name, len(data), Body=Body(data), **part)

    def held_parts(self, upload: Upload) -> dict[int, Held]:
        markers = {"PartNumberMarker": "NextPartNumberMarker"}
        with suppress(UploadGoneError, _NoSuchKeyError):
            return {
                part["PartNumber"]: (
                    part["Size"],
                    decode_crc(part["ChecksumCRC32C"]) if part.get("ChecksumCRC32C") else None,
                    part["ETag"],
                )
                for page in self._pages("list_parts", upload.name, markers, UploadId=upload.token)
                for part in page.get("Parts", ())
            }
        return {}

    def complete(self, upload: Upload, parts: dict[int, Held], crc: int) -> None:
        listed = [
            {"PartNumber": number, "ETag": tag} | ({} if part_crc is None else {"ChecksumCRC32C": encode_crc(part_crc)})
            for number, (_, part_crc, tag) in parts.items()
        ]
        self._call(
            "complete_multipart_upload",
            upload.name,
            _COMPLETE_NBYTES,
            UploadId=upload.token,
            MultipartUpload={"Parts": listed},
            IfNoneMatch="*",
            # MinIO rejects the true checksum of an empty file.
            **({"ChecksumType": "FULL_OBJECT", "ChecksumCRC32C": encode_crc(crc)} if parts[1][0] else {}),
        )

    def abort(self, upload: Upload) -> None:
        with suppress(UploadGoneError, _NoSuchKeyError):
            self._call("abort_multipart_upload", upload.name, UploadId=upload.token)

    def open_uploads(self, name: str) -> list[Upload]:
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        return [
            Upload(name, entry["UploadId"])
            for page in self._pages("list_multipart_uploads", name, markers, Prefix=self.key(name))
            for entry in page.get("Uploads", ())
            if entry["Key"] == self.key(name)
        ]
