"""vLLM's `sharded_state`: each rank's state dict as the engine holds it before its weight post-processing.

vLLM fills a short tensor's corner with only a warning, so every shape here must be exact.
"""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from reshard.containers.safetensors import safetensors_file
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.mtp import without_mtp
from reshard.families.schema import EMBED, HEAD
from reshard.layouts.base import Layout, Named, Output, Parallel, Rank, Target
from reshard.layouts.hf_names import hf_rules
from reshard.layouts.rules import Rule, arrange
from reshard.layouts.spread import CUTS, Spread, even, padded
from reshard.layouts.vllm.dtypes import as_vllm_holds
from reshard.layouts.vllm.keys import KEY_SETS, KeySet, Parts
from reshard.layouts.weight_files import shards
from reshard.tensors.dtypes import F32, DType
from reshard.tensors.ops import full
from reshard.tensors.quantised import is_scaled

_FILE = r"model-(rank-\d+|pp-\d+-tp-\d+)-part-\d+\.safetensors"


def _stages(layers: int, pp: int) -> list[int]:
    """The layers left over go one each to the stages before the last, from the back."""
    return [layers // pp + (0 < pp - 1 - stage <= layers % pp) for stage in range(pp)]


def _spread(keys: KeySet) -> Spread:
    cuts = {**CUTS, "vocab": padded(lambda tp: 64)} | ({} if keys.repeats_kv_heads else {"kv_heads": even})
    return Spread(cuts, stages=_stages)


def _version(target: Target) -> str:
    given = target.settings["version"]
    # A job file's bare 0.30 arrives as 0.3, a release that had no sharded state.
    version = "0.30" if given == "0.3" else given.removeprefix("v").removesuffix(".0")
    if version not in KEY_SETS:
        raise InputError(
            f"there is no checked key set for vLLM {given}, and names and contents change between releases; "
            f"--set version= takes {' or '.join(KEY_SETS)}, and --to hf suits every release"
        )
    if version == "0.30" and target.parallel.pp > 1:
        raise InputError("vLLM 0.30 gives every pipeline stage's files the same names; leave --pp out, or target 0.36")
    if target.parallel.ep not in (1, target.parallel.tp):
        raise InputError(f"vLLM spreads experts over all tensor ranks or none: --ep is 1 or {target.parallel.tp}")
    return version


def _key_set(model: Model, version: str) -> KeySet:
    """vLLM picks its model class by the config, so the family alone does not settle the keys."""
    family = model.need_family("the vllm layout")
    if (keys := KEY_SETS[version].get(family.name)) is None:
        others = "".join(f"--set version={other} has one, and " for other in KEY_SETS if family.name in KEY_SETS[other])
        raise InputError(f"vLLM {version} has no checked key set for {family.name}; {others}vLLM also loads --to hf")
    found = model.config.get("architectures") or [keys.architecture]
    model_type = model.config.get("model_type")
    if found != [keys.architecture] or model_type not in (family.name, *family.model_types):
        raise InputError(
            f"the config names {found} of type {model_type!r}, and vLLM's keys are checked only for "
            f"{keys.architecture} of type {family.name!r}; vLLM also loads --to hf"
        )
    if not keys.reads_head_dim and model.sizes["heads"].size != model.sizes["hidden"].size:
        raise InputError(
            f"vLLM {version} cannot build {keys.architecture} with heads that do not add up to hidden_size"
        )
    for switch, on in keys.assumes.items():
        if bool(model.settings.get(switch)) != on:
            raise InputError(f"vLLM {version} cannot build {keys.architecture} with {switch} {'off' if on else 'on'}")
    return keys


def _rules(model: Model, keys: KeySet) -> Iterator[Rule]:
    """A rule for roles that the model lacks is left out: without q_a, DeepSeek's kv_a is not fused."""
    roles = {slot.role for slot in model.tensors}
    yield from (rule for rule in keys.rules if isinstance(rule.roles, str) or roles.issuperset(rule.roles))
    for rule in hf_rules(model.but(prefixes={})):
        name = rule.name
        for old, new in keys.renames.items():
            name = name.replace(old, new)
        yield replace(rule, name=name, transposed=False)


def _shares(model: Model, keys: KeySet, parallel: Parallel) -> Iterator[tuple[Rank, Parts]]:
    shares = _spread(keys).shares(model.with_head() if keys.has_head else model, parallel)
    for rank, parts in shares.items():
        ends = shares[Rank(rank.tp, 0)] | shares[Rank(rank.tp, parallel.pp - 1)]
        parts = parts | {slot: part for slot, part in ends.items() if slot.role in keys.on_every_stage}
        if model.tied and HEAD in parts:
            parts.pop(EMBED, None)
        yield rank, keys.recut(model, parallel, rank, parts)


def _cache_scales(keys: KeySet, parts: Parts, dtype: DType, quantised: bool) -> Named:
    """vLLM wants these in every layer, whatever the KV cache's dtype. An FP8 model adds four, where -1 means unset."""
    values = {"_": full(1, F32)} | ({"": full(-1, dtype)} if quantised and keys.fp8_attention else {})
    return {
        f"{keys.attention.format(layer=slot.layer)}{mark}{x}_scale": value
        for slot in parts
        if (slot.role, slot.param) == ("attn.o", "weight")
        for mark, value in values.items()
        for x in ("q", "k", "v", "prob")
    }


def _serve_command(target: Target, version: str, dtype: DType) -> str:
    parallel, folder = target.parallel, target.destination
    words = ["--load-format", "runai_streamer_sharded" if folder.startswith("s3://") else "sharded_state"]
    words += ["--tensor-parallel-size", str(parallel.tp)]
    words += ["--pipeline-parallel-size", str(parallel.pp)] * (parallel.pp > 1)
    words += ["--enable-expert-parallel"] * (parallel.ep > 1)
    # vLLM would otherwise serve F32 weights in 16 bits.
    words += ["--dtype", "float32"] * (dtype == F32)
    if folder.startswith("gs://"):
        return f"vLLM {version}, from a copy or mount DIR of this folder: vllm serve DIR {shlex.join(words)}"
    return f"vLLM {version}: {shlex.join(['vllm', 'serve', folder, *words])}"


def write(model: Model, target: Target) -> Output:
    version = _version(target)
    keys = _key_set(model, version)
    spelt_out = {key: model.settings.get(key) for key in keys.spelt_out} | {"architectures": [keys.architecture]}
    model = as_vllm_holds(without_mtp(model.but(config=model.config | spelt_out)), keys)
    dtype, quantised = model.tensors[EMBED].dtype, any(map(is_scaled, model.tensors.values()))
    rules, files, states = list(_rules(model, keys)), [], []
    for rank, parts in _shares(model, keys, target.parallel):
        named = arrange(model, rules, parts) | _cache_scales(keys, parts, dtype, quantised)
        groups = list(shards(named, target.max_shard_nbytes))
        stem = f"model-pp-{rank.pp}-tp-{rank.tp}" if target.parallel.pp > 1 else f"model-rank-{rank.tp}"
        files += [safetensors_file(f"{stem}-part-{part}.safetensors", group) for part, group in enumerate(groups)]
        states.append({name: tensor for group in groups for name, tensor in group.items()})
    return Output(files, states, _serve_command(target, version, dtype), model)


LAYOUT = Layout(
    "vllm",
    (_FILE,),
    write=write,
    priority=90,
    sizes=("tp", "pp", "ep"),
    settings={"version": next(iter(KEY_SETS))},
    families=sorted({name for key_sets in KEY_SETS.values() for name in key_sets}),
)
