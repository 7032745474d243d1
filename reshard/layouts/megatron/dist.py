"""`torch_dist`: a DCP of whole tensors, in which experts, and mostly layers too, are stacked on leading axes."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from reshard.containers.dcp import dcp_files, read_dcp
from reshard.containers.files import OutputFile, json_file
from reshard.containers.torch_files import TorchFile, torch_file
from reshard.errors import InputError
from reshard.families.model import MTP_LAYER, OPTIMIZER_STATE, TRAINER_STATE, Model
from reshard.families.schema import MAX_SLOTS
from reshard.families.tables.deepseek import is_latent
from reshard.layouts.base import Named
from reshard.layouts.megatron.names import EXPERTS, FUSED_NORMS, IN_LAYER, LAYERS, ROUTER, rules, unfused
from reshard.layouts.rules import arrange
from reshard.layouts.source import Source
from reshard.storage.folder import read_json
from reshard.tensors.tensor import Tensor, concat

MARKER, COMMON = "metadata.json", "common.pt"
NOT_WEIGHTS = {
    OPTIMIZER_STATE: re.compile(r"(chained_\d+\.)*optimizer\.").match,
    "Transformer Engine's state, not a weight": re.compile(r"\._extra_state").search,
    MTP_LAYER: re.compile(r"(?<![^.])mtp\.layers\.").search,
}
# Where Megatron-Core keeps what common.pt held, from 0.19 on.
_COMMON_ITEM = "common_state/shard_0_1"
_NO_STATE = [None]


class Saved(NamedTuple):
    """Whole tensors under the names that `rules` gives by default, and the dict of what is not sharded."""

    tensors: Named
    common: Any
    shown: str


def _check_backend(source: Source) -> None:
    folder = source.folder
    if (file := folder.find(MARKER)) is None:
        raise InputError(
            f"{folder}/{MARKER} is missing: the save has not finished, or it is in Megatron's torch_dcp or "
            "fsdp_dtensor format, which the megatron layout does not cover"
        )
    if (backend := read_json(file).get("sharded_backend")) != "torch_dist":
        raise InputError(f"{folder} is in Megatron's {backend} format; the megatron layout covers torch_dist and torch")


def _along_first_axis(name: str, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    if tensor.ndim < 2 or tensor.shape[0] > MAX_SLOTS // 10:
        raise InputError(f"{name} should stack layers or experts, but is {list(tensor.shape)}")
    return ((position, tensor.select(0, position)) for position in range(tensor.shape[0]))


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if (match := IN_LAYER.fullmatch(name)) is None:
        yield name, tensor
        return
    rest = unfused(match[2])
    for layer, part in [(int(match[1]), tensor)] if match[1] else _along_first_axis(name, tensor):
        if rest.startswith(EXPERTS + "linear_"):
            for expert, matrix in _along_first_axis(name, part):
                yield f"{LAYERS}{layer}.{EXPERTS}{expert}.{rest.removeprefix(EXPERTS)}", matrix
        else:
            yield f"{LAYERS}{layer}.{rest}", part


def _with_halves_joined(stored: Named) -> Named:
    """`singleton_local_shards` stores fc1's gate and up halves apart, as `<name>_w` and `<name>_v`."""
    joined = dict(stored)
    for name, gate in stored.items():
        up = stored.get(name[:-1] + "v") if name.endswith(("fc1.weight_w", "fc1.bias_w")) else None
        if up is not None and gate.ndim and up.shape == gate.shape:
            joined[name[:-2]] = concat([joined.pop(name), joined.pop(name[:-1] + "v")])
    return joined


def load(source: Source) -> Saved:
    _check_backend(source)
    dcp = read_dcp(source.folder, source.combine)
    unwanted = {key: rule for rule, fits in NOT_WEIGHTS.items() for key in filter(fits, dcp.tensor_keys)}
    for key in {key.partition("/")[0] for key in dcp.value_keys if key != _COMMON_ITEM}:
        unwanted[key] = next((rule for rule, fits in NOT_WEIGHTS.items() if fits(key)), TRAINER_STATE)
    source.findings.dropped |= dict(sorted(unwanted.items()))
    stored = source.sift({key: dcp.tensor(key) for key in dcp.tensor_keys if key not in unwanted})
    copies: dict[str, list[Tensor]] = {}
    for key, tensor in _with_halves_joined(stored).items():
        for name, part in _unstacked(key, tensor):
            copies.setdefault(name, []).append(part)
    tensors = {name: source.combine(name, parts) for name, parts in copies.items()}
    if file := source.folder.find(COMMON):
        return Saved(tensors, TorchFile(file).value, file.shown)
    items = dcp.value(_COMMON_ITEM) if _COMMON_ITEM in dcp.value_keys else None
    return Saved(tensors, items[0] if isinstance(items, list) and items else None, str(source.folder))


def _spellings(name: str, names: Named, latent: bool) -> list[str]:
    """The keys that a norm is loaded from. Where Transformer Engine's and the local layer spec differ, both."""
    match = IN_LAYER.fullmatch(name)
    if match is None or (rest := match[2]) not in FUSED_NORMS:
        return [name]
    layer = name.removesuffix(rest)
    fused, sparse = layer + FUSED_NORMS[rest], layer + ROUTER in names
    if rest == "input_layernorm.weight":
        return [name] if latent else [fused]
    if rest == "pre_mlp_layernorm.weight":
        return [name] * (latent or sparse) + [fused] * (not (latent and sparse))
    return [name, fused] if latent else [name]


def _extra_states(tensors: Named) -> Iterator[str]:
    """A load fails without an item for each module, layer and expert. Only Transformer Engine's norms have one."""
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf != "weight" or not (".linear_" in name or module.endswith("layernorm")):
            continue
        counts = tensor.shape[: -1 if module.endswith("layernorm") else -2] or (1,)
        modules = [module, module.replace("linear_proj", "core_attention")]
        for owner, place in product(dict.fromkeys(modules), product(*map(range, counts))):
            yield f"{owner}._extra_state/shard_{'.'.join(map(str, place))}_{'.'.join(map(str, counts))}"


def state_dict(model: Model, stacked: bool) -> Named:
    named = arrange(model, rules(model, stacked_layers=stacked, stacked_experts=True), model.tensors)
    return {key: tensor for name, tensor in named.items() for key in _spellings(name, named, is_latent(model))}


def files(tensors: Named, max_nbytes: int) -> list[OutputFile]:
    """The files of an iteration's folder. It has no `args`, which Megatron-LM would hold against its own."""
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    return [
        *dcp_files(tensors, dict.fromkeys(_extra_states(tensors), _NO_STATE), max_nbytes, stacked=True),
        torch_file(COMMON, {"checkpoint_version": 3.0, "iteration": 0}),
        json_file(MARKER, backends | {f"{kind}_version": 1 for kind in backends}),
    ]
