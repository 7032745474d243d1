"""What `torch.save` writes, read by ranges and written in parts, without torch."""

import io
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

from reshard.containers import pickles
from reshard.containers.files import OutputFile, Segment
from reshard.containers.pickles import Call, Global, Persistent
from reshard.containers.safetensors import MAX_AXES, refuse_lfs_pointer
from reshard.containers.zips import MAX_READ_NBYTES, Content, Window, Zip, zip_segments
from reshard.errors import InputError
from reshard.storage.base import SMALL_READ, File
from reshard.storage.stores import concurrently
from reshard.tensors import boxes, dtypes
from reshard.tensors.dtypes import DType
from reshard.tensors.sources import Enclosed, Stored
from reshard.tensors.tensor import Tensor
from reshard.units import show_size

MAX_DEPTH = 64
MAX_OPERATIONS = 10_000_000
MAX_ENTRIES = 1_000_000
MAX_NAME_LENGTH = 1024
# A stride of zero makes a tensor larger than its storage.
MAX_EXPANDED_NBYTES = 250_000_000

# A pickled number. From protocol 4 on, a frame's length stands before it.
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_STORAGE_KINDS = {"Float": "F32", "Double": "F64", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_STORAGE_KINDS |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL", "ComplexFloat": "C64"}
_STORAGES = {f"{kind}Storage": dtypes.BY_NAME[name] for kind, name in _STORAGE_KINDS.items()}
_STORAGE_OF = {dtype: name for name, dtype in _STORAGES.items()}
_REBUILDS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


def dtype_of(value: Any, shown: str) -> DType:
    """The dtype that a pickled `torch.<dtype>` or storage class names."""
    name = value.name if isinstance(value, Global) else "?"
    if dtype := _STORAGES.get(name) or dtypes.BY_TORCH_NAME.get(name) or (name == "UntypedStorage" and dtypes.U8):
        return dtype
    raise InputError(f"{shown} holds a tensor of the type {name}, which reshard does not read")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 56


def _storage_id(storage: Any) -> tuple[Any, str, int]:
    """A storage's class, key and length. In a legacy file a sixth field once made it a view of another."""
    _, kind, key, _, numel = storage.id[:5]
    if type(key) is not str or len(key) > MAX_NAME_LENGTH or not _is_count(numel) or any(storage.id[5:6]):
        raise ValueError("an impossible storage")
    return kind, key, numel


class TorchFile:
    """A `torch.save` file, or one embedded in `window`. `value` is the pickled object, as `pickles.interpret` gives it.

    Nothing of a tensor is read, not even its place, until it is asked for.
    """

    def __init__(self, file: File, window: Window | None = None) -> None:
        self.file, self._window = file, window or Window.of(file)
        self._starts: dict[str, tuple[int, int]] = {}
        if window is None and (head := self._window.at(0, 64)).find(_LEGACY_MAGIC) in (2, 11):
            self._zip = None
            self.value = self._read_legacy()
            return
        if window is None:
            refuse_lfs_pointer(file.shown, head)
        self._zip = Zip(self._window)
        self._folder = next(iter(self._zip.members), "").partition("/")[0]
        self.value = pickles.interpret(self._zip.read(f"{self._folder}/data.pkl"), file.shown, MAX_OPERATIONS)
        order = self._zip.members.get(f"{self._folder}/byteorder")
        if order and order.size != len("little"):
            raise InputError(f"{file.shown} was saved on a big-endian machine")

    def _read_legacy(self) -> Any:
        """Five pickles, then each storage with its element count before it, in the order that the fifth lists."""
        stream = io.BufferedReader(Window.of(self.file, 0, min(self.file.size, MAX_READ_NBYTES)), SMALL_READ)
        _, _, _, value, keys = (pickles.interpret(stream, self.file.shown, MAX_OPERATIONS) for _ in range(5))
        position, sizes = stream.tell(), {}
        try:
            for storage in _persistents(value):
                if storage.id[0] == "storage":
                    kind, key, numel = _storage_id(storage)
                    sizes[key] = numel * dtype_of(kind, self.file.shown).itemsize
            for key in keys:
                if type(key) is not str:
                    raise ValueError("a key is not text")
                self._starts[key] = (position + 8, sizes[key])
                position += 8 + sizes[key]
        except (TypeError, LookupError, ValueError, OverflowError) as error:
            raise InputError(f"{self.file.shown} has a damaged list of storages: {error!r}") from None
        if position != self.file.size:
            raise InputError(f"{self.file.shown} should have {position:,} bytes, and has {self.file.size:,}")
        return value

    def _storage(self, key: str) -> tuple[int, int]:
        if key not in self._starts and self._zip:
            name = f"{self._folder}/data/{key}"
            self._starts[key] = (self._zip.locate(name)[0], self._zip.members[name].size)
        return self._starts[key]

    def stored(self, value: Any) -> Stored:
        """The array that a pickled tensor or parameter describes."""
        call, shown = plain_tensor(value), self.file.shown
        if call is None:
            raise InputError(
                f"{shown} holds {value if isinstance(value, Call) else type(value).__name__} where a plain tensor belongs"
            )
        try:
            storage, offset, shape, strides = call.args[:4]
            kind, key, _ = _storage_id(storage)
            dtype = dtype_of(call.args[6] if call.name.endswith("v3") else kind, shown)
            if not (len(shape) == len(strides) <= MAX_AXES and all(map(_is_count, (offset, *shape, *strides)))):
                raise ValueError("an impossible shape, stride or offset")
            if any(isinstance(flags, dict) and (flags.get("conj") or flags.get("neg")) for flags in call.args[6:8]):
                raise ValueError("a lazily negated or conjugated tensor")
            start, nbytes = self._storage(key)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{shown} holds a damaged tensor: {error!r}") from None
        array = Stored(self.file, start + offset * dtype.itemsize, dtype, tuple(shape), tuple(strides))
        if 0 not in shape and array.span(boxes.whole(array.shape))[1] > start + nbytes:
            raise InputError(f"{shown} holds a tensor that reaches past the end of its storage")
        if prod(shape) * dtype.itemsize > max(nbytes, MAX_EXPANDED_NBYTES):
            raise InputError(
                f"{shown} holds a tensor that repeats its storage beyond the limit of {show_size(MAX_EXPANDED_NBYTES)}; "
                "save it with .contiguous()"
            )
        return array

    def tensor(self, value: Any) -> Tensor:
        return Tensor.of(self.stored(value))

    def tensors(self, values: dict[str, Any]) -> dict[str, Tensor]:
        """Many tensors at once, since finding each costs a request."""
        return dict(zip(values, concurrently(self.tensor, values.values(), bool(self.file.location.scheme))))


def plain_tensor(value: Any) -> Call | None:
    """The call that rebuilds a tensor from a storage, under whatever makes it a parameter or gives it attributes."""
    for _ in range(4):
        if not isinstance(value, Call) or not value.args:
            return None
        if value.name in _REBUILDS:
            return value
        if value.name == "_rebuild_from_type_v2" and len(value.args) > 2 and type(value.args[2]) is tuple:
            value = Call(value.args[0], value.args[2])
        else:
            value = value.args[0] if value.name.startswith("_rebuild_parameter") else None
    return None


def _persistents(root: Any) -> Iterator[Persistent]:
    pending, seen = [root], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Persistent):
            yield value
        elif isinstance(value, Call):
            pending += [value.args, value.state, value.items]
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value


def _may_hold_tensors(value: Any) -> bool:
    """A list that starts and ends with numbers or text, such as a generator's state, is not searched."""
    return type(value) in (list, tuple) and not {*map(type, value[:1] + value[-1:])} <= {int, float, str}


def flattened(value: Any, shown: str, sequences: bool = False) -> dict[str, Any]:
    """The leaves of nested dicts, under their keys joined by dots. With `sequences`, lists and tuples nest too."""
    leaves: dict[str, Any] = {}
    pending, count = [("", value, 0)], 0
    while pending:
        prefix, nest, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{shown} nests deeper than the limit of {MAX_DEPTH}")
        if (count := count + len(nest)) > MAX_ENTRIES:
            raise InputError(f"{shown} holds more than the limit of {MAX_ENTRIES:,} entries")
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            name = f"{prefix}{key if isinstance(key, str | int) else '?'}"
            is_nest = isinstance(item, dict) or (sequences and _may_hold_tensors(item))
            if len(name) > MAX_NAME_LENGTH:
                raise InputError(f"{shown} holds a name longer than the limit of {MAX_NAME_LENGTH:,} characters")
            if is_nest:
                pending.append((f"{name}.", item, depth + 1))
            elif name in leaves and (isinstance(key, str | int) or isinstance(item, Call)):
                raise InputError(f"{shown} holds two entries named {name}")
            else:
                leaves[name] = item
    return leaves


def read_state_dict(file: File) -> dict[str, Tensor]:
    """Every tensor of a saved dict. Those of nested dicts have the keys that lead to them as a prefix."""
    saved = TorchFile(file)
    if not isinstance(saved.value, dict):
        raise InputError(f"{file.shown} does not hold a state dict; save `model.state_dict()`, not the model")
    leaves = flattened(saved.value, file.shown, sequences=True)
    values = {name: v for name, v in leaves.items() if isinstance(v, Call) and v.name.startswith("_rebuild")}
    if odd := next((name for name in values if not name.isprintable()), None):
        raise InputError(f"{file.shown} holds a tensor whose name is not printable text: {odd!r}")
    return saved.tensors(values)


class Embedded(Enclosed):
    """A tensor saved by itself within a larger file, as in a DCP."""

    __slots__ = ()

    def locate(self, read: Callable[[int, int], bytes]) -> Stored:
        saved = TorchFile(self.file, Window(read, self.byte_offset, self.nbytes, self.file.shown))
        array = saved.stored(saved.value)
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise InputError(
                f"{self.file.shown} holds {array.dtype}{list(array.shape)} at byte {self.byte_offset}, "
                f"where {self.dtype}{list(self.shape)} belongs; are its files from different saves?"
            )
        return array


def torch_segments(value: Any, checksummed: bool = True) -> list[Segment]:
    """The bytes of a `torch.save` of plain values, pickle records and `Tensor`s."""
    storages: dict[str, Content] = {}

    def reduce(tensor: Tensor) -> Call:
        key, typed = str(len(storages)), _STORAGE_OF.get(tensor.dtype)
        storages[f"archive/data/{key}"] = (b"", tensor)
        kind = Global("torch", typed) if typed else Global("torch.storage", "UntypedStorage")
        storage = Persistent(("storage", kind, key, "cpu", tensor.numel if typed else tensor.nbytes))
        args = (storage, 0, tensor.shape, boxes.row_major_strides(tensor.shape), False, pickles.ordered_dict())
        if typed:
            return Call(Global("torch._utils", "_rebuild_tensor_v2"), args)
        return Call(Global("torch._utils", "_rebuild_tensor_v3"), (*args, Global("torch", tensor.dtype.torch_name)))

    members: dict[str, Content] = {"archive/data.pkl": (pickles.dumps(value, reduce), None)}
    members |= {"archive/byteorder": (b"little", None), **storages, "archive/version": (b"3\n", None)}
    return zip_segments(members, checksummed)


def torch_file(name: str, value: Any, marker: bool = False) -> OutputFile:
    return OutputFile(name, torch_segments(value), marker)
