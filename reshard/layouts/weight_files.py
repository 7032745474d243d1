"""State dicts as files of whole tensors: reading one of either container, and filling several."""

import re
from collections.abc import Iterator

from reshard.containers.safetensors import read_header
from reshard.containers.torch_files import read_state_dict
from reshard.layouts.base import Named
from reshard.layouts.scales import scales_apart
from reshard.storage.base import File


def read_tensors(file: File) -> Named:
    """The tensors of one weights file."""
    if file.name.lower().endswith(".safetensors"):
        return read_header(file).tensors
    return read_state_dict(file)


def _natural(name: str) -> list[str | int]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d{1,18})", name))]


def shards(tensors: Named, max_nbytes: int) -> Iterator[Named]:
    """Runs of tensors, layer by layer, that fill a file each. A weight stays with its scale."""
    shard: Named = {}
    nbytes = 0
    for name in sorted(tensors, key=_natural):
        stored = scales_apart({name: tensors[name]})
        size = sum(tensor.nbytes for tensor in stored.values())
        if shard and nbytes + size > max_nbytes:
            yield shard
            shard, nbytes = {}, 0
        shard |= stored
        nbytes += size
    yield shard
