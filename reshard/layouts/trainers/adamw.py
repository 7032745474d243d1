"""The state dict of torch's AdamW: its per-parameter state as named tensors, and its one group of settings."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reshard.containers.records import MALFORMED
from reshard.containers.torch_files import TorchFile
from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.layouts.base import Named
from reshard.tensors.dtypes import F32
from reshard.tensors.ops import full

PREFIX, STEP = "optimizer.", "step"
SETTINGS = ("lr", "betas", "eps", "weight_decay")
WAY_OUT = f"--drop '{PREFIX}*' leaves the optimizer's state out"

_DEFAULTS = {
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.01,
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **dict.fromkeys(("foreach", "fused")),
    "decoupled_weight_decay": True,
}


def _is_plain(value: Any, nested: bool = False) -> bool:
    if type(value) in (tuple, list):
        return not nested and all(_is_plain(item, nested=True) for item in value)
    return value is None or type(value) in (bool, float, str) or (type(value) is int and abs(value) < 1 << 63)


def read_state(saved: TorchFile, optimizer: Any, names: Sequence[str]) -> tuple[Named, dict[str, Any] | None]:
    """The state as `optimizer.<kind>.<parameter's name>`, and the settings.

    Only one group of all parameters shows which state belongs to which. With any other, the state keeps its numbers.
    """
    if not optimizer:
        return {}, None
    try:
        groups = optimizer["param_groups"]
        is_usual = len(groups) == 1 and groups[0]["params"] == list(range(len(names)))
        group = {key: value for key, value in groups[0].items() if key != "params"} if is_usual else None
        values: dict[str, Any] = {}
        for index, state in optimizer["state"].items():
            if type(index) is not int or not 0 <= index < len(names) or not all(type(k) is str for k in state):
                raise ValueError("state that belongs to no parameter")
            values |= {f"{PREFIX}{kind}.{names[index] if is_usual else index}": item for kind, item in state.items()}
        # Before torch 1.12, a step count was a plain number.
        counts = {name: full(float(values.pop(name)), F32) for name in list(values) if type(values[name]) is int}
    except MALFORMED as error:
        raise InputError(f"{saved.file.shown} holds a damaged optimizer: {error!r}") from None
    if group and not all(type(key) is str and _is_plain(value) for key, value in group.items()):
        raise InputError(f"{saved.file.shown} holds optimizer settings that are not plain values")
    return saved.tensors(values) | counts, group


def by_kind(stored: Mapping[str, Named], parameters: Collection[str]) -> dict[str, dict[str, Named]]:
    """The state among some files' tensors: by kind, by file, and by its parameter's name."""
    kinds: dict[str, dict[str, Named]] = {}
    for file, tensors in stored.items():
        for stored_name, tensor in tensors.items():
            if stored_name.startswith(PREFIX):
                kind, _, name = stored_name.removeprefix(PREFIX).partition(".")
                if name not in parameters:
                    raise InputError(f"{stored_name} in {file} cannot be matched with a weight; {WAY_OUT}")
                kinds.setdefault(kind, {other: {} for other in stored})[file][name] = tensor
    return kinds


def check_whole(model: Model) -> None:
    """A weight has all of AdamW's state, or none."""
    slots = dict.fromkeys(slot for tensors in model.companions.values() for slot in tensors)
    kinds = dict.fromkeys([STEP, "exp_avg", "exp_avg_sq", *model.companions])
    lacking = [
        f"{kind} of {model.name_of(s)}" for kind in kinds for s in slots if s not in model.companions.get(kind, ())
    ]
    if lacking:
        raise InputError(f"the optimizer's state is incomplete, and lacks:{listed(lacking, 4)}\n{WAY_OUT}")


def _numbers(key: str, text: str, count: int, below: float = math.inf) -> tuple[float, ...]:
    try:
        numbers = tuple(float(part) for part in text.strip("()[] ").split(","))
    except ValueError:
        numbers = ()
    if len(numbers) != count or not all(0 <= number < below for number in numbers):
        wanted = "two numbers from 0 to below 1, such as 0.9,0.95" if count == 2 else "a number of at least 0"
        raise InputError(f"--set {key} takes {wanted}, not {text!r}")
    return numbers


def param_group(stored: Mapping[str, Any] | None, settings: Mapping[str, str]) -> dict[str, Any]:
    """The source's settings or else torch's defaults, under those that the user gives. It lacks only `params`."""
    group: dict[str, Any] = dict(stored or {"lr": None, **_DEFAULTS})
    for key in SETTINGS:
        if text := settings[key]:
            group[key] = _numbers(key, text, 2, below=1) if key == "betas" else _numbers(key, text, 1)[0]
    if group.get("lr") is None:
        raise InputError(
            "the source has no optimizer, and the learning rate stored in a checkpoint replaces the run's own; "
            "choose it, as in --set lr=3e-4"
        )
    return group
