"""What a layout is, and what it is given to read and to write."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from reshard.containers.files import OutputFile
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.storage.folder import Folder
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.layouts.source import Source

Named = dict[str, Tensor]


class Rank(NamedTuple):
    tp: int = 0
    pp: int = 0


class Parallel(NamedTuple):
    tp: int = 1
    pp: int = 1
    ep: int = 1

    def ranks(self) -> list[Rank]:
        """In the order of their numbers: `pp_rank * tp + tp_rank`."""
        return [Rank(t, p) for p in range(self.pp) for t in range(self.tp)]


class Target(NamedTuple):
    parallel: Parallel
    # The `--set` options, with the layout's defaults.
    settings: Mapping[str, str]
    max_shard_nbytes: int
    # The destination as it may be shown, for the loader's command.
    destination: str

    def choice(self, key: str, *choices: str) -> str:
        if (value := self.settings[key]) not in choices:
            raise InputError(f"--set {key} takes {' or '.join(choices)}, not {value!r}")
        return value

    def counter(self, key: str, default: int, bits: int) -> int:
        text = self.settings[key] or str(default)
        if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >> bits:
            raise InputError(f"--set {key} takes a whole number below 2**{bits}, not {text!r}")
        return int(text)


@dataclass(frozen=True)
class Output:
    files: list[OutputFile]
    # Each rank's state dict, by rank number, for `reshard.load`.
    ranks: Sequence[Mapping[str, Tensor]]
    # What reads the result, as a phrase or a command.
    loader: str
    # The model whose config and side files are written beside the files. A file named config.json takes precedence.
    model: Model


@dataclass(frozen=True)
class Layout:
    """`weights` and `markers` are regular expressions for its files, with `/` between folders.

    A folder is in this layout if it holds one of the `weights`, unless `find` decides: that returns the folder
    to read, which may lie below the one given. Of several layouts that match, the lowest `priority` wins.
    """

    name: str
    weights: Sequence[str]
    read: "Callable[[Source], Model] | None" = None
    write: Callable[[Model, Target], Output] | None = None
    markers: Sequence[str] = ()
    find: Callable[[Folder], Folder | None] | None = None
    priority: int = 50
    # Which of tp, pp and ep it takes, and its `--set` keys with their defaults ("" for none).
    sizes: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    # The families that it holds, by name; none for all.
    families: Sequence[str] = ()
    # Whether it stores companions, such as Adam moments, and tensors that the family does not know.
    holds_companions: bool = False
    holds_extras: bool = False

    def found_in(self, folder: Folder) -> Folder | None:
        if self.find:
            return self.find(folder)
        return folder if holds(folder, self.weights) else None


def matching(folder: Folder, patterns: Sequence[str]) -> Iterator[str]:
    """The relative paths that match, listing only the subfolders that could."""
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        for name in filter(re.compile(first).fullmatch, folder.folders if rest else folder.files):
            yield from (f"{name}/{path}" for path in matching(folder.sub(name), [rest])) if rest else [name]


def holds(folder: Folder, patterns: Sequence[str]) -> bool:
    return any(matching(folder, patterns))
