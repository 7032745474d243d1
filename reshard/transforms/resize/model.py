"""A model at its new sizes. Whole tensors are resized, so the result does not depend on how it is cut."""

from collections.abc import Mapping, Sequence

from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.families.mtp import without_mtp
from reshard.families.schema import Axis, Slot, layers_key
from reshard.tensors.dtypes import FLOATS
from reshard.tensors.noise import noisy
from reshard.tensors.tensor import Tensor
from reshard.transforms.resize.axes import Change, at_the_end, head_changes
from reshard.transforms.resize.request import has_axis, resized_outline, with_layers_from

_RESIZABLE = ("heads", "kv_heads", "ffn", "expert_ffn", "vocab", "layers", "encoder_layers", "decoder_layers")
# The roles that add to the residual stream. A layer in which they are zero does nothing,
_OUTPUTS = (".o", ".down", ".down_bias")
# unless it normalises the stream itself.
_POST_NORM_FAMILIES = ("bart",)
_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def _changed_axes(old: Model, new: Model) -> list[tuple[Axis, Axis]]:
    changed = [(axis, new.sizes[key]) for key, axis in old.sizes.items() if axis != new.sizes[key]]
    for before, after in changed:
        if before.name not in _RESIZABLE or before.unit != after.unit or not before.count:
            what = "the size of a head" if before.unit != after.unit else f"the {before.name} axis"
            raise InputError(
                f"--resize would change {what}, for which there is no faithful rule; it can change the numbers of "
                "KV heads, query heads (where the config has a head size), layers, MLP channels and tokens"
            )
    return changed


def _origins(old: Model, new: Model, kept: list[int] | None) -> dict[str, list[int]]:
    """By stack, the old layer that each new one is made from. Added layers copy the last."""
    assert old.family is not None
    origins = {}
    for stack in {row.stack for row in old.family.rows if "{layer}" in row.name}:
        before, after = (model.sizes[layers_key(stack)].count for model in (old, new))
        if after > before and not kept and old.family.name in _POST_NORM_FAMILIES:
            raise InputError(f"--resize has no faithful rule for more layers: in {old.family.name} none can do nothing")
        origins[stack] = kept or [min(layer, before - 1) for layer in range(after)]
    return origins


def _fresh(model: Model, slot: Slot, like: Tensor, axis: int, size: int, seed: int) -> Tensor:
    """New units read from the stream with random weights, so that they can learn, and write nothing to it."""
    zeros = Tensor.zeros(like.dtype, (*like.shape[:axis], size, *like.shape[axis + 1 :]))
    gives_logits = slot.role.endswith("head") or (slot.role == "embed" and model.tied)
    if axis == like.ndim - 1 or gives_logits:
        return zeros
    assert model.family is not None
    scale = model.settings.get("initializer_range", 0.02)
    if not isinstance(scale, int | float):
        raise InputError(f"the config's initializer_range is {scale!r}, not a number")
    return noisy(f"{slot.role} in {model.family.name_of(slot)}", zeros, scale, seed) if like.dtype in FLOATS else zeros


def _refuse_quantised(model: Model, slot: Slot, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise InputError(
            f"--resize cannot make new values for {model.name_of(slot)} in {tensor.dtype}; add --dtype bf16"
        )


def _resized_tensors(old: Model, new: Model, sources: Mapping[Slot, Slot], seed: int) -> dict[Slot, Tensor]:
    grouped: dict[str, Change] = {}
    if has_axis(old, "kv_heads"):
        grouped = head_changes(*(model.sizes[name].count for model in (old, new) for name in ("heads", "kv_heads")))
    tensors = {}
    for slot, source in sources.items():
        if (tensor := old.tensors.get(source)) is None:
            continue
        for number, (before, after) in enumerate(zip(old.axes[source], new.axes[slot])):
            if before != after:
                change = grouped.get(before.name) or at_the_end(before.count, after.count)
                if change.computes:
                    _refuse_quantised(old, source, tensor)
                fresh = _fresh(old, slot, tensor, number, after.size, seed)
                tensor = change.applied(new.name_of(slot), tensor, number, before.unit, fresh)
        tensors[slot] = tensor
    return tensors


def _refuse_unfit(model: Model) -> None:
    if model.companions:
        raise InputError(
            f"--resize has no rule for the optimizer's state ({', '.join(model.companions)}), which this layout would "
            "keep; --drop 'optimizer.*' leaves it out"
        )
    if unknown := sorted(model.extras.keys() - model.replicated):
        raise InputError(
            f"--resize cannot tell whether these tensors must change too:{listed(unknown)}\n"
            "--drop GLOB leaves them out, and --replicate GLOB keeps them as they are"
        )


def _check_tokens(model: Model) -> None:
    for key in _TOKEN_KEYS:
        tokens, vocab = model.settings.get(key, []), model.sizes["vocab"].count
        if lost := [t for t in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(t, int) and t >= vocab]:
            raise InputError(f"--resize vocab_size={vocab} would cut off the config's {key}, {lost[0]}")


def _verdict(changed: Sequence[tuple[Axis, Axis]], kept_function: bool) -> str:
    vocab = next(((a.count, b.count) for a, b in changed if a.name == "vocab"), None)
    if not kept_function:
        tokens = f", and the tokenizer must give no id from {vocab[1]} up" if vocab and vocab[1] < vocab[0] else ""
        return f"the model's function is not kept: it needs training{tokens}"
    if vocab:
        return "the model's function is kept for the old tokens; each new token has the logit 0, so it can be sampled"
    return "the model's function is kept"


def resize_model(model: Model, sizes: Mapping[str, int | str], seed: int) -> Model:
    """`sizes` are by config key. A note says whether the model still computes what it did."""
    model.need_family("--resize")
    _refuse_unfit(model)
    new, kept = resized_outline(model, sizes)
    if kept or new.sizes.get("layers") != model.sizes.get("layers"):
        model = without_mtp(model)
        new, kept = resized_outline(model, sizes)
    changed, origins = _changed_axes(model, new), _origins(model, new, kept)
    same_layers = all(o == list(range(model.sizes[layers_key(stack)].count)) for stack, o in origins.items())
    if not changed and same_layers:
        return model
    if not same_layers and "" in origins:
        new = with_layers_from(new, origins[""])
    if new.sizes["vocab"].count < model.sizes["vocab"].count:
        _check_tokens(new)

    sources = {s: s if s.layer is None else s._replace(layer=origins[s.stack][s.layer]) for s in new.axes}
    if lacking := [new.name_of(slot) for slot, source in sources.items() if source not in model.axes]:
        raise InputError(f"--resize has no layer of the right kind to make these from:{listed(lacking)}")
    tensors = _resized_tensors(model, new, sources, seed)
    for slot, tensor in tensors.items():
        if sources[slot] != slot and not kept and slot.role.endswith(_OUTPUTS):
            _refuse_quantised(model, sources[slot], tensor)
            tensors[slot] = Tensor.zeros(tensor.dtype, tensor.shape)
    used = set(sources.values())
    model.findings.drop((model.name_of(slot) for slot in model.tensors if slot not in used), "removed by --resize")
    only_grows = all(after.count > before.count for before, after in changed) and (same_layers or not kept)
    asked = ", ".join(f"{key}={value}" for key, value in sizes.items())
    model.findings.note(f"resized to {asked}; {_verdict(changed, only_grows)}")
    return new.but(tensors=tensors)
