"""Reading a Hugging Face config, and edits that keep it true. Each edit returns a new config."""

from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError
from reshard.families.schema import Config
from reshard.tensors.dtypes import DType

_DTYPE_KEYS = ("dtype", "torch_dtype")


def text_config(config: Config) -> Config:
    """The part that describes the language model: all of it, except in a vision-language wrapper."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def with_text(config: Config, changes: Mapping[str, Any]) -> Config:
    """With keys of the language model set, and also wherever a wrapper repeats them."""
    if text_config(config) is config:
        return {**config, **changes}
    repeated = {key: value for key, value in changes.items() if key in config}
    return {**config, **repeated, "text_config": {**text_config(config), **changes}}


def with_dtype(config: Config, dtype: DType, outermost: bool = True) -> Config:
    edited = {
        key: with_dtype(value, dtype, False) if isinstance(value, dict) and key != "quantization_config" else value
        for key, value in config.items()
    }
    present = [key for key in _DTYPE_KEYS if key in config]
    return edited | dict.fromkeys(present or (_DTYPE_KEYS if outermost and config else ()), dtype.torch_name)


def rope_of(config: Config) -> tuple[float | None, Config | None]:
    """RoPE's theta and scaling, from either spelling."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(key) or {}, dict):
            raise InputError(f"the config's {key} is not a JSON object")
    rope = dict(config.get("rope_parameters") or {})
    for kind in ("full_attention", "sliding_attention"):
        if not isinstance(rope.get(kind) or {}, dict):
            raise InputError(f"the config's rope_parameters.{kind} is not a JSON object")
    rope = dict(rope.get("full_attention") or rope)
    theta, old_theta = rope.pop("rope_theta", None), config.get("rope_theta")
    if theta is not None and old_theta is not None and theta != old_theta:
        raise InputError(
            f"the config gives rope_theta as {old_theta}, and in rope_parameters as {theta}; make them agree"
        )
    rope.pop("partial_rotary_factor", None)
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    return old_theta if theta is None else theta, config.get("rope_scaling") or (rope if is_scaled else None)


def with_both_rope_spellings(config: Config) -> Config:
    """transformers 5 reads version 4's keys, but 4 ignores `rope_parameters` and would assume its own defaults."""
    rope = text_config(config).get("rope_parameters")
    if not isinstance(rope, dict):
        return config
    theta, scaling = rope_of(text_config(config))
    old = {
        "rope_theta": theta,
        "rope_scaling": scaling,
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "rope_local_base_freq": (rope.get("sliding_attention") or {}).get("rope_theta"),
    }
    return with_text(config, {key: value for key, value in old.items() if value is not None})


def refuse_quoted_numbers(config: Config) -> None:
    """They would reach other layouts' configs as text."""
    for key, value in config.items():
        if isinstance(value, dict) and (key.startswith("rope_") or key == "text_config"):
            refuse_quoted_numbers(value)
        elif isinstance(value, str) and key.endswith(("_eps", "_epsilon", "_theta")):
            raise InputError(f"the config's {key} is the text {value!r}; write it without quotes")
