"""A `torch.save` of its sharded state dict by every rank, as verl's FSDP workers write."""

import re
from typing import Any, NamedTuple

from reshard.containers.dtensors import held
from reshard.containers.records import expecting
from reshard.containers.torch_files import TorchFile, flattened
from reshard.errors import InputError
from reshard.families.model import OPTIMIZER_STATE, TRAINER_STATE, Model
from reshard.layouts.base import Layout, holds, matching
from reshard.layouts.refusals import require_ranks
from reshard.layouts.runs import HF_FOLDER, add_homes, verl_actor
from reshard.layouts.source import Source
from reshard.layouts.trainers.state_dicts import from_trained
from reshard.storage.base import File
from reshard.storage.folder import Folder
from reshard.storage.stores import concurrently
from reshard.tensors import boxes
from reshard.tensors.assemble import Region, assemble
from reshard.tensors.boxes import Box, Shape

_RANK = r"_world_size_(\d{1,9})_rank_(\d{1,9})\.pt"
_MODEL, _OPTIMIZER, _EXTRA = (kind + _RANK for kind in ("model", "optim", "extra_state"))


class _Part(NamedTuple):
    name: str
    box: Box
    saved: TorchFile
    pickled: Any

    def region(self) -> Region:
        """It costs a request."""
        tensor, shape = self.saved.tensor(self.pickled), boxes.shape_of(self.box)
        if tensor.shape != shape and (tensor.numel or boxes.volume(self.box)):
            raise InputError(
                f"{self.saved.file.shown} holds {list(tensor.shape)} of {self.name}, "
                f"where its placement gives {list(shape)}"
            )
        return self.box, tensor


class _RankFile(NamedTuple):
    shapes: dict[str, Shape]
    parts: list[_Part]
    # The entries that are not tensors.
    others: list[str]


def find(folder: Folder) -> Folder | None:
    inner = folder if holds(folder, [_MODEL]) else verl_actor(folder)
    return inner if holds(inner, [_MODEL]) else None


def _read_rank(file: File) -> _RankFile:
    saved = TorchFile(file)
    if not isinstance(saved.value, dict):
        raise InputError(f"{file.shown} does not hold a state dict")
    with expecting("a state dict of DTensors or ShardedTensors", file.shown):
        values = {name: held(name, value) for name, value in flattened(saved.value, file.shown).items()}
    return _RankFile(
        {name: value.shape for name, value in values.items() if value},
        [_Part(name, box, saved, part) for name, value in values.items() if value for box, part in value.parts],
        [name for name, value in values.items() if not value],
    )


def _file_names(source: Source) -> list[str]:
    """Those of every rank of one save: that of the file that the user named, if any."""
    found = {name: int(match[1]) for name in source.folder.files if (match := re.fullmatch(_MODEL, name))}
    named = re.fullmatch(_MODEL, source.file or "")
    sizes = [int(named[1])] if named else sorted(set(found.values()))
    if not sizes:
        raise InputError(f"{source.folder} has no files named model_world_size_<W>_rank_<r>.pt")
    if len(sizes) > 1:
        raise InputError(
            f"{source.folder} mixes files of different saves, with world sizes {' and '.join(map(str, sizes))}; "
            "name one file of the right save as SRC"
        )
    present = [name for name, size in found.items() if size == sizes[0]]
    return require_ranks(source.folder, present, sizes[0], f"model_world_size_{sizes[0]}_rank_{{}}.pt".format)


def read(source: Source) -> Model:
    folder = source.folder
    add_homes(source)
    files = folder.read_each(_file_names(source), _read_rank)
    if holds(folder, [_EXTRA]) and not source.config_file():
        raise InputError(
            f"{folder}/{HF_FOLDER}/config.json is missing, which verl writes after the weights; "
            "if the save has finished, give a config with --config"
        )
    source.findings.drop(matching(folder, [_OPTIMIZER]), OPTIMIZER_STATE)
    source.findings.drop(matching(folder, [_EXTRA]), TRAINER_STATE)
    shapes: dict[str, Shape] = {}
    for path, file in files.items():
        source.findings.drop(file.others, TRAINER_STATE)
        for name, shape in file.shapes.items():
            if shapes.setdefault(name, shape) != shape:
                raise InputError(
                    f"{folder} mixes files of different saves: {name} is {list(shape)} in {path}, "
                    f"and {list(shapes[name])} in an earlier rank's"
                )
    parts = [part for file in files.values() for part in file.parts]
    regions: dict[str, list[Region]] = {}
    for part, region in zip(parts, concurrently(_Part.region, parts, bool(folder.location.scheme))):
        regions.setdefault(part.name, []).append(region)
    if absent := shapes.keys() - regions.keys():
        raise InputError(f"no rank of {folder} holds any part of {min(absent)}")
    tensors = {n: assemble(n, found[0][1].dtype, shapes[n], found, source.combine) for n, found in regions.items()}
    return from_trained(source, tensors).but(parallel={"ranks": len(files)})


LAYOUT = Layout("dtensor", (_MODEL,), read, find=find, priority=30)
