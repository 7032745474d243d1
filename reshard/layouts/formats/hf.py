"""Hugging Face folders: one weights file, or several with an index."""

import re
from collections.abc import Iterator

from reshard.containers.safetensors import read_header, safetensors_file
from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.layouts.base import Layout, Named, Output, Target, matching
from reshard.layouts.hf_names import Naming, from_named, to_named, with_aliases
from reshard.layouts.runs import HF_FOLDER, below, note_followed, verl_actor
from reshard.layouts.scales import scales_apart
from reshard.layouts.side_files import json_file
from reshard.layouts.source import Source
from reshard.storage.base import File
from reshard.storage.folder import Folder, read_json

_INDEX = "model.safetensors.index.json"
# In the order in which transformers looks.
_ENTRIES = ("model.safetensors", _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_VARIANT_ENTRY = r"model\.[^.]+\.safetensors|model\.safetensors\.index\.[^.]+\.json"
_SHARDS = (r"model(\.[^.]+)?(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")
_INDEXES = (r"model\.safetensors\.index(\.[^.]+)?\.json", r"pytorch_model\.bin\.index\.json")


def read_tensors(file: File) -> Named:
    """The tensors of one weights file."""
    if file.name.lower().endswith(".safetensors"):
        return read_header(file).tensors
    from reshard.containers.torch_files import read_state_dict

    return read_state_dict(file)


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
            if name not in weight_map:
                tensors[name] = source.combine(name, [tensors[name], held[name]]) if name in tensors else held[name]
            elif weight_map[name] != file:
                tensors[name] = source.combine(name, [tensors[name], held[name]])
    return tensors


def read_stored(source: Source) -> Named:
    """Every stored tensor of a Hugging Face folder, under its stored name."""
    entry = _entry(source)
    return _indexed(source, entry) if entry.endswith(".json") else read_tensors(source.folder.need(entry))


def find(folder: Folder) -> Folder | None:
    """verl may save whole weights in a folder of their own, beside its ranks' files."""
    if any(matching(folder, LAYOUT.weights)):
        return folder
    inner = below(verl_actor(folder), HF_FOLDER)
    return inner if any(matching(inner, LAYOUT.weights)) else None


def read(source: Source) -> Model:
    note_followed(source)
    return from_named(source, read_stored(source))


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


def chosen_naming(model: Model, target: Target) -> Naming:
    """`--set experts=fused` gives the names that transformers 5 has in memory."""
    if target.settings["experts"] not in ("separate", "fused"):
        raise InputError("--set experts takes separate or fused")
    fused = target.settings["experts"] == "fused"
    renamed = frozenset({"router"} & set(model.family.other_names)) if fused and model.family else frozenset()
    return Naming(fused_experts=fused, renamed=renamed)


def write(model: Model, target: Target) -> Output:
    named = with_aliases(model, to_named(model, chosen_naming(model, target)))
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
