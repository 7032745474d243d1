"""A plan: what each task reads and which parts of which files it writes. Plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from awscrt import checksums

from reshard.containers.files import OutputFile, Trailer
from reshard.tensors import boxes
from reshard.tensors.evaluate import Need, needs
from reshard.tensors.sources import Prepared
from reshard.tensors.tensor import Tensor
from reshard.units import KIB

# What a task, or a call of several, may take to describe. A worker's memory then does not grow with the tensors' count.
MOST_CARRIED_NBYTES = 512 * KIB
_PIECE_CARRIED_NBYTES = 256

# Small results of tasks, by key, that later tasks need.
Products = Mapping[str, bytes]


class Part(NamedTuple):
    """Consecutive bytes of a file that one task stores. Numbers start at 1 in each file."""

    file: str
    number: int
    offset: int
    size: int


class Span(NamedTuple):
    """Literal bytes, or the elements [start, stop) of a tensor, that belong at `position` of a file.

    They go into the task's part number `part`, or with none become a by-product. `grain` is the number of
    elements between the places where cutting the span costs nothing.
    """

    content: Tensor | bytes
    start: int
    stop: int
    grain: int
    file: str
    position: int
    part: int | None = None
    crc32: bool = False

    @property
    def itemsize(self) -> int:
        return 1 if isinstance(self.content, bytes) else self.content.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.itemsize

    @property
    def carried(self) -> int:
        """About the size of its description."""
        content = self.content
        return len(content) if isinstance(content, bytes) else _PIECE_CARRIED_NBYTES * len(content.pieces)

    @property
    def key(self) -> str:
        return f"{self.position}:{self.file}"

    def cut(self, k: int, n: int) -> "Span":
        """The k-th of n runs. Siblings, cut alike, use the same rows of their source."""
        grains = -((self.start - self.stop) // self.grain)
        start, stop = (min(self.stop, self.start + grains * edge // n * self.grain) for edge in (k, k + 1))
        position = self.position + (start - self.start) * self.itemsize
        return Span(self.content, start, stop, self.grain, self.file, position, self.part, self.crc32)

    def tensors(self) -> list[Tensor]:
        """Its elements, in order."""
        tensor = self.content
        if isinstance(tensor, bytes) or self.start == self.stop:
            return []
        if self.stop - self.start == tensor.numel:
            return [tensor]
        return [tensor.crop(box) for box in boxes.flat_boxes(tensor.shape, self.start, self.stop)]

    def needs(self) -> list[Need]:
        found: list[Need] = []
        for tensor in self.tensors():
            needs(tensor, found)
        return found


class Chunk(NamedTuple):
    """Sibling spans, which use the same source bytes. If it `streams`, it is read tile by tile, not all at once."""

    spans: Sequence[Span]
    streams: bool


def streams(step: Sequence[Chunk]) -> bool:
    return len(step) == 1 and step[0].streams


class Tail(NamedTuple):
    """A file's last part, which the driver puts together from by-products."""

    # Literal bytes, the key of a by-product, or the trailer.
    segments: Sequence[bytes | str | Trailer]
    # For each `crc32` segment of the file, the key and size of each of its spans.
    checksummed: Sequence[Sequence[tuple[str, int]]]

    def render(self, products: Products) -> bytes:
        crcs = []
        for spans in self.checksummed:
            crcs.append(0)
            for key, nbytes in spans:
                crcs[-1] = checksums.combine_crc32(crcs[-1], int.from_bytes(products[crc32_key(key)]), nbytes)
        return b"".join(
            item if isinstance(item, bytes) else products[item] if isinstance(item, str) else item.render(crcs)
            for item in self.segments
        )


def crc32_key(key: str) -> str:
    return f"crc32:{key}"


class Task(NamedTuple):
    """Each step's chunks are read together. A task may run once those that it comes `after` have."""

    id: int
    stage: int
    parts: Sequence[Part]
    steps: Sequence[Sequence[Chunk]]
    memory: int
    after: Sequence[int] = ()
    prepares: Prepared | None = None
    # The prepared arrays that it uses. The driver fills their values in.
    inputs: Products = {}  # noqa: RUF012
    # The shares of `memory` that it reads into and computes in.
    reading: int = 0
    scratch: int = 0
    carried: int = 0

    @property
    def nbytes(self) -> int:
        return sum(part.size for part in self.parts)


@dataclass(frozen=True)
class Plan:
    files: Sequence[OutputFile]
    sizes: Mapping[str, int]
    tasks: Sequence[Task]
    tails: Mapping[int, Tail]
    # The memory that tasks were cut to. With the files, it fixes every part's boundaries.
    task_memory: int
    nbytes_read: int
    requests: int
    # Whether any tensor is computed, so that workers need torch; and whether the budget forces bytes to be read again.
    computes: bool
    rereads: bool

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def peak_memory(self) -> int:
        return max((task.memory for task in self.tasks), default=0)

    @property
    def stages(self) -> int:
        return len({task.stage for task in self.tasks})

    def bound(self, task: Task, products: Products) -> Task:
        """A task with the by-products that it needs, ready for a worker."""
        if task.id in self.tails:
            data, [part] = self.tails[task.id].render(products), task.parts
            assert len(data) == part.size, part
            return task._replace(steps=[[Chunk([Span(data, 0, len(data), 1, part.file, part.offset, 0)], False)]])
        return task._replace(inputs={key: products[key] for key in task.inputs}) if task.inputs else task
