"""Walking through chunks in tiles that stay in the processor's cache from reading to writing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reshard.containers.fetch import Fetcher
from reshard.plan.tasks import Chunk, Span, streams
from reshard.tensors.tensor import Tensor
from reshard.units import KIB, MIB, ceil_div

_TILE_NBYTES = 1 * MIB
_SIBLING_TILES_NBYTES = 4 * MIB
_LEAST_TILE_NBYTES = 256 * KIB


class Tile(NamedTuple):
    """The run `cut` of a span, and its elements in order."""

    span: Span
    cut: Span
    tensors: list[Tensor]


def _count(spans: Sequence[Span]) -> int:
    sizes = [span.nbytes for span in spans]
    if sum(sizes) <= _TILE_NBYTES:
        return 1
    together = max(_SIBLING_TILES_NBYTES, _LEAST_TILE_NBYTES * len(sizes))
    wanted = max(ceil_div(max(sizes), _TILE_NBYTES), ceil_div(sum(sizes), together), 1)
    return min(wanted, max(1, *(ceil_div(span.stop - span.start, span.grain) for span in spans)))


def _tiles_of(spans: Sequence[Span]) -> Iterable[list[Tile]]:
    if (n := _count(spans)) == 1:
        return [[Tile(span, span, span.tensors()) for span in spans]]
    return ([Tile(span, cut := span.cut(k, n), cut.tensors()) for span in spans] for k in range(n))


def walk(step: Sequence[Chunk], fetcher: Fetcher) -> Iterator[list[Tile]]:
    """One tile of each of a chunk's siblings at a time, while the fetcher holds what they need."""
    if streams(step):
        for tiles in _tiles_of(step[0].spans):
            fetcher.load_tensors([tensor for tile in tiles for tensor in tile.tensors])
            yield tiles
    else:
        fetcher.load([need for chunk in step for span in chunk.spans for need in span.needs()])
        for chunk in step:
            yield from _tiles_of(chunk.spans)
