"""A folder on a local or network filesystem. An upload is a staged file that workers write in place."""

import errno
import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from reshard.errors import InputError, StorageError
from reshard.storage.base import (
    STAGING,
    ConflictError,
    File,
    Listing,
    PartWriter,
    Receipt,
    Sharing,
    Upload,
    UploadGoneError,
    WritableStore,
    crc32c,
    join,
)
from reshard.units import GIB, KIB, MIB

_EDGE_NBYTES = 64 * KIB


@contextmanager
def _named(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{path}: {error.strerror}") from error


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags | os.O_CLOEXEC, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _write_all(fd: int, position: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(fd, data, position)
        data, position = data[written:], position + written


def _crc_of(fd: int, offset: int, size: int, crc: int = 0) -> int:
    for start in range(offset, offset + size, MIB):
        crc = crc32c(os.pread(fd, min(MIB, offset + size - start), start), crc)
    return crc


def _edges_of(fd: int, receipt: Receipt) -> int:
    edge = min(_EDGE_NBYTES, receipt.size)
    return _crc_of(fd, receipt.offset + receipt.size - edge, edge, _crc_of(fd, receipt.offset, edge))


class _LocalPart(PartWriter):
    def __init__(self, path: str, sharing: Sharing) -> None:
        self.path, self.sharing = path, sharing
        with _named(path):
            try:
                self.fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
            except FileNotFoundError:
                raise UploadGoneError(f"the staged file {path} is gone") from None

    def write(self, position: int, data: memoryview) -> None:
        try:
            _write_all(self.fd, position, data)
        except OSError as error:
            raise StorageError(f"{self.path}: {error.strerror}") from error

    def finish(self, receipt: Receipt) -> Receipt:
        with _named(self.path):
            if self.sharing is not Sharing.NONE:
                receipt = receipt._replace(edges=_edges_of(self.fd, receipt))
            if self.sharing is Sharing.AWAY:
                os.fsync(self.fd)
            elif hasattr(os, "posix_fadvise"):
                # Linux starts writing these pages out now, which leaves little for the commit's fsync.
                os.posix_fadvise(self.fd, receipt.offset, receipt.size, os.POSIX_FADV_DONTNEED)
        return receipt

    def close(self) -> None:
        os.close(self.fd)


class LocalStore(WritableStore):
    remote = False
    gap_nbytes = 32 * KIB
    request_nbytes = 1 * GIB
    min_part_nbytes = 0
    max_parts = 1 << 40

    def _path(self, name: str) -> str:
        return join(self.location.url, name)

    def _file(self, name: str, status: os.stat_result) -> File:
        return File(self.location, name, status.st_size, _version(status), status.st_mtime)

    def listing(self, folder: str = "") -> Listing:
        found = Listing({}, [])
        with _named(self._path(folder)), suppress(FileNotFoundError, NotADirectoryError):
            for entry in sorted(os.scandir(self._path(folder)), key=lambda entry: entry.name):
                with suppress(FileNotFoundError):
                    if entry.is_dir():
                        found.folders.append(entry.name)
                    elif entry.is_file():
                        found.files[entry.name] = self._file(join(folder, entry.name), entry.stat())
        return found

    def stat(self, name: str) -> File | None:
        with _named(self._path(name)), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(self._path(name))
            return self._file(name, status) if stat.S_ISREG(status.st_mode) else None
        return None

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        try:
            fd = os.open(self._path(file.name), os.O_RDONLY | os.O_CLOEXEC)
            try:
                while out and (got := os.preadv(fd, [out], offset)):
                    out, offset = out[got:], offset + got
                if out or _version(os.fstat(fd)) != file.version:
                    raise file.changed()
            finally:
                os.close(fd)
        except FileNotFoundError:
            raise file.changed() from None
        except OSError as error:
            raise StorageError(f"{file.shown}: {error.strerror}") from error

    def resolve(self, name: str, follow: bool = True) -> str:
        folder, last = (self._path(name), "") if follow else os.path.split(self._path(name))
        return join(os.path.realpath(folder), last)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the folder's lock for one check and one change. A killed process releases it."""
        with _opened(self.location.url, os.O_RDONLY) as fd:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, errno.EBADF):
                    raise
            yield

    def _move(self, staged: str, name: str, replacing: File | None) -> None:
        if self.stat(name) != replacing:
            raise ConflictError(f"{self._path(name)} was written by another process")
        os.makedirs(os.path.dirname(self._path(name)), exist_ok=True)
        os.rename(self._path(staged), self._path(name))

    def put(self, name: str, data: bytes, replacing: File | None = None, durable: bool = True) -> File:
        staged = f"{STAGING}/{os.urandom(8).hex()}"
        with _named(self._path(name)):
            os.makedirs(self.location.url, exist_ok=True)
            with self._locked():
                os.makedirs(self._path(STAGING), exist_ok=True)
                try:
                    with _opened(self._path(staged), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                        _write_all(fd, 0, memoryview(data))
                        # The kernel's own timestamps are too coarse to tell two quick writes apart.
                        os.utime(fd, ns=(time.time_ns(),) * 2)
                        if durable:
                            os.fsync(fd)
                    written = self._file(name, os.stat(self._path(staged)))
                    self._move(staged, name, replacing)
                finally:
                    Path(self._path(staged)).unlink(missing_ok=True)
        if durable:
            self.settle([os.path.dirname(name)])
        return written

    def delete(self, file: File) -> None:
        with _named(self._path(file.name)), suppress(FileNotFoundError), self._locked():
            if self.stat(file.name) == file:
                os.unlink(self._path(file.name))

    def begin(self, name: str, size: int, staging: str) -> Upload:
        upload = Upload(name, f"{staging}/{os.urandom(8).hex()}")
        with _named(self._path(name)), self._locked():
            if os.path.isdir(self._path(name)):
                raise StorageError(f"{self._path(name)} is a folder, and the job writes a file of that name")
            os.makedirs(self._path(staging), exist_ok=True)
            with _opened(self._path(upload.token), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                os.ftruncate(fd, size)
        return upload

    def open_part(self, upload: Upload, offset: int, buffer: memoryview, sharing: Sharing) -> PartWriter:
        return _LocalPart(self._path(upload.token), sharing)

    def intact(self, upload: Upload, receipts: Sequence[Receipt], reread: bool) -> list[Receipt]:
        path = self._path(upload.token)
        with _named(path), suppress(FileNotFoundError), _opened(path, os.O_RDWR) as fd:
            os.fsync(fd)
            if reread:
                return [part for part in receipts if _crc_of(fd, part.offset, part.size) == part.crc]
            return [part for part in receipts if part.edges is None or _edges_of(fd, part) == part.edges]
        return []

    def publish(self, upload: Upload, size: int, crc: int) -> None:
        with _named(self._path(upload.name)), self._locked():
            staged = self.stat(upload.token)
            if staged is None or staged.size != size:
                raise UploadGoneError(f"the staged bytes of {self._path(upload.name)} are gone")
            self._move(upload.token, upload.name, None)

    def settle(self, folders: Iterable[str]) -> None:
        touched = {str(path) for folder in folders for path in (Path(folder), *Path(folder).parents)}
        for folder in sorted(touched, key=lambda name: (name == ".", -len(name))):
            with suppress(OSError):
                if folder != ".":
                    with self._locked():
                        os.rmdir(self._path(folder))
            with suppress(OSError), _opened(self._path(folder), os.O_RDONLY) as fd:
                os.fsync(fd)

    def free_nbytes(self) -> int | None:
        folder = Path(self.location.url)
        with _named(self.location.url):
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                raise InputError(f"{nearest} is not a folder that this user can write to")
            return shutil.disk_usage(nearest).free
