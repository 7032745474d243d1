"""PyTorch's sharded safetensors: a file per rank, with each tensor's offsets in the header."""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from reshard.containers.safetensors import Header, read_header, safetensors_file
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.mtp import mtp_depth
from reshard.families.schema import Axes
from reshard.layouts.base import Layout, Named, Output, Parallel, Rank, Target
from reshard.layouts.hf_names import Naming, from_named, hf_rules, to_named
from reshard.layouts.refusals import require_ranks
from reshard.layouts.rules import Members, arranged, members
from reshard.layouts.scales import scale_name, scales_apart
from reshard.layouts.source import Source
from reshard.layouts.spread import CUTS, Spread, chunked
from reshard.storage.base import File
from reshard.tensors import boxes
from reshard.tensors.assemble import Region, assemble
from reshard.tensors.boxes import Shape
from reshard.tensors.quantised import as_scaled, is_scaled

_FILE = r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors"
_OFFSETS, _OURS = "DCP_SHARDING_INFO", "reshard"
_NAMING = Naming(segments=True)

SPREAD = Spread({**CUTS, "vocab": chunked}, repeat_embedding=True)


def _file_name(number: int) -> str:
    return f"shard-{number + 1:05}-model-00001-of-00001.safetensors"


def _spread(model: Model) -> Spread:
    """Multi-token-prediction layers join the last stage, and do not move the others."""
    added = mtp_depth(model)

    def stages(layers: int, pp: int) -> list[int]:
        *first, last = SPREAD.stages(layers - added, pp)
        return [*first, last + added]

    return replace(SPREAD, stages=stages)


def _offsets(model: Model, parallel: Parallel, rank: Rank, found: Members, named: Named) -> dict[str, Shape]:
    """Where each of a rank's stored tensors, scales included, starts in the whole."""

    @functools.cache
    def corner_of(role: str, axes: Axes, joined: int, transposed: bool) -> Shape:
        corner = [start for start, _ in SPREAD.box(role, axes, parallel, rank)]
        corner[0] *= joined
        return (*corner[:-2], *corner[-2:][::-1]) if transposed else tuple(corner)

    offsets = {}
    for name, (rule, [slots]) in found.items():
        offsets[name] = corner = corner_of(slots[0].role, model.axes[slots[0]], len(slots), rule.transposed)
        if is_scaled(named[name]):
            whole = as_scaled(name, named[name])
            on_grid = tuple(start // edge for start, edge in zip(corner, whole.block))
            offsets[scale_name(name, whole.spelling.leaf)] = on_grid[: len(corner) - whole.spelling.squeezed]
    return offsets


def write(model: Model, target: Target) -> Output:
    parallel = target.parallel
    shares = _spread(model).shares(model, parallel) if model.family or parallel != Parallel() else {Rank(): {}}
    shapes = {name: tensor.shape for name, tensor in scales_apart(to_named(model, _NAMING)).items()}
    files, states = [], []
    found: dict[tuple[int, int], Members] = {}
    for number, (rank, parts) in enumerate(shares.items()):
        # The tensor ranks of a stage and an expert group hold the same slots.
        if (group := (rank.pp, rank.tp % parallel.ep)) not in found:
            found[group] = members(model, hf_rules(model, _NAMING), parts)
        named = arranged(model, found[group], parts)
        offsets = _offsets(model, parallel, rank, found[group], named)
        state = scales_apart(named | dict(model.extras))
        names = sorted(state)
        saved = {name: {"saved_offsets": offsets.get(name) or (0,) * state[name].ndim} for name in names}
        ours = parallel._asdict() | {"shapes": {name: shapes[name] for name in names}}
        metadata = {"format": "pt", "DCP_VERSION": "1.0"} | {
            key: json.dumps(value, separators=(",", ":")) for key, value in ((_OFFSETS, saved), (_OURS, ours))
        }
        files.append(safetensors_file(_file_name(number), state, metadata))
        states.append(state)
    loader = "torch.distributed.checkpoint.load with a HuggingFaceStorageReader, or safetensors rank by rank"
    return Output(files, states, loader, model)


class _RankFile:
    def __init__(self, file: File) -> None:
        header: Header = read_header(file)
        self.tensors = header.tensors
        try:
            saved = json.loads(header.metadata[_OFFSETS])
            self.boxes = {
                name: boxes.at(map(int, saved[name]["saved_offsets"]), tensor.shape)
                for name, tensor in self.tensors.items()
            }
            ours: dict[str, Any] = json.loads(header.metadata.get(_OURS, "{}"))
            self.shapes = {name: tuple(map(int, shape)) for name, shape in ours.get("shapes", {}).items()}
            self.parallel = Parallel(*(int(ours[size]) for size in Parallel._fields)) if ours else None
        except (KeyError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"{file.shown} does not say where its tensors lie in the whole: {error!r}") from None


def _check_complete(source: Source, files: dict[str, _RankFile]) -> Parallel | None:
    sizes = {file.parallel for file in files.values()}
    if len(sizes) > 1:
        raise InputError(f"{source.folder} mixes rank files of different saves: their parallel sizes differ")
    # PyTorch may spread one rank over several files.
    numbers = {int(name.split("-")[1]) for name in files}
    parallel = sizes.pop()
    count = parallel.tp * parallel.pp if parallel else max(numbers)
    require_ranks(source.folder, [_file_name(number - 1) for number in numbers], count, _file_name)
    return parallel


def read(source: Source) -> Model:
    names = [name for name in source.folder.files if re.fullmatch(_FILE, name)]
    if not names:
        raise InputError(f"{source.folder} has no rank files such as {_file_name(0)}")
    files = source.folder.read_each(names, _RankFile)
    parallel = _check_complete(source, files)
    regions: dict[str, list[Region]] = {}
    shapes: dict[str, Shape] = {}
    for file in files.values():
        for name, tensor in file.tensors.items():
            regions.setdefault(name, []).append((file.boxes[name], tensor))
            if name in file.shapes and shapes.setdefault(name, file.shapes[name]) != file.shapes[name]:
                raise InputError(f"{source.folder} mixes rank files of different saves: they disagree on {name}")
    tensors = {}
    for name, parts in regions.items():
        extent = tuple(max(stop for _, stop in axis) for axis in zip(*(box for box, _ in parts)))
        tensors[name] = assemble(name, parts[0][1].dtype, shapes.get(name, extent), parts, source.combine)
    model = from_named(source, tensors)
    if not parallel and not model.family:
        _check_extent(source, model)
    return model.but(parallel=parallel._asdict() if parallel else {"ranks": len({n.split("-")[1] for n in files})})


def _check_extent(source: Source, model: Model) -> None:
    """PyTorch records no rank count, so only the config can show that the last rank's file is lost."""
    sizes = {key: model.settings.get(key) for key in ("vocab_size", "hidden_size") if model.settings.get(key)}
    extents = {size for tensor in model.extras.values() for size in tensor.shape[:1]}
    if short := [f"{key} {size}" for key, size in sizes.items() if size not in extents]:
        raise InputError(f"no tensor in {source.folder} has the config's {short[0]}; is the last rank file missing?")
    source.findings.note("these rank files record no rank count, and with no family the shapes are only partly checked")


LAYOUT = Layout("ranks", (_FILE,), read, write, priority=10, sizes=("tp", "pp", "ep"), holds_extras=True)
