"""Uncompressed zips: finding members by ranged reads, and laying one out so that it can be written in parts."""

import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reshard.containers.files import Data, Segment, Trailer
from reshard.containers.safetensors import refuse_lfs_pointer
from reshard.errors import InputError
from reshard.storage.base import File
from reshard.storage.stores import read
from reshard.tensors.tensor import Tensor
from reshard.units import KIB, show_size

# Takes an offset and a size, and gives fewer bytes only at the end of the file.
Read = Callable[[int, int], bytes]

MAX_READ_NBYTES = 100_000_000
_END_NBYTES = 4 * KIB
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_ALIGNMENT = 64
_OVERFLOW = 0xFFFF_FFFF
# UTF-8 names; and for members whose CRC comes later, "see the directory".
_UTF8, _CRC_LATER = 0x800, 0x8
_EPOCH = 0x21


class Window(io.RawIOBase):
    """`size` bytes at `start` of something that `fetch` reads, as a seekable stream."""

    def __init__(self, fetch: Read, start: int, size: int, shown: str) -> None:
        self.fetch, self.start, self.size, self.shown, self.position = fetch, start, size, shown, 0

    @classmethod
    def of(cls, file: File, start: int = 0, size: int | None = None) -> "Window":
        if size is not None and not 0 <= start <= start + size <= file.size:
            raise InputError(f"{file.shown} is cut short: it has {file.size:,} bytes, and needs {start + size:,}")
        size = file.size if size is None else size
        # A zip is opened by many small reads at its two ends, so each end is fetched once.
        end = functools.cache(lambda at: read(file, at, min(size, _END_NBYTES)))

        def fetch(offset: int, nbytes: int) -> bytes:
            for at in (start, start + max(0, size - _END_NBYTES)):
                if at <= offset and offset + nbytes <= at + _END_NBYTES:
                    return end(at)[offset - at :][:nbytes]
            return read(file, offset, nbytes)

        return cls(fetch, start, size, file.shown)

    def at(self, offset: int, nbytes: int) -> bytes:
        nbytes = min(nbytes, self.size - offset)
        if nbytes > MAX_READ_NBYTES:
            raise InputError(f"{self.shown} has a header larger than the limit of {show_size(MAX_READ_NBYTES)}")
        return self.fetch(self.start + offset, nbytes) if nbytes > 0 and offset >= 0 else b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError("a seek before the start")
        self.position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        data = self.at(self.position, self.size if size is None or size < 0 else size)
        self.position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Member(NamedTuple):
    header_offset: int
    size: int
    compressed: bool
    crc32: int


class Zip:
    """The members of a zip, in the order of its directory."""

    def __init__(self, window: Window) -> None:
        self.window = window
        try:
            with zipfile.ZipFile(window) as archive:
                infos = archive.infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error, OverflowError) as error:
            refuse_lfs_pointer(window.shown, window.at(0, 64))
            raise InputError(f"{window.shown} is not a whole zip archive; is it cut short? ({error})") from None
        self.members = {
            i.filename: Member(i.header_offset, i.file_size, bool(i.compress_type or i.flag_bits & 1), i.CRC)
            for i in infos
        }
        if len(self.members) != len(infos):
            raise InputError(f"{window.shown} holds two members of one name")

    def locate(self, name: str, head_nbytes: int = 0) -> tuple[int, bytes]:
        """Where a member's bytes start in the file, and up to `head_nbytes` of them. It costs a request."""
        if (member := self.members.get(name)) is None:
            raise InputError(f"{self.window.shown} lacks its member {name}")
        if member.compressed:
            raise InputError(f"{self.window.shown} is compressed, so it cannot be read by ranges; save it uncompressed")
        head_nbytes = min(head_nbytes, member.size)
        data = self.window.at(member.header_offset, _LOCAL.size + (head_nbytes and head_nbytes + len(name) + 128))
        if len(data) < _LOCAL.size or not data.startswith(b"PK\3\4"):
            raise InputError(f"{self.window.shown} has a damaged header for its member {name}")
        skip = _LOCAL.size + sum(_LOCAL.unpack_from(data)[-2:])
        if member.header_offset + skip + member.size > self.window.size:
            raise InputError(f"{self.window.shown} is cut short within its member {name}")
        head = data[skip : skip + head_nbytes]
        head = head if len(head) == head_nbytes else self.window.at(member.header_offset + skip, head_nbytes)
        return self.window.start + member.header_offset + skip, head

    def read(self, name: str) -> bytes:
        """A whole member, checked against its CRC-32 unless the writer left that zero."""
        data = self.locate(name, self.window.size)[1]
        if self.members[name].crc32 not in (0, zlib.crc32(data)):
            raise InputError(f"{self.window.shown} is damaged: its member {name} fails its checksum")
        return data


# A member is literal bytes, followed by a tensor or by nothing.
Content = tuple[bytes, Tensor | None]


class _Entry(NamedTuple):
    name: bytes
    offset: int
    size: int
    flags: int
    # The CRC-32 of its literal bytes, and the size of the tensor that follows them.
    crc: int
    tensor_nbytes: int


def zip_segments(members: Mapping[str, Content], checksummed: bool = True) -> list[Segment]:
    """A zip whose tensors start at multiples of 64 bytes.

    Their CRC-32s stand only in the directory, which is written last. Without `checksummed` they are zero, as torch
    writes them when told to, and the zip may be embedded anywhere in a file.
    """
    segments: list[Segment] = []
    entries, offset = [], 0
    for name, (literal, tensor) in members.items():
        nbytes = tensor.nbytes if tensor else 0
        flags = _UTF8 | (_CRC_LATER if nbytes and checksummed else 0)
        entry = _Entry(name.encode(), offset, len(literal) + nbytes, flags, zlib.crc32(literal), nbytes)
        header = _local_header(entry, len(literal)) + literal
        # The descriptor that the flag promises. Readers take the CRC from the directory.
        sizes = struct.pack("<QQ" if entry.size >= _OVERFLOW else "<II", entry.size, entry.size)
        descriptor = b"PK\7\x08\0\0\0\0" + sizes if flags & _CRC_LATER else b""
        segments += [header, Data(tensor, crc32=checksummed), descriptor] if tensor and nbytes else [header]
        entries.append(entry)
        offset += len(header) + nbytes + len(descriptor)
    directory = _Directory(entries, offset)
    has_crcs = checksummed and any(entry.tensor_nbytes for entry in entries)
    return [*segments, Trailer(len(directory(())), directory) if has_crcs else directory(())]


def _local_header(entry: _Entry, literal_nbytes: int) -> bytes:
    extra = struct.pack("<2H2Q", 1, 16, entry.size, entry.size) if entry.size >= _OVERFLOW else b""
    if entry.tensor_nbytes:
        padding = -(entry.offset + _LOCAL.size + len(entry.name) + len(extra) + 4 + literal_nbytes) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    size, crc = min(entry.size, _OVERFLOW), 0 if entry.tensor_nbytes else entry.crc
    return (
        _LOCAL.pack(b"PK\3\4", 45, entry.flags, 0, 0, _EPOCH, crc, size, size, len(entry.name), len(extra))
        + entry.name
        + extra
    )


@dataclass
class _Directory:
    entries: Sequence[_Entry]
    offset: int

    def __call__(self, tensor_crcs: Sequence[int]) -> bytes:
        from awscrt.checksums import combine_crc32

        pending, records = iter(tensor_crcs), []
        for name, offset, size, flags, crc, tensor_nbytes in self.entries:
            if tensor_nbytes:
                crc = combine_crc32(crc, next(pending), tensor_nbytes) if tensor_crcs else 0
            wide = [value for value in (size, size, offset) if value >= _OVERFLOW]
            extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
            size, offset = min(size, _OVERFLOW), min(offset, _OVERFLOW)
            fields = (45, 45, flags, 0, 0, _EPOCH, crc, size, size, len(name), len(extra), 0, 0, 0, 0, offset)
            records.append(_CENTRAL.pack(b"PK\1\2", *fields) + name + extra)
        listing, count = b"".join(records), len(records)
        end64 = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(listing), self.offset)
        locator = struct.pack("<4sIQI", b"PK\6\7", 0, self.offset + len(listing), 1)
        few = min(count, 0xFFFF)
        end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, few, few, len(listing), min(self.offset, _OVERFLOW), 0)
        return listing + end64 + locator + end
