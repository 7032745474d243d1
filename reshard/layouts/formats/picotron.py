"""picotron: a torch.save file for each tensor and pipeline rank, with the rank's weights and its AdamW state."""

import re
from typing import Any, NamedTuple

from reshard.containers.pickles import ordered_dict
from reshard.containers.torch_files import TorchFile, torch_file
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Slot
from reshard.layouts.base import Layout, Named, Output, Parallel, Rank, Target
from reshard.layouts.derive import read_back, skeleton
from reshard.layouts.refusals import refuse_fp8, refuse_unclaimed, require_ranks
from reshard.layouts.rules import Rule, arrange, members
from reshard.layouts.source import Source
from reshard.layouts.spread import CUTS, Spread, even
from reshard.layouts.trainers import adamw
from reshard.layouts.tying import untied
from reshard.options import MAX_RANKS
from reshard.storage.base import File
from reshard.tensors.tensor import Tensor

_FILE = r"weights_tp_rank_world_size=(\d{1,9})_(\d{1,9})_pp_rank_world_size=(\d{1,9})_(\d{1,9})\.pth"
_FAMILIES = ("llama", "mistral")
_COUNTERS = ("trained_steps", "trained_tokens")
_SPREAD = Spread({**CUTS, "kv_heads": even})
_LAYER = "decoder_layers.{layer}."

# In the order of the model's parameters, by which the optimizer numbers its state.
_RULES = (
    Rule("embedding.weight", "embed"),
    Rule(_LAYER + "input_layernorm.weight", "attn_norm"),
    Rule(_LAYER + "post_attention_layernorm.weight", "mlp_norm"),
    *(Rule(f"{_LAYER}attention.{x}_proj.weight", f"attn.{x[0]}") for x in ("q", "k", "v", "out")),
    *(Rule(f"{_LAYER}mlp.{x}_proj.weight", f"mlp.{x}") for x in ("up", "gate", "down")),
    Rule("final_norm.weight", "norm"),
    Rule("final_proj.weight", "head"),
)


def _file_name(rank: Rank, parallel: Parallel) -> str:
    return f"weights_tp_rank_world_size={rank.tp}_{parallel.tp}_pp_rank_world_size={rank.pp}_{parallel.pp}.pth"


def _files(model: Model, parallel: Parallel) -> dict[str, Named]:
    """Each file's part of the model's tensors, in the order of picotron's parameters."""
    roles = [rule.roles for rule in _RULES]
    if parallel.pp == 1:  # The plain model makes its head before its last norm; a pipeline stage does not.
        roles[-2:] = roles[:-3:-1]

    def place(slot: Slot) -> tuple[float, int]:
        end = -1 if slot.role == "embed" else float("inf")
        return end if slot.layer is None else slot.layer, roles.index(slot.role)

    return {
        _file_name(rank, parallel): arrange(model, _RULES, {slot: parts[slot] for slot in sorted(parts, key=place)})
        for rank, parts in _SPREAD.shares(model, parallel).items()
    }


def _slots_by_name(model: Model) -> dict[str, Slot]:
    return {name: slot for name, (_, [[slot]]) in members(model, _RULES, model.tensors).items()}


def _check_expressible(model: Model) -> None:
    settings, heads, faults = model.settings, model.sizes["heads"], []
    if biases := [model.name_of(slot) for slot in model.axes if slot.param == "bias"]:
        faults.append(f"it has biases, such as {biases[0]}")
    if heads.size != model.sizes["hidden"].size:
        faults.append(f"its head_dim is {heads.unit}, which is not hidden_size / num_attention_heads")
    if model.rope_scaling:
        faults.append("it has rope scaling, which picotron ignores; a --config without it accepts that")
    if settings.get("partial_rotary_factor", 1) != 1:
        faults.append("it rotates only a part of each head")
    if settings.get("hidden_act") not in ("silu", "swish"):
        faults.append(f"its hidden_act is {settings.get('hidden_act')!r}, not 'silu'")
    is_windowed = model.family and model.family.name == "mistral" and settings.get("sliding_window")
    if is_windowed and settings.size("sliding_window") < settings.size("max_position_embeddings"):
        faults.append("it has a sliding window, which picotron ignores; a --config where it is null accepts that")
    if faults:
        raise InputError("picotron cannot express this model:" + "".join(f"\n  {fault}" for fault in faults))


def write(model: Model, target: Target) -> Output:
    refuse_fp8(model, "the picotron layout")
    _check_expressible(model)
    model, parallel = untied(model), target.parallel
    weights, slots = _files(model, parallel), _slots_by_name(model)
    group = adamw.param_group(model.training.get("param_group"), target.settings)
    counters = {key: target.counter(key, model.training.get(key, 0), bits=63) for key in _COUNTERS}
    adamw.check_whole(model)
    moments = {
        kind: _files(model.but(tensors=tensors), parallel)
        for kind, tensors in model.companions.items()
        if kind != adamw.STEP
    }
    steps = model.companions.get(adamw.STEP, {})
    files = []
    for file, named in weights.items():
        state = {
            index: {adamw.STEP: steps[slots[name]], **{kind: held[file][name] for kind, held in moments.items()}}
            for index, name in enumerate(named)
            if slots[name] in steps
        }
        optimizer = {"state": state, "param_groups": [group | {"params": list(range(len(named)))}]}
        files.append(torch_file(file, {"model": ordered_dict(named), "optimizer": optimizer, **counters}))
    loader = (
        f"picotron, with checkpoint.load_path {target.destination}, tp_size {parallel.tp} and pp_size {parallel.pp}"
    )
    return Output(files, list(weights.values()), loader, model)


class _RankFile(NamedTuple):
    # The weights, and their state as `optimizer.<kind>.<name>`.
    tensors: Named
    training: dict[str, Any]


def _read_rank(file: File) -> _RankFile:
    saved = TorchFile(file)
    weights = saved.value.get("model") if isinstance(saved.value, dict) else None
    if not isinstance(weights, dict) or not all(type(name) is str for name in weights):
        raise InputError(f"{file.shown} holds no state dict under the key 'model'")
    training = {key: saved.value.get(key, 0) for key in _COUNTERS}
    if not all(type(count) is int and 0 <= count < 1 << 63 for count in training.values()):
        raise InputError(f"{file.shown} does not hold {' and '.join(_COUNTERS)} as whole numbers")
    state, group = adamw.read_state(saved, saved.value.get("optimizer"), list(weights))
    return _RankFile(saved.tensors(weights) | state, training | {"param_group": group})


def _parallel(source: Source) -> Parallel:
    found = [match for name in source.folder.files if (match := re.fullmatch(_FILE, name))]
    sizes = sorted({Parallel(int(match[2]), int(match[4])) for match in found})
    if not sizes:
        raise InputError(f"{source.folder} has no rank files such as {_file_name(Rank(), Parallel())}")
    if len(sizes) > 1:
        shown = " and ".join(f"tp {size.tp} x pp {size.pp}" for size in sizes)
        raise InputError(f"{source.folder} mixes rank files of different saves: {shown}")
    if not 0 < sizes[0].tp * sizes[0].pp <= MAX_RANKS:
        raise InputError(f"the name of {source.folder}/{found[0][0]} gives no rank count from 1 to {MAX_RANKS:,}")
    names = [_file_name(rank, sizes[0]) for rank in sizes[0].ranks()]
    require_ranks(source.folder, [match[0] for match in found], len(names), names.__getitem__)
    return sizes[0]


def _outline(source: Source) -> Model:
    model = source.model(source.config())
    if model.family is None or model.family.name not in _FAMILIES:
        raise InputError(
            f"{source.folder} does not record the number of heads, rope_theta or the norm's epsilon; give the "
            "Hugging Face config.json of the Llama that was trained, with the run's overrides, with --config"
        )
    _check_expressible(model)
    return skeleton(untied(model), head=True)


def _companions(
    source: Source, outline: Model, parallel: Parallel, stored: dict[str, Named]
) -> dict[str, dict[Slot, Tensor]]:
    """Moments are cut as their weights are; step counts are copies."""
    slots, companions = _slots_by_name(outline), {}
    for kind, files in adamw.by_kind(stored, slots).items():
        held = {slots[name]: name for named in files.values() for name in named}
        if kind == adamw.STEP:
            companions[kind] = {
                slot: source.combine(f"{adamw.PREFIX}{kind}.{name}", [t[name] for t in files.values() if name in t])
                for slot, name in held.items()
            }
            continue
        blanks: dict[Slot, Tensor] = {s: t for s, t in skeleton(outline, head=True).tensors.items() if s in held}
        try:
            filled = read_back(source, outline.but(tensors=blanks), lambda model: _files(model, parallel), files)
        except InputError as error:
            raise InputError(f"in the optimizer's {kind}, {error}\n{adamw.WAY_OUT}") from None
        companions[kind] = dict(filled.tensors)
    return companions


def read(source: Source) -> Model:
    parallel = _parallel(source)
    outline = _outline(source)
    files = source.folder.read_each([_file_name(rank, parallel) for rank in parallel.ranks()], _read_rank)
    training = next(iter(files.values())).training
    for name, file in files.items():
        if key := next((key for key in training if file.training[key] != training[key]), None):
            raise InputError(f"{source.folder} mixes rank files of different saves: {name} has another {key}")
    stored = {name: source.sift(file.tensors) for name, file in files.items()}
    weights = {
        file: {n: t for n, t in named.items() if not n.startswith(adamw.PREFIX)} for file, named in stored.items()
    }
    model = read_back(source, outline, lambda slots: _files(slots, parallel), weights)
    refuse_unclaimed(model, source.folder)
    companions = _companions(source, outline, parallel, stored)
    return model.but(companions=companions, training=training, parallel={"tp": parallel.tp, "pp": parallel.pp})


LAYOUT = Layout(
    "picotron",
    (_FILE,),
    read,
    write,
    sizes=("tp", "pp"),
    settings=dict.fromkeys((*adamw.SETTINGS, *_COUNTERS), ""),
    families=_FAMILIES,
    holds_companions=True,
)
