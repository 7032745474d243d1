"""Pickles, interpreted and never executed: a global or a call in one becomes an inert record. And the reverse."""

import pickle
import pickletools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from reshard.errors import InputError

MAX_OPERATIONS = 50_000_000
MAX_KEY_ITEMS = 64
MAX_MARKS = 1000


class Global(NamedTuple):
    module: str
    name: str


@dataclass(eq=False)
class Call:
    """`function(*args)`, or with `new` an instance of that class; then `state` and `items` were set on it."""

    function: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    items: dict[Any, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The called global's name, without its module."""
        return self.function.name if isinstance(self.function, Global) else ""

    def __repr__(self) -> str:
        return f"<{self.name or 'object'}>"


@dataclass(eq=False)
class Persistent:
    id: Any


_ORDERED_DICT = Global("collections", "OrderedDict")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE "  # noqa: SIM905
    "SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8".split()
)


def _key(key: Any) -> Any:
    """Hashing a deeply nested tuple would take for ever, and huge numbers can be chosen to collide."""
    if type(key) is str:
        return key
    items = key if type(key) is tuple else (key,)
    is_slow = len(items) > MAX_KEY_ITEMS or any(
        type(i) is tuple or (type(i) is int and i.bit_length() > 60) for i in items
    )
    return Persistent(key) if is_slow else key


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.operations = 0

    def reduced(self, function: Any, args: tuple[Any, ...]) -> Any:
        """The few calls that only rebuild a plain value."""
        if type(args) is not tuple:
            raise ValueError("a call's arguments are not a tuple")
        if type(function) is Global:
            if function == _ORDERED_DICT:
                self.operations += len(pairs := args[0] if args else ())
                return {_key(key): value for key, value in pairs}
            if function == ("torch", "Size") and type(args[0]) in (tuple, list) and len(args[0]) <= MAX_KEY_ITEMS:
                return tuple(args[0])
        return Call(function, args)

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.marks.pop()
        return items

    def popped(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def set_items(self, items: list[Any]) -> None:
        target = self.stack[-1].items if isinstance(self.stack[-1], Call) else self.stack[-1]
        target.update(zip(map(_key, items[::2]), items[1::2], strict=True))

    def extend(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], Call):
            self.stack[-1].extend(items)

    def step(self, name: str, arg: Any) -> None:
        if name in ("BINGET", "LONG_BINGET", "GET"):
            self.stack.append(self.memo[arg])
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self.memo[len(self.memo) if arg is None else _key(arg)] = self.stack[-1]
        elif name in _LITERALS:
            self.stack.append(arg)
        elif name == "MARK":
            self.marks.append(self.stack)
            self.stack = []
            if len(self.marks) > MAX_MARKS:
                raise ValueError(f"it nests deeper than the limit of {MAX_MARKS:,}")
        elif name in ("SETITEMS", "SETITEM"):
            self.set_items(self.marked() if name == "SETITEMS" else self.popped(2))
        elif name in ("APPENDS", "ADDITEMS", "APPEND"):
            self.extend(self.popped(1) if name == "APPEND" else self.marked())
        elif name == "BUILD":
            state = self.stack.pop()
            if isinstance(self.stack[-1], Call):
                self.stack[-1].state = state
        elif name in ("POP", "POP_MARK"):
            self.stack.pop() if name == "POP" and self.stack else self.marked()
        elif name not in ("PROTO", "FRAME", "STOP"):
            value = self.value(name, arg)
            self.stack.append(value)

    def value(self, name: str, arg: Any) -> Any:
        match name:
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.popped(int(name[-1]) if name[-1].isdigit() else 0))
            case "EMPTY_DICT":
                return {}
            case "REDUCE":
                return self.reduced(*self.popped(2))
            case "NEWOBJ" | "NEWOBJ_EX":
                cls, args = self.popped(2 if name == "NEWOBJ" else 3)[:2]
                return Call(cls, args if type(args) is tuple else (), new=True)
            case "TUPLE":
                return tuple(self.marked())
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self.marked()
            case "DICT":
                items = self.marked()
                return dict(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                return Global(*arg.split(" ", 1))
            case "STACK_GLOBAL":
                if not all(type(part) is str for part in self.stack[-2:]):
                    raise ValueError("a global's name is not text")
                return Global(*self.popped(2))
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "DUP":
                return self.stack[-1]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        raise ValueError(f"the operation {name} is not supported")


def interpret(stream: bytes | IO[bytes], shown: str, max_operations: int = MAX_OPERATIONS) -> Any:
    """One pickle's value. Ordered dicts become dicts, sets lists, and `torch.Size` a tuple; other objects are `Call`s."""
    machine = _Machine()
    try:
        for operation, arg, _ in pickletools.genops(stream):
            machine.operations += 1
            if machine.operations > max_operations:
                raise ValueError(f"it is longer than the limit of {max_operations:,} operations")
            machine.step(operation.name, arg)
        return machine.stack.pop()
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        MemoryError,
        DeprecationWarning,
    ) as error:
        raise InputError(f"{shown} holds a damaged pickle: {type(error).__name__}: {error!s:.200}") from None


def dumps(value: Any, reduce: Callable[[Any], Any] = lambda other: None) -> bytes:
    """A protocol 2 pickle of plain values and records. `reduce` turns any other object into those."""
    return b"".join([pickle.PROTO, b"\x02", *_Writer(reduce).emit(value), pickle.STOP])


class _Writer:
    def __init__(self, reduce: Callable[[Any], Any]) -> None:
        self.reduce = reduce
        self.memo: dict[Global, bytes] = {}

    def each(self, values: Any) -> Iterator[bytes]:
        yield pickle.MARK
        for value in values:
            yield from self.emit(value)

    def emit(self, value: Any) -> Iterator[bytes]:
        if value is None or isinstance(value, bool):
            yield {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
        elif isinstance(value, int):
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            yield (
                pickle.BININT + struct.pack("<i", value) if len(data) <= 4 else pickle.LONG1 + bytes([len(data)]) + data
            )
        elif isinstance(value, float):
            yield pickle.BINFLOAT + struct.pack(">d", value)
        elif isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            yield pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif isinstance(value, Global):
            if value not in self.memo:
                self.memo[value] = struct.pack("<I", len(self.memo))
                yield pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode() + pickle.LONG_BINPUT + self.memo[value]
            else:
                yield pickle.LONG_BINGET + self.memo[value]
        elif isinstance(value, tuple):
            yield from (*self.each(value), pickle.TUPLE)
        elif isinstance(value, list):
            yield from (pickle.EMPTY_LIST, *self.each(value), pickle.APPENDS)
        elif isinstance(value, dict):
            yield from (pickle.EMPTY_DICT, *self.items(value))
        elif isinstance(value, Persistent):
            yield from (*self.emit(value.id), pickle.BINPERSID)
        elif isinstance(value, Call):
            yield from (
                *self.emit(value.function),
                *self.emit(value.args),
                pickle.NEWOBJ if value.new else pickle.REDUCE,
            )
            yield from self.items(value.items)
            yield from () if value.state is None else (*self.emit(value.state), pickle.BUILD)
        else:
            reduced = self.reduce(value)
            assert reduced is not None, f"cannot pickle {type(value)}"
            yield from self.emit(reduced)

    def items(self, mapping: dict[Any, Any]) -> Iterator[bytes]:
        if mapping:
            yield from (*self.each(part for item in mapping.items() for part in item), pickle.SETITEMS)


def ordered_dict(items: dict[Any, Any] | None = None) -> Call:
    return Call(_ORDERED_DICT, items=items or {})
