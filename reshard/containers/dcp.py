"""PyTorch Distributed Checkpoint: a pickled index, and files of chunks that are each a `torch.save` of their own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.containers import pickles
from reshard.containers.files import OutputFile, Segment, nbytes_of
from reshard.containers.pickles import Call, Global
from reshard.containers.records import MALFORMED, counts
from reshard.containers.safetensors import MAX_AXES
from reshard.containers.torch_files import Embedded, TorchFile, dtype_of, torch_segments
from reshard.containers.zips import Window
from reshard.errors import InputError
from reshard.storage.base import File
from reshard.storage.folder import Folder
from reshard.storage.stores import read
from reshard.tensors import boxes
from reshard.tensors.assemble import Combine, assemble, disjoint, replicas
from reshard.tensors.boxes import Box, Shape
from reshard.tensors.dtypes import DType
from reshard.tensors.tensor import Tensor
from reshard.units import GIB, MIB

METADATA = ".metadata"
# What a save without collectives has instead.
RANK_METADATA = r"__(\d{1,9})\.metadata"
CHUNK_FILES = r".+\.distcp"
# A loading rank reads the whole of every chunk that it needs a part of.
CHUNK_NBYTES = 64 * MIB

_MODULE = "torch.distributed.checkpoint.metadata"


class _Item(NamedTuple):
    path: str
    byte_offset: int
    nbytes: int


class _Index(NamedTuple):
    """One metadata file. `items` is keyed by a key and its chunk's offsets, which a value has none of."""

    entries: dict[str, Call]
    items: dict[tuple[str, Shape | None], _Item]
    planner_data: dict[str, tuple[Any, ...]]


def _sizes(value: Any) -> Shape:
    if len(value) > MAX_AXES:
        raise ValueError("too many axes")
    return counts(value)


def _read_index(file: File) -> _Index:
    root = pickles.interpret(read(file), file.shown)
    try:
        entries, items = root.state["state_dict_metadata"], {}
        for index, info in root.state["storage_data"].items():
            place, offsets = info.state, index.state.get("offset")
            if place.get("transform_descriptors"):
                raise InputError(
                    f"{file.shown} lists compressed or otherwise transformed chunks, which cannot be read by ranges; "
                    "save the checkpoint without stream extensions"
                )
            item = _Item(str(place["relative_path"]), *_sizes((place["offset"], place["length"])))
            items[index.state["fqn"], None if offsets is None else _sizes(offsets)] = item
        if not all(type(key) is str and isinstance(entry, Call) for key, entry in entries.items()):
            raise ValueError("an entry that is neither a tensor nor a value")
        paths = root.state.get("planner_data") or {}
        return _Index(entries, items, {key: tuple(path) for key, path in paths.items()})
    except MALFORMED as error:
        raise InputError(f"{file.shown} is not the metadata of a distributed checkpoint: {error!r}") from None


class Dcp:
    """A checkpoint as its metadata describes it. No chunk is touched until a worker needs it.

    `planner_data` has each key's path in the nested dict that was saved, where the writer recorded it.
    """

    def __init__(self, folder: Folder, indexes: Sequence[_Index], combine: Combine) -> None:
        self._folder, self._indexes, self._combine = folder, indexes, combine
        self._files: dict[str, File] = {}
        self._entries = {key: entry for index in indexes for key, entry in index.entries.items()}
        self.tensor_keys = [key for key, entry in self._entries.items() if entry.name == "TensorStorageMetadata"]
        self.value_keys = [key for key, entry in self._entries.items() if entry.name != "TensorStorageMetadata"]
        self.planner_data = {key: path for index in indexes for key, path in index.planner_data.items()}

    def _file(self, item: _Item) -> File:
        if item.path not in self._files:
            self._files[item.path] = self._folder.need(item.path)
        return self._files[item.path]

    def _described(self, key: str, entry: Call) -> tuple[DType, Shape, list[Box]]:
        try:
            properties = entry.state["properties"].state
            dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0], str(self._folder))
            chunks = [boxes.at(_sizes(c.state["offsets"]), _sizes(c.state["sizes"])) for c in entry.state["chunks"]]
            return dtype, _sizes(entry.state["size"]), chunks
        except MALFORMED as error:
            raise InputError(f"{self._folder} has damaged metadata for {key}: {error!r}") from None

    def tensor(self, key: str) -> Tensor:
        """Refuses a hole, an overlap and a chunk that is stored nowhere."""
        found = [(i, *self._described(key, i.entries[key])) for i in self._indexes if key in i.entries]
        if not found:
            raise InputError(f"{self._folder} lacks the tensor {key}")
        if len({(dtype, shape) for _, dtype, shape, _ in found}) > 1:
            raise InputError(f"the ranks of {self._folder} disagree about {key}; are its files from different saves?")
        regions = []
        for index, dtype, _, chunks in found:
            for box in filter(boxes.volume, chunks):
                offsets = tuple([start for start, _ in box])
                if (item := index.items.get((key, offsets))) is None:
                    raise InputError(f"{self._folder} lacks the chunk of {key} at {list(offsets)}")
                chunk = Embedded(self._file(item), item.byte_offset, item.nbytes, dtype, boxes.shape_of(box))
                if boxes.volume(box) * dtype.itemsize > item.nbytes:
                    raise InputError(f"{chunk.file.shown} has too few bytes for the chunk of {key} at {list(offsets)}")
                regions.append((box, Tensor.of(chunk)))
        return assemble(key, found[0][1], found[0][2], regions, self._combine)

    def value(self, key: str) -> Any:
        """A bytes item, as `pickles.interpret` gives it. It costs a few requests."""
        item = next((index.items[key, None] for index in self._indexes if (key, None) in index.items), None)
        if item is None:
            raise InputError(f"{self._folder} lacks the item {key}")
        file = self._file(item)
        return TorchFile(file, Window.of(file, item.byte_offset, item.nbytes)).value


def _check_files(folder: Folder, indexes: Sequence[_Index]) -> None:
    """Items lie back to back, so the metadata gives every file's size."""
    ends: dict[str, int] = {}
    for index in indexes:
        for path, byte_offset, nbytes in index.items.values():
            ends[path] = max(ends.get(path, 0), byte_offset + nbytes)

    faults = []
    for path, end in sorted(ends.items()):
        if (file := folder.peek(path)) is None:
            faults.append(f"{folder}/{path} is missing")
        elif file.size != end:
            cause = "is it cut short, or from another save?" if file.size < end else "is it from another save?"
            faults.append(f"{file.shown} has {file.size:,} bytes where the metadata gives {end:,}; {cause}")
    if faults:
        raise InputError("\n".join(faults[:20] + [f"and {len(faults) - 20} more files"] * (len(faults) > 20)))


def read_dcp(folder: Folder, combine: Combine = replicas) -> Dcp:
    """From the metadata and the listing alone. Only a save without collectives has copies for `combine`."""
    ranks = [int(match[1]) for name in folder.files if (match := re.fullmatch(RANK_METADATA, name))]
    if METADATA in folder.files:
        indexes, combine = [_read_index(folder.need(METADATA))], disjoint
    elif ranks:
        indexes = list(folder.read_each([f"__{rank}.metadata" for rank in range(len(ranks))], _read_index).values())
    else:
        raise InputError(
            f"{folder}/{METADATA} is missing: the save has not finished, or a copy left out this hidden file"
        )
    _check_files(folder, indexes)
    return Dcp(folder, indexes, combine)


def _chunks(tensor: Tensor, stacked_axes: int) -> Iterator[tuple[Shape, Tensor]]:
    """Runs of whole rows of up to `CHUNK_NBYTES`, with their offsets; a longer row is cut likewise."""
    if not tensor.nbytes or (tensor.nbytes <= CHUNK_NBYTES and stacked_axes <= 0):
        yield (0,) * tensor.ndim, tensor
        return
    size = tensor.shape[0]
    step = 0 if stacked_axes > 0 else CHUNK_NBYTES // (tensor.nbytes // size)
    for start in range(0, size, step or 1):
        if step:
            yield (start, *(0,) * (tensor.ndim - 1)), tensor.narrow(0, start, min(start + step, size))
        else:
            for offsets, chunk in _chunks(tensor.select(0, start), stacked_axes - 1):
                yield (start, *offsets), chunk.unsqueeze(0)


def _record(name: str, state: Any, module: str = _MODULE) -> Call:
    return Call(Global(module, name), state=state, new=True)


def _size(shape: Shape) -> Call:
    return Call(Global("torch", "Size"), (shape,))


def _tensor_entry(tensor: Tensor, chunks: Mapping[Shape, Tensor]) -> Call:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Global("torch", tensor.dtype.torch_name), strided, False, contiguous, False)
    listed = [
        _record("ChunkStorageMetadata", {"offsets": _size(offsets), "sizes": _size(chunk.shape)})
        for offsets, chunk in chunks.items()
    ]
    state = {"properties": _record("TensorProperties", properties), "size": _size(tensor.shape), "chunks": listed}
    return _record("TensorStorageMetadata", state)


def dcp_files(
    tensors: Mapping[str, Tensor],
    values: Mapping[str, Any] | None = None,
    max_nbytes: int = 5 * GIB,
    planner_data: Mapping[str, tuple[str, ...]] | None = None,
    stacked: bool = False,
) -> list[OutputFile]:
    """A checkpoint of whole tensors, and of `values` (anything that `torch_segments` takes) as bytes items.

    With `stacked`, the axes before a tensor's last two count layers or experts, and no chunk spans two of those.
    """
    entries: dict[str, Call] = {}
    items: list[tuple[dict[str, Any], Any]] = []
    for key, tensor in tensors.items():
        chunks = dict(_chunks(tensor, tensor.ndim - 2 if stacked else 0))
        entries[key] = _tensor_entry(tensor, chunks)
        items += [({"fqn": key, "offset": _size(at), "index": n}, chunks[at]) for n, at in enumerate(chunks)]
    for key, value in (values or {}).items():
        entries[key] = _record("BytesStorageMetadata", None)
        items.append(({"fqn": key, "index": None}, value))

    files: dict[str, list[Segment]] = {}
    places, byte_offset, name = {}, 0, ""
    # Megatron stores one value under thousands of keys.
    distinct = {id(value): value for _, value in items}
    saved = {identity: torch_segments(value, checksummed=False) for identity, value in distinct.items()}
    for index, value in items:
        segments = saved[id(value)]
        nbytes = sum(map(nbytes_of, segments))
        if not files or byte_offset + nbytes > max_nbytes:
            name, byte_offset = f"__{len(files)}_0.distcp", 0
        files.setdefault(name, []).extend(segments)
        place = {"relative_path": name, "offset": byte_offset, "length": nbytes}
        places[_record("MetadataIndex", index)] = _record(
            "_StorageInfo", place, "torch.distributed.checkpoint.filesystem"
        )
        byte_offset += nbytes
    paths = {key: (key,) for key in entries} | dict(planner_data or {})
    state = {"state_dict_metadata": entries, "planner_data": paths, "storage_data": places}
    metadata = pickles.dumps(_record("Metadata", state | {"storage_meta": None, "version": "1.0.0"}))
    return [*(OutputFile(name, segments) for name, segments in files.items()), OutputFile(METADATA, [metadata], True)]
