"""The safetensors format: a length, a JSON header, and the tensors' bytes with no gaps."""

import json
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from reshard.containers.files import Data, OutputFile
from reshard.errors import InputError
from reshard.storage.base import SMALL_READ, File
from reshard.storage.stores import read
from reshard.tensors import dtypes
from reshard.tensors.sources import Computed, Stored
from reshard.tensors.tensor import Tensor

MAX_HEADER_NBYTES = 100_000_000
MAX_AXES = 32

_ORDER = {dtype: -position for position, dtype in enumerate(dtypes.ALL)}


class Header(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def refuse_lfs_pointer(shown: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{shown} is a Git LFS pointer, not the weights; run `git lfs pull`")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        names = sorted(name for name, _ in pairs)
        raise ValueError(f"{next(a for a, b in zip(names, names[1:]) if a == b)} is listed twice")  # noqa: RUF007
    return mapping


def read_header(file: File) -> Header:
    """The file's tensors, once the header is known to account for exactly the file's size."""
    head = read(file, 0, SMALL_READ if file.location.scheme and file.size > 64 * SMALL_READ else 256)
    refuse_lfs_pointer(file.shown, head)
    start = 8 + int.from_bytes(head[:8], "little")
    if len(head) < 8 or start > min(file.size, MAX_HEADER_NBYTES + 8):
        raise InputError(f"{file.shown} is not a safetensors file, or is cut short: its header does not fit in it")
    try:
        text = (head + read(file, len(head), start - len(head)))[8:start].decode()
        entries = json.loads(text, object_pairs_hook=_unique)
        metadata = entries.pop("__metadata__", None) or {}
        "".join(entries).encode()  # JSON can spell lone surrogates, which no UTF-8 header can hold.
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata holds a value that is not text")
        arrays = {name: _stored(file, start, name, entry) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{file.shown} has a damaged safetensors header: {error}") from None
    position = start
    for name, (array, nbytes) in sorted(arrays.items(), key=lambda item: (item[1][0].byte_offset, item[1][1])):
        if array.byte_offset != position:
            raise InputError(f"{file.shown} has a gap or an overlap before the tensor {name}")
        position += nbytes
    if position != file.size:
        state = "is cut short" if position > file.size else "has bytes after its last tensor"
        raise InputError(f"{file.shown} {state}: its header declares {position:,} bytes, and it has {file.size:,}")
    return Header({name: Tensor.of(array) for name, (array, _) in arrays.items()}, metadata)


def _stored(file: File, start: int, name: str, entry: dict[str, Any]) -> tuple[Stored, int]:
    dtype, shape, (begin, end) = dtypes.BY_NAME.get(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if dtype is None:
        raise InputError(f"{file.shown}: {name} has the dtype {entry['dtype']}, which reshard does not read")
    if len(shape) > MAX_AXES or not all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin)):
        raise ValueError(f"{name} has an impossible shape or offset")
    if end - begin != prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} has {end - begin} bytes, which does not fit {dtype}{list(shape)}")
    return Stored(file, start + begin, dtype, shape), int(end - begin)


def _is_late(tensor: Tensor) -> bool:
    return any(isinstance(piece.source, Computed) and piece.source.by_product for piece in tensor.pieces[:1])


def safetensors_file(name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> OutputFile:
    """Laid out as the safetensors library does it, except that newly computed scales go last."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    segments, position = [], 0
    for late, _, key in sorted((_is_late(tensor), _ORDER[tensor.dtype], key) for key, tensor in tensors.items()):
        tensor = tensors[key]
        end = position + tensor.nbytes
        header[key] = {"dtype": tensor.dtype.name, "shape": tensor.shape, "data_offsets": (position, end)}
        segments.append(Data(tensor, late))
        position = end
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return OutputFile(name, [len(text).to_bytes(8, "little") + text, *segments])
