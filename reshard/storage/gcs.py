"""Google Cloud Storage, through gcsfs. An upload is a folder of part objects, composed at the end."""

import functools
import os
from contextlib import suppress
from datetime import datetime
from typing import Any

# gcsfs's default class asks a gRPC service about every bucket, and importing it is slow.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable

from reshard.errors import StorageError
from reshard.storage.base import ConflictError, File, Listing, Receipt, Upload, UploadGoneError, crc32c, join
from reshard.storage.bucket import BucketStore, Held, decode_crc, encode_crc
from reshard.storage.location import Location, Option
from reshard.storage.requests import PASSING_STATUSES, Body, PassingError, describe, fill, request, retried

_MAX_SOURCES = 32
# Lifecycle rules match only a prefix or a suffix, and this one lets a rule find abandoned parts in any folder.
_SUFFIX = ".reshard-part"
_BYTES = "application/octet-stream"


class _NotFoundError(StorageError):
    pass


class _Client(GCSFileSystem):  # type: ignore[misc]
    """Without gcsfs's own retries, which would multiply ours."""

    _request = GCSFileSystem._request.__wrapped__


@functools.cache
def _filesystem(options: tuple[tuple[str, Option], ...], emulator: str | None) -> Any:
    given = {key: value for key, value in options if key not in ("anon", "kms_key")}
    if emulator or dict(options).get("anon"):
        given.setdefault("token", "anon")
    return _Client(**given, skip_instance_cache=True)


class GcsStore(BucketStore):
    known_options = ("anon", "endpoint_url", "kms_key", "project", "requester_pays", "token")

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.fs = _filesystem(location.options, os.environ.get("STORAGE_EMULATOR_HOST"))
        self.endpoint = self.fs.base.removesuffix("/storage/v1/")

    def _explain(self, name: str, error: Exception) -> Exception:
        message = describe(self.shown(name), error)
        if isinstance(error, FileNotFoundError):
            return _NotFoundError(message)
        if isinstance(error, FileExistsError):
            return ConflictError(f"{self.shown(name)} was written by another process")
        if isinstance(error, HttpError):
            hint = "; check the Google credentials" if error.code == 401 else ""
            return PassingError(message) if error.code in PASSING_STATUSES else StorageError(message + hint)
        passing = isinstance(error, TimeoutError | ConnectionError | aiohttp.ClientError) or is_retriable(error)
        return (PassingError if passing else StorageError)(message)

    def _call(self, method: str, path: str, name: str, /, nbytes: int = 0, **arguments: Any) -> Any:
        """One request. `path` has a slot for the bucket, and may have one for the object."""
        slots = (self.bucket, self.key(name))[: path.count("{}")]
        return request(
            lambda: self.fs._call(method, self.endpoint + path, *slots, **arguments),
            functools.partial(self._explain, name),
            nbytes,
        )

    def _file(self, name: str, entry: dict[str, Any]) -> File:
        mtime = datetime.fromisoformat(entry["updated"]).timestamp()
        return File(self.location, name, int(entry["size"]), str(entry["generation"]), mtime)

    def _entries(self, folder: str) -> tuple[dict[str, Any], list[str]]:
        prefix, token = self.folder_key(folder), None
        entries: dict[str, Any] = {}
        folders: list[str] = []
        while True:
            try:
                page = self._call(
                    "GET", "/storage/v1/b/{}/o", folder, prefix=prefix, delimiter="/", pageToken=token, json_out=True
                )
            except _NotFoundError:
                raise StorageError(f"the bucket gs://{self.bucket} does not exist") from None
            entries |= {entry["name"][len(prefix) :]: entry for entry in page.get("items", ())}
            folders += (name[len(prefix) :].rstrip("/") for name in page.get("prefixes", ()))
            if not (token := page.get("nextPageToken")):
                entries.pop("", None)
                return entries, sorted(set(folders))

    def listing(self, folder: str = "") -> Listing:
        entries, folders = self._entries(folder)
        return Listing({name: self._file(join(folder, name), entry) for name, entry in entries.items()}, folders)

    def stat(self, name: str) -> File | None:
        with suppress(_NotFoundError):
            return self._file(name, self._call("GET", "/storage/v1/b/{}/o/{}", name, json_out=True))
        return None

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        def attempt() -> None:
            _, data = self._call(
                "GET",
                "/download/storage/v1/b/{}/o/{}",
                file.name,
                nbytes=len(out),
                alt="media",
                ifGenerationMatch=file.version,
                headers={"Range": f"bytes={offset}-{offset + len(out) - 1}"},
            )
            fill(out, data, file.shown)

        try:
            retried(attempt)
        except (ConflictError, _NotFoundError):
            raise file.changed() from None

    def _upload(self, name: str, data: bytes | memoryview, crc: int, generation: str) -> File:
        entry = self._call(
            "POST",
            "/upload/storage/v1/b/{}/o",
            name,
            nbytes=len(data),
            uploadType="media",
            name=self.key(name),
            ifGenerationMatch=generation,
            kmsKeyName=self.options.get("kms_key"),
            data=Body(data),
            headers={
                "Content-Type": _BYTES,
                "Content-Length": str(len(data)),
                "X-Goog-Hash": f"crc32c={encode_crc(crc)}",
            },
            json_out=True,
        )
        return self._checked(name, entry, crc)

    def _checked(self, name: str, entry: dict[str, Any], crc: int) -> File:
        file = self._file(name, entry)
        if decode_crc(entry["crc32c"]) != crc:
            self.delete(file)
            raise PassingError(f"{self.shown(name)} was stored with another checksum than it was sent with")
        return file

    def put(self, name: str, data: bytes, replacing: File | None = None, durable: bool = True) -> File:
        return self._upload(name, data, crc32c(data), replacing.version if replacing else "0")

    def delete(self, file: File) -> None:
        with suppress(ConflictError, _NotFoundError):
            self._call("DELETE", "/storage/v1/b/{}/o/{}", file.name, ifGenerationMatch=file.version)

    def begin(self, name: str, size: int, staging: str) -> Upload:
        return Upload(name, f"{staging}/{os.urandom(8).hex()}")

    def send_part(self, upload: Upload, receipt: Receipt, data: memoryview) -> None:
        name = f"{upload.token}/{receipt.number}{_SUFFIX}"

        def attempt() -> None:
            try:
                self._upload(name, data, receipt.crc, "0")
            except ConflictError:
                # An earlier attempt stored this part. It stays if it holds the same bytes.
                with suppress(_NotFoundError):
                    self._checked(name, self._call("GET", "/storage/v1/b/{}/o/{}", name, json_out=True), receipt.crc)

        retried(attempt)

    def held_parts(self, upload: Upload) -> dict[int, Held]:
        return {
            int(name.removesuffix(_SUFFIX)): (int(entry["size"]), decode_crc(entry["crc32c"]), str(entry["generation"]))
            for name, entry in self._entries(upload.token)[0].items()
            if name.removesuffix(_SUFFIX).isdigit()
        }

    def _compose(self, name: str, sources: list[dict[str, str]]) -> dict[str, Any]:
        entry: dict[str, Any] = self._call(
            "POST",
            "/storage/v1/b/{}/o/{}/compose",
            name,
            ifGenerationMatch="0",
            kmsKeyName=self.options.get("kms_key"),
            json={"sourceObjects": sources, "destination": {"contentType": _BYTES}},
            json_out=True,
        )
        return entry

    def _branch(self, upload: Upload, sources: list[dict[str, str]]) -> dict[str, str]:
        while True:
            with suppress(ConflictError):  # Only a retry of a request that did arrive meets its own random name.
                entry = self._compose(f"{upload.token}/x{os.urandom(8).hex()}{_SUFFIX}", sources)
                return {"name": entry["name"], "generation": str(entry["generation"])}

    def complete(self, upload: Upload, parts: dict[int, Held], crc: int) -> None:
        sources = [
            {"name": self.key(f"{upload.token}/{n}{_SUFFIX}"), "generation": part[2]} for n, part in parts.items()
        ]
        try:
            while len(sources) > _MAX_SOURCES:
                starts = range(0, len(sources), _MAX_SOURCES)
                sources = [self._branch(upload, sources[start : start + _MAX_SOURCES]) for start in starts]
            self._checked(upload.name, self._compose(upload.name, sources), crc)
        except _NotFoundError:
            raise UploadGoneError(f"the uploaded parts of {self.shown(upload.name)} are gone") from None
