"""The byte layout of an output file. It is fixed before any data is read, so any worker can write any part."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reshard.storage.base import File
from reshard.tensors.dtypes import U8
from reshard.tensors.sources import Stored
from reshard.tensors.tensor import Tensor


class Data(NamedTuple):
    """A tensor's elements, row-major.

    A `late` one is small, is computed alongside another tensor, and comes after all that are not late.
    One marked `crc32` has its zlib CRC-32 handed to the file's `Trailer`.
    """

    tensor: Tensor
    late: bool = False
    crc32: bool = False


class Trailer(NamedTuple):
    """A file's last bytes, made by the driver from the CRC-32 of each `crc32` segment, in order."""

    nbytes: int
    render: Callable[[Sequence[int]], bytes]


Segment = bytes | Data | Trailer


def nbytes_of(segment: Segment) -> int:
    if isinstance(segment, Data):
        return segment.tensor.nbytes
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


class OutputFile(NamedTuple):
    """A `marker`, such as a config or an index, is what makes a folder look loadable. Markers appear last."""

    name: str
    segments: Sequence[Segment]
    marker: bool = False

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes_of, self.segments))


def copied(name: str, file: File) -> OutputFile:
    return OutputFile(name, [Data(Tensor.of(Stored(file, 0, U8, (file.size,))))])


def json_file(name: str, value: object, marker: bool = True) -> OutputFile:
    return OutputFile(name, [(json.dumps(value, indent=2) + "\n").encode()], marker)
