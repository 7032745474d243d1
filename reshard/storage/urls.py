"""Any other fsspec URL, for reading. Such stores cannot pin a read, so changes show at the job's final check."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import fsspec

from reshard.errors import InputError, ReshardError, StorageError
from reshard.storage.base import File, Listing, Store, join
from reshard.storage.location import Location
from reshard.storage.requests import PASSING_STATUSES, PassingError, describe, fill, retried, timeout_s

T = TypeVar("T")

_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime", "last_modified", "Last-Modified", "created")


class UrlStore(Store):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        url, self.query = location.split_query()
        options: dict[str, Any] = dict(location.options)
        if location.scheme in ("http", "https"):
            options["client_kwargs"] = {"timeout": aiohttp.ClientTimeout(total=timeout_s())}
        try:
            self.fs, self.root = fsspec.url_to_fs(url, **options)
        except (ValueError, ImportError, TypeError, OSError) as error:
            raise InputError(describe(f"cannot open {location.shown}", error)) from error

    def _path(self, name: str) -> str:
        return join(self.root, name) + self.query

    def _call(self, name: str, call: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return call()
            except (FileNotFoundError, ReshardError):
                raise
            except Exception as error:
                broken = isinstance(error, TimeoutError | ConnectionError | aiohttp.ClientConnectionError)
                cut = isinstance(error, aiohttp.ClientPayloadError)
                passing = broken or cut or getattr(error, "status", None) in PASSING_STATUSES
                kind = PassingError if passing else StorageError
                raise kind(describe(join(self.location.shown, name), error)) from error

        return retried(attempt)

    def _file(self, name: str, entry: dict[str, Any]) -> File:
        version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
        return File(self.location, name, entry["size"], version)

    def listing(self, folder: str = "") -> Listing:
        found = Listing({}, [])
        with suppress(FileNotFoundError):
            for entry in self._call(folder, lambda: self.fs.ls(self._path(folder), detail=True)):
                path = entry["name"].rstrip("/")
                name = path.rpartition("/")[2]
                if path == self._path(folder):
                    continue
                if entry["type"] == "directory":
                    found.folders.append(name)
                elif entry["size"] is not None:
                    found.files[name] = self._file(join(folder, name), entry)
                elif file := self.stat(join(folder, name)):  # An HTML index gives no sizes.
                    found.files[name] = file
        return found

    def stat(self, name: str) -> File | None:
        with suppress(FileNotFoundError):
            entry = self._call(name, lambda: self.fs.info(self._path(name)))
            is_file = entry["type"] == "file" and entry["size"] is not None and entry.get("mimetype") != "text/html"
            return self._file(name, entry) if is_file else None
        return None

    def _range(self, path: str, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(path, start=start, end=end))

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        path = self._path(file.name)
        try:
            self._call(file.name, lambda: fill(out, self._range(path, offset, offset + len(out)), file.shown))
        except FileNotFoundError:
            raise file.changed() from None


class HubStore(UrlStore):
    """A Hugging Face repository at one commit."""

    def _range(self, path: str, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(path, start=start, end=end, cache_type="none"))


def pin_hub(location: Location) -> Location:
    """`hf://org/repo[@revision][/path]` at the commit that it names now, or its cached copy in offline mode."""
    from huggingface_hub import constants, model_info

    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(/.*)?", location.url)
    if not match:
        raise InputError(f"{location.shown} is not of the form hf://org/repo[@revision]")
    repo, revision, path = match[1], match[2], match[3] or ""
    try:
        if constants.HF_HUB_OFFLINE:
            return Location.parse(_cached_snapshot(repo, revision) + path)
        commit = model_info(repo, revision=revision, timeout=timeout_s()).sha
    except ReshardError:
        raise
    except Exception as error:
        raise InputError(describe(f"cannot open {location.shown}", error)) from error
    return location._replace(url=f"hf://{repo}@{commit}{path}")


def _cached_snapshot(repo: str, revision: str | None) -> str:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision) or try_to_load_from_cache(
        repo, "adapter_config.json", revision=revision
    )
    if not isinstance(config, str):
        raise InputError(f"hf://{repo} is not in the local Hugging Face cache, and HF_HUB_OFFLINE is set")
    return config.rpartition("/")[0]
