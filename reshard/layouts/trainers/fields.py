"""A model as a trainer's own settings describe it, and holding a Hugging Face config against those."""

import math
from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Config, Settings


class Fields(Settings):
    """A trainer's settings, with the file that a message should name."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        super().__init__(values, {})
        self.origin = origin

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        try:
            return super().size(*keys, default=default, least=least)
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None

    def number(self, *keys: str, default: float) -> float:
        """The value of the first of these keys that is set. YAML reads 1e-6 as text."""
        key = next((key for key in keys if self.get(key) is not None), keys[0])
        try:
            value = float(self.get(key, default))
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{key} in {self.origin} is {self.get(key)!r}, which is not a number")
        return value


def llama3_scaling(factor: float) -> Config:
    """Meta's and Megatron's code fix all but the factor."""
    fixed = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **fixed}


def rope_theta(model: Model) -> float:
    return Fields(model.settings.values, "the config").number("rope_theta", default=10000)


def check_agreement(model: Model, origin: str, counts: Mapping[str, int], values: Mapping[str, Any]) -> None:
    """Hold a Hugging Face config against what the trainer recorded.

    `counts` are of the model's axes, and must agree: other head counts can give the same shapes and other rows.
    `values` are by Hugging Face key. There the config wins, and the report says so.
    """
    differing = [
        f"{axis.name} {axis.count}, not {count}"
        for name, count in counts.items()
        if (axis := model.sizes.get(name)) and axis.count != count
    ]
    if differing:
        raise InputError(f"the config contradicts {origin}: it gives {'; '.join(differing)}. --config names another")
    theta, scaling = rope_theta(model), model.rope_scaling
    ours = model.settings.values | {"rope_theta": theta, "rope_scaling": scaling.get("rope_type", "none")}
    for key, value in values.items():
        if value is not None and ours.get(key) not in (None, value):
            model.findings.note(f"the config gives {key} as {ours[key]} and {origin} as {value}; the config is kept")
