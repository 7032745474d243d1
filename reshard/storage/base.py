"""What every store provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from awscrt import checksums

from reshard.errors import ReshardError, SourceChangedError, StorageError
from reshard.storage.location import Location
from reshard.units import KIB, MIB

STAGING = ".reshard"


class ConflictError(ReshardError):
    """A conditional write found another version than the one expected."""


class UploadGoneError(StorageError):
    """An upload, or a part of it, no longer exists: it was published, aborted or lost."""


class File(NamedTuple):
    """One version of one file. Reads through it fail once the file has changed."""

    location: Location
    name: str
    size: int
    version: str
    mtime: float = 0.0

    @property
    def shown(self) -> str:
        return f"{self.location.shown}/{self.name}"

    def changed(self) -> SourceChangedError:
        return SourceChangedError(f"{self.shown} changed or vanished while the job was running")


class Listing(NamedTuple):
    files: dict[str, File]
    folders: list[str]


class Upload(NamedTuple):
    """A file being written. Any process that holds this may add parts."""

    name: str
    token: str


class Receipt(NamedTuple):
    """A part that was stored."""

    number: int
    offset: int
    size: int
    crc: int
    # The CRC of the part's first and last bytes, where other nodes write beside it in one file.
    edges: int | None = None


class Sharing(Enum):
    """Where a part is written, when workers on several machines may write into one local file."""

    # Only the driver's machine writes.
    NONE = auto()
    # On the driver's machine, whose sync before the commit covers the part.
    HOME = auto()
    AWAY = auto()


def combined_crc(spans: Iterable[tuple[int, int]]) -> int:
    """The CRC32C of consecutive spans, from the (crc, size) of each."""
    total = 0
    for crc, size in spans:
        total = checksums.combine_crc32c(total, crc, size) if total else crc
    return total


def crc32c(data: bytes | bytearray | memoryview, previous: int = 0) -> int:
    return int(checksums.crc32c(data, previous))


class PartWriter(ABC):
    """Collects one part of an upload. Spans may arrive in any order."""

    @abstractmethod
    def write(self, position: int, data: memoryview) -> None:
        """Put bytes at `position`, counted from the start of the file."""

    @abstractmethod
    def finish(self, receipt: Receipt) -> Receipt:
        """Store the part."""

    def close(self) -> None:  # noqa: B027
        """Release what the writer holds, finished or not."""


class Store(ABC):
    """A folder that can be listed and read. Names are relative to it, with `/` between folders."""

    remote = True
    # Reading through a gap of this size costs about as much as one more request.
    gap_nbytes = 1 * MIB
    # Longer reads are cut into requests that run side by side.
    request_nbytes = 12 * MIB

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def listing(self, folder: str = "") -> Listing:
        """What lies directly in a folder. Keys are bare names; a folder that is absent is empty."""

    @abstractmethod
    def stat(self, name: str) -> File | None: ...

    @abstractmethod
    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        """Fill `out` from exactly this version of the file."""

    def read(self, file: File, offset: int = 0, nbytes: int | None = None) -> bytes:
        data = bytearray(max(0, min(file.size - offset, file.size if nbytes is None else nbytes)))
        if data:
            self.read_into(file, offset, memoryview(data))
        return bytes(data)

    def walk(self, folder: str = "") -> list[File]:
        """Every file in a folder and below it."""
        files, folders = self.listing(folder)
        return [*files.values(), *(file for name in folders for file in self.walk(join(folder, name)))]

    def resolve(self, name: str, follow: bool = True) -> str:
        """A text that is equal for any two names of the same file; without `follow`, of the same link."""
        return f"{self.location.shown}/{name}"


class WritableStore(Store):
    """A store with conditional writes of small files, and uploads that appear whole or not at all."""

    # The least size of any part but a file's last, and the most parts in a file.
    min_part_nbytes = 5 * MIB
    max_parts = 10_000

    def get(self, name: str) -> tuple[bytes, File] | None:
        """A small file that others may be replacing, with the version that was read."""
        while file := self.stat(name):
            try:
                return self.read(file), file
            except SourceChangedError:
                if self.stat(name) == file:
                    raise
        return None

    @abstractmethod
    def put(self, name: str, data: bytes, replacing: File | None = None, durable: bool = True) -> File:
        """Create a file or replace that version of it, or else raise `ConflictError`."""

    @abstractmethod
    def delete(self, file: File) -> None:
        """Delete that version of a file, if it is still there."""

    @abstractmethod
    def begin(self, name: str, size: int, staging: str) -> Upload:
        """Start an upload. What it keeps in the store meanwhile lies in the folder `staging`."""

    @abstractmethod
    def open_part(self, upload: Upload, offset: int, buffer: memoryview, sharing: Sharing) -> PartWriter:
        """Start a part. A remote store collects it in `buffer`."""

    @abstractmethod
    def intact(self, upload: Upload, receipts: Sequence[Receipt], reread: bool) -> list[Receipt]:
        """Those parts that the store still holds durably. With `reread`, trust nothing that it does not checksum."""

    @abstractmethod
    def publish(self, upload: Upload, size: int, crc: int) -> None:
        """Make the file appear. Raises `ConflictError` if the name is taken, `UploadGoneError` if parts are lost."""

    def abort(self, upload: Upload) -> None:
        """Discard what an upload keeps outside its staging folder."""

    def open_uploads(self, name: str) -> list[Upload]:
        """The unfinished uploads to a name that keep something outside a staging folder."""
        return []

    def settle(self, folders: Iterable[str]) -> None:
        """Make changes to these folders durable, and remove those that are empty."""

    def free_nbytes(self) -> int | None:
        return None

    def put_part(self, upload: Upload, data: bytes, number: int = 1, offset: int = 0) -> Receipt:
        writer = self.open_part(upload, offset, memoryview(bytearray(len(data))), Sharing.NONE)
        try:
            writer.write(offset, memoryview(data))
            return writer.finish(Receipt(number, offset, len(data), crc32c(data)))
        finally:
            writer.close()


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


SMALL_READ = 64 * KIB
