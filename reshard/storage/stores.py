"""The store for a location. Cloud clients are slow to import, so each loads when first needed."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from reshard.errors import InputError
from reshard.storage.base import File, Store, WritableStore
from reshard.storage.local import LocalStore
from reshard.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")


@functools.lru_cache(maxsize=4096)
def open_store(location: Location) -> Store:
    if not location.scheme:
        return LocalStore(location)
    if location.scheme == "s3":
        from reshard.storage.s3 import S3Store

        return S3Store(location)
    if location.scheme == "gs":
        from reshard.storage.gcs import GcsStore

        return GcsStore(location)
    from reshard.storage.urls import HubStore, UrlStore

    return (HubStore if location.scheme == "hf" else UrlStore)(location)


def open_writable(location: Location) -> WritableStore:
    store = open_store(location) if location.scheme in ("", "s3", "gs") else None
    if not isinstance(store, WritableStore):
        raise InputError(f"cannot write to {location.shown}: a destination is a local, s3:// or gs:// folder")
    return store


def read(file: File, offset: int = 0, nbytes: int | None = None) -> bytes:
    """Bytes of a file; fewer than asked for only where it ends."""
    return open_store(file.location).read(file, offset, nbytes)


def concurrently(call: Callable[[T], R], items: Iterable[T], remote: bool = True) -> list[R]:
    """`map`, with the waits for a remote store overlapped."""
    items = list(items)
    if not remote or len(items) < 2:
        return [call(item) for item in items]
    pool = ThreadPoolExecutor(min(64, len(items)), thread_name_prefix="reshard-request")
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side(remote: bool, *calls: Callable[[], Any]) -> list[Any]:
    return concurrently(lambda call: call(), calls, remote)
