"""PyTorch Distributed Checkpoints, as FSDP, FSDP2 and torchtitan save them."""

import re

from reshard.containers.dcp import CHUNK_FILES, Dcp, dcp_files, read_dcp
from reshard.errors import InputError
from reshard.families.model import OPTIMIZER_STATE, TRAINER_STATE, Model
from reshard.families.mtp import without_mtp
from reshard.families.schema import EMBED
from reshard.layouts.base import Layout, Named, Output, Target, holds
from reshard.layouts.hf_names import chosen_naming, to_named
from reshard.layouts.runs import add_homes, below
from reshard.layouts.scales import scales_apart
from reshard.layouts.source import Source
from reshard.layouts.trainers.state_dicts import from_trained
from reshard.layouts.trainers.titan import to_titan
from reshard.layouts.tying import is_language_model
from reshard.storage.folder import Folder

_METADATA = r"(__\d+)?\.metadata"
_FILES = (CHUNK_FILES, _METADATA)
# Where Accelerate, and so transformers' Trainer, puts a sharded model.
_ACCELERATE = "pytorch_model_fsdp_0"
# The keys under which trainers nest their state dicts.
_MODEL = re.compile(r"(model|module|model_state|model_state_dict|state_dict)")
_OPTIMIZER = re.compile(r"(optim|optimizers?)(_\w+)?")
_TRAINER = re.compile(r"((lr_)?schedulers?|data_?loader|train_state|rng|(grad_)?scaler)(_\w+)?")


def find(folder: Folder) -> Folder | None:
    """torchtitan keeps no tracker, so its folder of steps is followed only while there is just one."""
    if not holds(folder, _FILES):
        steps = [name for name in folder.folders if re.fullmatch(r"step-\d+", name)]
        folder = below(folder, steps[0] if len(steps) == 1 else _ACCELERATE)
    return folder if holds(folder, _FILES) and "metadata.json" not in folder.files else None


def _nesting(dcp: Dcp, key: str) -> list[str]:
    """The keys of the dicts around an item."""
    return [str(part) for part in dcp.planner_data.get(key, ())[:-1]]


def _state_rules(dcp: Dcp) -> dict[str, str]:
    """Why each item that is not a weight is left out. An optimizer of any name is known by its `param_groups`."""
    keys = dcp.tensor_keys + dcp.value_keys
    roots = {match[1] for key in dcp.value_keys if (match := re.match(r"((?:[^.]+\.)*?)param_groups\b", key))}
    starts = tuple(root + part for root in roots for part in ("state.", "param_groups"))
    rules = dict.fromkeys(dcp.value_keys, TRAINER_STATE)
    for key in keys:
        nesting = _nesting(dcp, key)
        if key.startswith(starts) or any(map(_OPTIMIZER.fullmatch, nesting)):
            rules[key] = OPTIMIZER_STATE
        elif any(map(_TRAINER.fullmatch, nesting)):
            rules[key] = TRAINER_STATE
    return rules


def _model_prefix(dcp: Dcp, keys: list[str]) -> str:
    """That of the only state dict, or else of the only one named like a model."""
    roots = {tuple(_nesting(dcp, key)) for key in keys}
    if len(roots) > 1:
        depths = {root: [n for n, part in enumerate(root, 1) if _MODEL.fullmatch(part)] for root in roots}
        roots = {root[: found[0]] for root, found in depths.items() if found}
    return "".join(f"{part}." for part in roots.pop()) if len(roots) == 1 else ""


def read(source: Source) -> Model:
    add_homes(source, part_of_parent=source.folder.location.name == _ACCELERATE)
    dcp = read_dcp(source.folder, source.combine)
    rules = _state_rules(dcp)
    source.findings.dropped |= rules
    keys = [key for key in dcp.tensor_keys if key not in rules]
    if not keys:
        raise InputError(f"{source.folder} holds only a trainer's state, and no weights; point at the model's folder")
    prefix = _model_prefix(dcp, keys) if source.options.select is None else ""
    others = [key for key in keys if not key.startswith(prefix)]
    source.findings.drop(others, f"not under {prefix[:-1]!r}; --select takes another state dict")
    return from_trained(source, {key[len(prefix) :]: dcp.tensor(key) for key in keys if key.startswith(prefix)})


def _hf_state_dict(model: Model, target: Target) -> Named:
    """What the trainer's model lists, tied weights included: `dcp.load` refuses a checkpoint that lacks any of it."""
    has_tied_head = model.tied and EMBED in model.tensors and is_language_model(model.config)
    named = to_named(model.with_head() if has_tied_head else model, chosen_naming(model, target))
    aliases = model.family.aliases if model.family else {}
    return scales_apart(named | {model.as_stored(a): named[model.as_stored(name)] for a, name in aliases.items()})


def write(model: Model, target: Target) -> Output:
    names, nesting = target.choice("names", "hf", "torchtitan", "torchtitan-0.2"), target.settings["key"]
    if names != "hf":
        if changed := [key for key in ("key", "experts") if target.settings[key] not in ("", LAYOUT.settings[key])]:
            raise InputError(f"torchtitan fixes how its checkpoints nest and stack, so it takes no --set {changed[0]}")
        model = without_mtp(model)
        state = to_titan(model, newer=names == "torchtitan")
        nesting, loader = "", "torchtitan, with --checkpoint.initial_load_path"
    else:
        state = _hf_state_dict(model, target)
        argument = f'{{"{nesting}": model.state_dict()}}' if nesting else "model.state_dict()"
        loader = f"torch.distributed.checkpoint.load({argument}, checkpoint_id=...), on any number of ranks"
    paths = {name: (*filter(None, nesting.split(".")), name) for name in state}
    tensors = {".".join(paths[name]): tensor for name, tensor in state.items()}
    files = dcp_files(tensors, None, target.max_shard_nbytes, {".".join(path): path for path in paths.values()})
    return Output(files, [state], loader, model)


LAYOUT = Layout(
    "dcp",
    _FILES,
    read,
    write,
    markers=(_METADATA,),
    find=find,
    priority=30,
    settings={"names": "hf", "key": "model", "experts": "fused"},
    holds_extras=True,
)
