"""DeepSpeed's ZeRO checkpoints of stages 1 to 3, and its Universal ones. The weights are the F32 masters."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from reshard.containers.deepspeed import ModelFile, OptimizerFile, universal_parameter
from reshard.containers.pickles import Call
from reshard.containers.records import expecting
from reshard.errors import InputError, listed
from reshard.families.model import OPTIMIZER_STATE, TRAINER_STATE, Model
from reshard.layouts.base import Layout, Named, holds, matching
from reshard.layouts.refusals import require_ranks
from reshard.layouts.runs import TAG_TRACKERS, add_homes, below, tracked
from reshard.layouts.source import Source
from reshard.layouts.trainers.state_dicts import from_trained
from reshard.layouts.trainers.zero_partitions import by_group, by_parameter, joined
from reshard.storage.base import File
from reshard.storage.folder import Folder
from reshard.tensors.dtypes import BF16, F16, F32
from reshard.tensors.ops import cast
from reshard.tensors.tensor import Tensor

R = TypeVar("R")

_FILES = (r".*_(model|optim)_states\.pt",)
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
# "pp_rank" is the data-parallel rank.
_RANK_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZERS = ("zero_pp_rank_{}_mp_rank_00_optim_states.pt", "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt")
_UNIVERSAL = "zero"
_NOT_COVERED = {
    r"(layer_\d+_)?expert_\d+_.*_states\.pt|expp_rank_.*_states\.pt": "DeepSpeed MoE",
    r"layer_\d+(-model_\d+)?-model_states\.pt": "a pipeline module",
    r".*mp_rank_(?!00_)\d+_(model|optim)_states\.pt": "tensor or pipeline parallelism",
}


def find(folder: Folder) -> Folder | None:
    if holds(folder, _FILES):
        return folder
    tags = (below(folder, tracked(folder, tracker)) for tracker in TAG_TRACKERS)
    return next((tag for tag in tags if holds(tag, _FILES)), None)


def _rank_files(folder: Folder, template: str) -> list[str]:
    """In the order of their numbers."""
    pattern = re.compile(re.escape(template).replace(r"\{\}", r"(0|[1-9]\d{0,8})"))
    return sorted(filter(pattern.fullmatch, folder.files), key=lambda name: (len(name), name))


def _each(folder: Folder, paths: Iterable[str], reader: Callable[[File], R]) -> list[R]:
    def checked(file: File) -> R:
        with expecting("what DeepSpeed saves under that name", file.shown):
            return reader(file)

    return list(folder.read_each(paths, checked).values())


def _require_one_save(folder: Folder, template: str, facts: list[dict[str, object]]) -> None:
    for rank, found in enumerate(facts):
        if differing := [key for key, value in found.items() if value != facts[0][key]]:
            raise InputError(
                f"{folder} mixes files of different saves: {template.format(rank)} and {template.format(0)} "
                f"differ in their {differing[0]}"
            )


def _model_files(source: Source) -> list[ModelFile]:
    """One for every rank at stage 3, and otherwise one in all."""
    folder = source.folder
    for pattern, variant in _NOT_COVERED.items():
        if example := next(matching(folder, [pattern]), None):
            raise InputError(f"{folder} was saved with {variant} ({example}); reshard reads data-parallel ZeRO only")
    names = _rank_files(folder, _RANK_MODEL)
    if names and _WHOLE_MODEL in folder.files:
        raise InputError(f"{folder} mixes files of different saves: {_WHOLE_MODEL} and those of stage 3")
    if not names and _WHOLE_MODEL not in folder.files:
        raise InputError(f"{folder} has neither {_WHOLE_MODEL} nor {_RANK_MODEL.format(0)}; is it still being saved?")
    files = _each(folder, names or [_WHOLE_MODEL], ModelFile)
    if files[0].model_ranks > 1:
        raise InputError(f"{folder} was saved with tensor parallelism; reshard reads data-parallel ZeRO only")
    if names:
        require_ranks(folder, names, files[0].ranks, _RANK_MODEL.format)
        facts = [{"step": file.step, "ranks": file.ranks, "parameters": (file.groups, file.frozen)} for file in files]
        _require_one_save(folder, _RANK_MODEL, facts)
    return files


def _masters(source: Source, model: ModelFile) -> Named:
    folder, is_stage_3 = source.folder, _WHOLE_MODEL not in source.folder.files
    found = {template: names for template in _OPTIMIZERS if (names := _rank_files(folder, template))}
    if not found:
        way_out = f"; for the weights in the training dtype, give {folder}/{_WHOLE_MODEL} --from hf --select module"
        raise InputError(
            f"{folder} has no *_optim_states.pt files, which hold the master weights{'' if is_stage_3 else way_out}"
        )
    if len(found) > 1:
        raise InputError(f"{folder} mixes files of different saves: optimizer files with and without bf16_")
    [(template, names)] = found.items()
    files = _each(folder, names, OptimizerFile)
    require_ranks(folder, names, files[0].ranks, template.format)
    _require_one_save(folder, template, [{"step": f.step, "ranks": f.ranks, "padding": f.gaps} for f in files])
    gaps = files[0].gaps or [(0,) * len(group) for group in model.groups]
    if [*map(len, gaps)] != [*map(len, model.groups)] or any(
        (file.is_stage_3, len(file.vectors)) != (is_stage_3, len(model.groups)) for file in files
    ):
        raise InputError(f"{folder} mixes files of different saves: the model's and the optimizer's groups differ")
    source.findings.drop(files[0].state, OPTIMIZER_STATE)
    masters: Named = {}
    for number, shapes in enumerate(model.groups):
        vectors = [file.vectors[number] for file in files]
        masters |= by_parameter(shapes, vectors) if is_stage_3 else by_group(shapes, gaps[number], vectors)
    return masters


def _universal_masters(source: Source, model: ModelFile) -> Named:
    folder = source.folder.sub(_UNIVERSAL)
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    if not shapes:
        raise InputError(f"the model file of {source.folder} lists no trained parameters")
    arrays = _each(folder, [f"{name}/fp32.pt" for name in shapes], universal_parameter)
    state = [f"{name}/{file}" for name in shapes for file in folder.sub(name).files if file != "fp32.pt"]
    source.findings.drop([f"{_UNIVERSAL}/{path}" for path in (*state, *folder.files)], OPTIMIZER_STATE)
    return {
        name: Tensor.of(array) if array.shape == shape else joined(name, shape, [array])
        for (name, shape), array in zip(shapes.items(), arrays)
    }


def _untrained(source: Source, files: list[ModelFile], masters: Named) -> Named:
    """Frozen weights and buffers. Stage 1 does not list the former, so whatever has no master is taken."""
    first, tensors = files[0], {}
    if _WHOLE_MODEL not in source.folder.files:
        parts = [file.frozen_parts() for file in files]
        tensors = {name: joined(name, shape, [held[name] for held in parts]) for name, shape in first.frozen.items()}
    rest = {name: item for name, item in first.module.items() if name not in masters and name not in tensors}
    values = {name: item for name, item in rest.items() if isinstance(item, Call) and item.name.startswith("_rebuild")}
    source.findings.drop([name for name in rest if name not in values], TRAINER_STATE)
    tensors |= first.saved.tensors({name: item for name, item in values.items() if name not in first.aliases})
    if any(master.dtype != F32 for master in masters.values()):
        return tensors
    return {name: cast(name, t, F32) if t.dtype in (F16, BF16) else t for name, t in tensors.items()}


def read(source: Source) -> Model:
    add_homes(source, part_of_parent=True)
    files = _model_files(source)
    first = files[0]
    masters = (_universal_masters if _UNIVERSAL in source.folder.folders else _masters)(source, first)
    untrained = _untrained(source, files, masters)
    tensors = untrained | masters
    if lost := [alias for alias, owner in first.aliases.items() if alias not in tensors and owner not in tensors]:
        source.findings.drop(lost, "tied to a frozen weight that was not saved")
    tensors = {alias: tensors[owner] for alias, owner in first.aliases.items() if owner in tensors} | tensors
    model = from_trained(source, tensors)
    # At stage 3 the state dict has an empty tensor for every parameter.
    stand_ins = {t for name, t in untrained.items() if t.shape == (0,) and name not in {*first.buffers, *first.frozen}}
    if hollow := [name for name, tensor in model.extras.items() if tensor in stand_ins]:
        raise InputError(f"{source.folder} has no values for these weights; --drop leaves them out:{listed(hollow)}")
    return model.but(parallel={"dp": first.ranks})


LAYOUT = Layout("zero", _FILES, read, find=find, priority=30)
