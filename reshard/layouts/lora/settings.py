"""What `adapter_config.json` says about merging, and the kinds of adapter that cannot be merged."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reshard.errors import InputError
from reshard.storage.base import File
from reshard.storage.folder import read_json

T = TypeVar("T")
Alpha = Annotated[float, Field(strict=True, allow_inf_nan=False)]

# peft turns each variant on with a `use_*` or `*_config` key, or with one of these. All but a few compute otherwise.
_VARIANT = re.compile(
    r"use_.*|.*_config|target_parameters|trainable_token_indices|layer_replication|alora_invocation_tokens|enable_lora"
)
_MERGED_VARIANTS = ("use_rslora", "use_dora", "eva_config", "runtime_config")
# The others, such as PiSSA's, take the first update out of the base weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")


def _for_module(patterns: Mapping[str, T], module: str, default: T) -> T:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


class LoraSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    lora_alpha: Alpha
    r: int | None = None
    alpha_pattern: dict[str, Alpha] = {}
    rank_pattern: dict[str, int] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def scale(self, module: str, rank: int) -> float:
        if (expected := _for_module(self.rank_pattern, module, self.r)) not in (None, rank):
            raise InputError(
                f"the adapter's {module} has rank {rank}, and its config says {expected}; is the config another run's?"
            )
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_a_copy_of(self, module: str) -> bool:
        return any(module.endswith(name) for name in self.modules_to_save)


def _refuse_other_kinds(config: Mapping[str, Any], shown: str) -> None:
    way_out = "merge it with peft, and convert the result"
    if str(kind := config.get("peft_type", "LORA")).strip().upper() != "LORA":
        raise InputError(f"{shown} has peft_type {kind}, and reshard merges only LORA; {way_out}")
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and key not in _MERGED_VARIANTS:
            raise InputError(f"{shown} sets {key}, which reshard cannot merge; {way_out}")
    if (init := config.get("init_lora_weights")) not in _PLAIN_INITS:
        raise InputError(
            f"{shown} has init_lora_weights {init!r}, so it may have been trained on altered base weights; {way_out}"
        )


def read_settings(file: File | None, alpha: float | None) -> LoraSettings:
    """From the config, if there is one, and from `--lora-alpha`."""
    config = {key: value for key, value in read_json(file).items() if value is not None} if file else {}
    shown = file.shown if file else "--lora-alpha"
    _refuse_other_kinds(config, shown)
    if alpha is not None and not 0 < alpha < math.inf:
        raise InputError(f"--lora-alpha must be a number above 0, not {alpha:g}")
    if config.setdefault("lora_alpha", alpha) is None:
        raise InputError(
            "no adapter_config.json gives the LoRA adapter's alpha, and it is never guessed; "
            "give --lora-alpha N, or name the config with --adapter"
        )
    if alpha not in (None, config["lora_alpha"]):
        raise InputError(f"--lora-alpha is {alpha:g}, and {shown} says {config['lora_alpha']}; leave the flag out")
    try:
        settings = LoraSettings.model_validate(config)
        for key in (*settings.alpha_pattern, *settings.rank_pattern):
            re.compile(f"({key})")
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{shown} has a bad {fault['loc'][0]}: {fault['msg']}") from None
    except re.error as error:
        raise InputError(
            f"{shown} has a rank or alpha pattern that is no regular expression: {key!r} ({error})"
        ) from None
    return settings
