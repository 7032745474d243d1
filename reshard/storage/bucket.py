"""What S3 and GCS share: keys under a prefix, and parts that are sent in one request."""

import base64
from abc import abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from reshard.errors import InputError
from reshard.storage.base import (
    PartWriter,
    Receipt,
    Sharing,
    Upload,
    UploadGoneError,
    WritableStore,
    combined_crc,
    join,
)
from reshard.storage.location import Location


def encode_crc(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def decode_crc(text: str) -> int:
    return int.from_bytes(base64.b64decode(text), "big")


class _BufferedPart(PartWriter):
    def __init__(self, store: "BucketStore", upload: Upload, offset: int, buffer: memoryview) -> None:
        self.store, self.upload, self.offset, self.data = store, upload, offset, np.asarray(buffer)

    def write(self, position: int, data: memoryview) -> None:
        start = position - self.offset
        self.data[start : start + len(data)] = np.asarray(data)  # NumPy copies without the interpreter's lock.

    def finish(self, receipt: Receipt) -> Receipt:
        self.store.send_part(self.upload, receipt, self.data.data)
        return receipt


# A part as the store lists it: its size, its CRC if the store tells, and the tag that selects its version.
Held = tuple[int, int | None, str]


class BucketStore(WritableStore):
    known_options: Collection[str]
    endpoint: str

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.bucket, _, self.prefix = location.url.partition("://")[2].partition("/")
        self.options = dict(location.options)
        # The parts that `intact` found, which spares `publish` a request.
        self._last_seen: dict[Upload, dict[int, Held]] = {}
        if not self.bucket or location.shown != location.url:
            raise InputError(f"{location.shown} needs a bucket's name, and takes no user info or query")
        if unknown := sorted(set(self.options) - set(self.known_options)):
            raise InputError(
                f"unknown storage option {unknown[0]!r} for {location.scheme}://; "
                f"it takes {', '.join(self.known_options)}"
            )

    def key(self, name: str) -> str:
        return join(self.prefix, name)

    def folder_key(self, folder: str) -> str:
        return f"{self.key(folder)}/".lstrip("/")

    def shown(self, name: str) -> str:
        return join(self.location.shown, name)

    def resolve(self, name: str, follow: bool = True) -> str:
        return f"{self.endpoint.rstrip('/')} {self.shown(name)}"

    @abstractmethod
    def send_part(self, upload: Upload, receipt: Receipt, data: memoryview) -> None: ...

    @abstractmethod
    def held_parts(self, upload: Upload) -> dict[int, Held]:
        """The parts of an upload, by number; none if it is gone."""

    @abstractmethod
    def complete(self, upload: Upload, parts: dict[int, Held], crc: int) -> None: ...

    def open_part(self, upload: Upload, offset: int, buffer: memoryview, sharing: Sharing) -> PartWriter:
        return _BufferedPart(self, upload, offset, buffer)

    def intact(self, upload: Upload, receipts: Sequence[Receipt], reread: bool) -> list[Receipt]:
        self._last_seen[upload] = held = self.held_parts(upload)
        stored = {number: part[:2] for number, part in held.items()}
        return [part for part in receipts if stored.get(part.number) in ((part.size, part.crc), (part.size, None))]

    def publish(self, upload: Upload, size: int, crc: int) -> None:
        try:
            self._publish(upload, self._last_seen.pop(upload, {}), size, crc)
        except UploadGoneError:
            # A late duplicate attempt may have given the same bytes a new tag.
            self._publish(upload, self.held_parts(upload), size, crc)

    def _publish(self, upload: Upload, held: dict[int, Held], size: int, crc: int) -> None:
        parts = dict(sorted(held.items()))
        known = [(part_crc, nbytes) for nbytes, part_crc, _ in parts.values() if part_crc is not None]
        whole = parts and sum(part[0] for part in parts.values()) == size
        if not whole or (len(known) == len(parts) and combined_crc(known) != crc):
            raise UploadGoneError(f"the uploaded parts of {self.shown(upload.name)} are gone or damaged")
        self.complete(upload, parts, crc)
