"""What layouts share whose checkpoints describe the model in a trainer's own terms, beside any Hugging Face config."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.errors import InputError, by_pattern, listed
from reshard.families.config import rope_of
from reshard.families.model import Model
from reshard.families.schema import Config, Settings
from reshard.tensors.dtypes import FP8
from reshard.tensors.tensor import Tensor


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


def rope(model: Model) -> tuple[float, Config]:
    """RoPE's theta, and its scaling with the kind under `rope_type`; empty for none."""
    theta, scaling = rope_of(model.config)
    scaling = {"rope_type" if key == "type" else key: value for key, value in (scaling or {}).items()}
    is_scaled = scaling.get("rope_type", "default") != "default"
    given = Fields({"rope_theta": theta or model.settings.get("rope_theta")}, "the config")
    return given.number("rope_theta", default=10000), scaling if is_scaled else {}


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
    theta, scaling = rope(model)
    ours = model.settings.values | {"rope_theta": theta, "rope_scaling": scaling.get("rope_type", "none")}
    for key, value in values.items():
        if value is not None and ours.get(key) not in (None, value):
            model.findings.note(f"the config gives {key} as {ours[key]} and {origin} as {value}; the config is kept")


def refuse_unclaimed(model: Model, folder: object) -> None:
    """Under a trainer's name a tensor means nothing to any loader, and it shows that the config is another model's."""
    if names := sorted(model.extras):
        raise InputError(
            f"{folder} does not match its config, which has no place for these tensors:{listed(names)}\n"
            f"--config names another, and --drop '{next(iter(by_pattern(names)))}' leaves them out"
        )


def refuse_fp8(tensors: Iterable[Tensor], message: str) -> None:
    if any(tensor.dtype in FP8 for tensor in tensors):
        raise InputError(message)
