"""What `--resize` asks for, as a config and the origin of each layer."""

import re
from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError, suggestion
from reshard.families.config import with_text
from reshard.families.model import Model
from reshard.families.mtp import MTP_KEYS
from reshard.families.schema import Config, Settings

KEEP_LAYERS = "keep_layers"

_LARGEST = 1 << 31
_MOST_UNITS = 1 << 14
# What transformers' classes insist on, whatever `head_dim` says.
_HEADS_DIVIDE_HIDDEN = ("llama", "gemma2", "gemma3_text")
_HEADS_FILL_HIDDEN = ("gpt_neox", "deepseek_moe")
# Configs may repeat a size under transformers' general name, which then overrides the family's own.
_ALSO_UNDER = {"encoder_layers": "num_hidden_layers", "n_layer": "num_hidden_layers"}
_PER_LAYER_LISTS = ("layer_types", "mlp_layer_types")


class _Watched(Settings):
    """Records the keys that a family takes its sizes from. Each tuple holds the names of one size, best first."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values, {})
        self.asked: list[tuple[str, ...]] = []

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        self.asked.append(keys)
        return super().size(*keys, default=default, least=least)


def has_axis(model: Model, name: str) -> bool:
    return any(axis.name == name for axes in model.axes.values() for axis in axes)


def _size_keys(model: Model) -> dict[str, str]:
    """For each name of a size, the key that this model's config has it under."""
    assert model.family is not None
    settings = _Watched(model.settings.values)
    model.family.sizes(settings)
    used = {keys: next((key for key in keys if settings.get(key) is not None), keys[0]) for keys in settings.asked}
    names = {name: key for keys, key in used.items() for name in keys} | {keys[0]: key for keys, key in used.items()}
    idle = (*MTP_KEYS, *(() if has_axis(model, "kv_heads") else ("num_key_value_heads",)))
    return {name: key for name, key in names.items() if name not in idle}


def _listed_layers(text: str, count: int) -> list[int]:
    layers: list[int] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", item)):
            raise InputError(f"--resize {KEEP_LAYERS}={text}: expected layer numbers and ranges, such as 0,2,4-7")
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last < count:
            raise InputError(f"--resize {KEEP_LAYERS}: {item} is not among the model's layers, 0-{count - 1}")
        layers += range(first, last + 1)
    return layers


def _head_settings(model: Model, changes: Config) -> Config:
    """What must be written out for the size of a head, and the number of KV heads, not to follow the query heads."""
    assert model.family is not None
    name, heads, hidden = model.family.name, changes.get("num_attention_heads"), model.sizes["hidden"].size
    if heads is None or heads == model.sizes["heads"].count:
        return {}
    if name in _HEADS_FILL_HIDDEN or (name == "phi3" and model.rope_scaling):
        raise InputError(f"--resize num_attention_heads has no faithful rule: {name}'s heads must fill hidden_size")
    if name in _HEADS_DIVIDE_HIDDEN and hidden % heads:
        raise InputError(f"--resize num_attention_heads={heads}: transformers needs it to divide hidden_size, {hidden}")
    if has_axis(model, "kv_heads"):
        return {"head_dim": model.sizes["heads"].unit, "num_key_value_heads": model.sizes["kv_heads"].count}
    return {"num_key_value_heads": heads} if has_axis(model, "kv_lora") else {}


def resized_outline(model: Model, sizes: Mapping[str, int | str]) -> tuple[Model, list[int] | None]:
    """The model with its new config and no tensors; and the old layers to keep, where those are listed."""
    keys, changes, kept = _size_keys(model), Config(), None
    if KEEP_LAYERS in sizes:
        if "layers" not in model.sizes:
            raise InputError(f"--resize {KEEP_LAYERS} needs a model with one stack of layers; give their numbers")
        kept = _listed_layers(str(sizes[KEEP_LAYERS]), model.sizes["layers"].count)
        changes[keys["num_hidden_layers"]] = len(kept)
    for name, value in sizes.items():
        if name == KEEP_LAYERS:
            continue
        if name not in keys:
            raise InputError(f"--resize: {name!r} is not a size of this model{suggestion(name, [*keys, KEEP_LAYERS])}")
        if not isinstance(value, int) or not 1 <= value < _LARGEST:
            raise InputError(f"--resize {name}={value}: expected a whole number from 1 to {_LARGEST - 1}")
        if changes.setdefault(keys[name], value) != value:
            raise InputError(f"--resize gives {keys[name]} as both {changes[keys[name]]} and {value}")
    changes = _head_settings(model, changes) | changes
    changes |= {also: changes[key] for key, also in _ALSO_UNDER.items() if key in changes and model.settings.get(also)}
    outline = model.but(config=with_text(model.config, changes), tensors={})
    try:
        counted = [axis for axis in outline.sizes.values() if axis.name.endswith(("heads", "layers"))]
    except InputError as error:
        raise InputError(f"after --resize, {error}") from None
    if large := [axis for axis in counted if axis.count > _MOST_UNITS]:
        raise InputError(f"--resize: {large[0].count:,} {large[0].name} are more than the limit of {_MOST_UNITS:,}")
    return outline, kept


def with_layers_from(outline: Model, origins: list[int]) -> Model:
    """With the settings that go by layer number following the layers: new layer n is old layer `origins[n]`."""
    settings, changes = outline.settings, Config()
    for key in _PER_LAYER_LISTS:
        if (kinds := settings.get(key)) and len(kinds) > max(origins):
            changes[key] = [kinds[origin] for origin in origins]
    if dense := settings.get("mlp_only_layers"):
        changes["mlp_only_layers"] = [layer for layer, origin in enumerate(origins) if origin in dense]
    for key in ("first_k_dense_replace", *["max_window_layers"] * bool(settings.get("use_sliding_window"))):
        if first := settings.get(key):
            changes[key] = sum(origin < first for origin in origins)
    if (step := settings.get("sliding_window_pattern")) and type(step) is int and not settings.get("layer_types"):
        kinds = ["sliding_attention" if (origin + 1) % step else "full_attention" for origin in origins]
        changes |= (
            {"layer_types": kinds} if any((origin - layer) % step for layer, origin in enumerate(origins)) else {}
        )
    return outline.but(config=with_text(outline.config, changes))
