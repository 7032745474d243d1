"""Hugging Face folders: one weights file, or several with an index."""

import re

from reshard.containers.files import json_file
from reshard.containers.safetensors import safetensors_file
from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.layouts.base import Layout, Named, Output, Target, holds
from reshard.layouts.hf_names import chosen_naming, from_named, to_named, with_aliases
from reshard.layouts.runs import HF_FOLDER, below, note_followed, verl_actor
from reshard.layouts.source import Source
from reshard.layouts.weight_files import read_tensors, shards
from reshard.storage.folder import Folder, read_json

_INDEX = "model.safetensors.index.json"
# In the order in which transformers looks.
_ENTRIES = ("model.safetensors", _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_VARIANT_ENTRY = r"model\.[^.]+\.safetensors|model\.safetensors\.index\.[^.]+\.json"
_SHARDS = (r"model(\.[^.]+)?(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")
_INDEXES = (r"model\.safetensors\.index(\.[^.]+)?\.json", r"pytorch_model\.bin\.index\.json")


def _entry(source: Source) -> str:
    folder = source.folder
    named = source.file or (source.config().get("transformers_weights") if not source.given_config else None)
    if named and named != "config.json":
        return str(named)
    entries = [name for name in _ENTRIES if name in folder.files]
    if entries[:2] == list(_ENTRIES[:2]) and set(_weight_map(folder, _INDEX).values()) != {entries[0]}:
        raise InputError(
            f"{folder} holds both {entries[0]} and {_INDEX}, so one of them is stale; remove it, or name the other as SRC"
        )
    variants = [name for name in folder.files if re.fullmatch(_VARIANT_ENTRY, name) and "-of-" not in name]
    if not entries and len(variants) > 1:
        raise InputError(f"{folder} holds several variants; name one as SRC: {', '.join(variants)}")
    if not entries + variants:
        raise InputError(f"{folder} has no model.safetensors and no {_INDEX}; is it still being written?")
    return (entries + variants)[0]


def _weight_map(folder: Folder, index: str) -> dict[str, str]:
    weight_map = read_json(folder.need(index)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise InputError(f"{folder}/{index} has no weight_map from tensor names to file names")
    return weight_map


def _indexed(source: Source, index: str) -> Named:
    weight_map = _weight_map(source.folder, index)
    files = source.folder.read_each(sorted(set(weight_map.values())), read_tensors)
    if absent := [f"{name} in {file}" for name, file in weight_map.items() if name not in files[file]]:
        raise InputError(f"{source.folder}/{index} is stale: it lists tensors that their files lack:{listed(absent)}")
    tensors = {name: files[file][name] for name, file in weight_map.items()}
    for file, held in files.items():
        for name in held:
            if weight_map.get(name) != file:
                tensors[name] = source.combine(name, [tensors[name], held[name]]) if name in tensors else held[name]
    return tensors


def read_stored(source: Source) -> Named:
    """Every stored tensor of a Hugging Face folder, under its stored name."""
    entry = _entry(source)
    return _indexed(source, entry) if entry.endswith(".json") else read_tensors(source.folder.need(entry))


def find(folder: Folder) -> Folder | None:
    """verl may save whole weights in a folder of their own, beside its ranks' files."""
    if holds(folder, LAYOUT.weights):
        return folder
    inner = below(verl_actor(folder), HF_FOLDER)
    return inner if holds(inner, LAYOUT.weights) else None


def read(source: Source) -> Model:
    note_followed(source)
    return from_named(source, read_stored(source))


def write(model: Model, target: Target) -> Output:
    if (naming := chosen_naming(model, target)).fused_experts:
        model.need_family("--set experts=fused")
    named = with_aliases(model, to_named(model, naming))
    groups = list(shards(named, target.max_shard_nbytes))
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    names = names if len(groups) > 1 else ["model.safetensors"]
    files = [safetensors_file(name, group, {"format": "pt"}) for name, group in zip(names, groups)]
    state = {key: tensor for group in groups for key, tensor in group.items()}
    if len(groups) > 1:
        weight_map = dict(sorted((key, name) for name, group in zip(names, groups) for key in group))
        totals = {"total_size": sum(t.nbytes for t in state.values())}
        files.append(json_file(_INDEX, {"metadata": totals, "weight_map": weight_map}))
    return Output(files, [state], "transformers' from_pretrained, vLLM or SGLang", model)


LAYOUT = Layout(
    "hf",
    (*_SHARDS, *_INDEXES),
    read,
    write,
    markers=_INDEXES,
    find=find,
    priority=0,
    settings={"experts": "separate"},
    holds_extras=True,
)
