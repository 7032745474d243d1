"""Finding a checkpoint among the subfolders that TensorRT-LLM's converters make."""

import re
from collections.abc import Callable, Sequence

from reshard.errors import InputError
from reshard.layouts.base import holds, matching
from reshard.layouts.source import Source
from reshard.storage.folder import Folder


def _outputs_below(folder: Folder, weights: Sequence[str], levels: Sequence[str]) -> list[Folder]:
    if holds(folder, weights):
        return [folder]
    inner = [folder.sub(name) for name in folder.folders if levels and re.fullmatch(levels[0], name)]
    return [found for child in inner for found in _outputs_below(child, weights, levels[1:])]


def finder(weights: Sequence[str], *levels: str) -> Callable[[Folder], Folder | None]:
    """The converters write into subfolders named for the parallel sizes, such as `tp2/pp1`.

    Of several, none is chosen: the reader gets the folder above them, and says what it holds.
    """

    def find(folder: Folder) -> Folder | None:
        found = _outputs_below(folder, weights, levels)
        return folder if len(found) > 1 else next(iter(found), None)

    return find


def need_weights(source: Source, weights: Sequence[str]) -> list[str]:
    if source.file:
        raise InputError(f"{source.file} is only a part of a TensorRT-LLM checkpoint; name the checkpoint's folder")
    if not (paths := list(matching(source.folder, weights))):
        inner = ", ".join(f"{name}/" for name in source.folder.folders[:8])
        raise InputError(
            f"{source.folder} itself holds no TensorRT-LLM weights" + f"; name one of {inner}" * bool(inner)
        )
    return paths
