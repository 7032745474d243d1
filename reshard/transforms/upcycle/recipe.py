"""mergekit-moe's YAML config."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from reshard.errors import InputError, suggestion
from reshard.options import Reading, Strict
from reshard.tensors.dtypes import FLOATS, parse_dtype

GateMode = Literal["random", "uniform_random", "cheap_embed", "hidden", "hidden_last", "hidden_avg"]


class Reference(Reading):
    """A model, with any option about how to read it."""

    model: Annotated[str, Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _spelt_out(cls, value: Any) -> Any:
        """mergekit writes `MODEL+LORA`, or `{model: M, lora: L}` where each may be `{path: P, revision: R}`."""
        if isinstance(value, str):
            return {"model": value}
        if not isinstance(value, dict):
            raise ValueError("expected a path, a URL or a hub id")
        value = {"adapter" if key == "lora" else key: item for key, item in value.items()}
        for key in ("model", "adapter"):
            if isinstance(path := value.get(key), dict) and "path" in path and path.keys() <= {"path", "revision"}:
                value[key] = f"{path['path']}@{path['revision']}" if path.get("revision") else path["path"]
        return value


def _gate_mode(value: Any) -> Any:
    if (value := str(value).lower()) not in get_args(GateMode):
        raise ValueError(f"unknown gate mode {value!r}{suggestion(value, get_args(GateMode))}")
    return value


def _dtype(value: Any) -> Any:
    try:
        if value is None or parse_dtype(str(value)) in FLOATS:
            return value
    except InputError:
        pass
    raise ValueError(f"{value!r} is not bfloat16, float16 or float32")


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Prompts = Annotated[list[str], BeforeValidator(lambda value: [] if value is None else value)]
Factor = Annotated[float, BeforeValidator(_no_flag), Field(allow_inf_nan=False)]


class Expert(Strict):
    source_model: Reference
    positive_prompts: Prompts = Field(default_factory=list)
    negative_prompts: Prompts = Field(default_factory=list)
    noise_scale: Factor | None = None
    residual_scale: Factor | None = None


class Recipe(Strict):
    base_model: Reference
    experts: Annotated[list[Expert], Field(min_length=1)]
    gate_mode: Annotated[GateMode, BeforeValidator(_gate_mode)] = "hidden"
    dtype: Annotated[str | None, BeforeValidator(_dtype)] = None
    experts_per_token: Annotated[int, BeforeValidator(_no_flag), Field(ge=1)] = 2
    shared_experts: Annotated[list[Expert], BeforeValidator(lambda value: value or []), Field(max_length=1)] = Field(
        default_factory=list
    )
    architecture: str | None = None

    @property
    def prompted(self) -> bool:
        return self.gate_mode not in ("random", "uniform_random")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.experts_per_token > len(self.experts):
            raise ValueError(
                f"experts_per_token is {self.experts_per_token}, more than the {len(self.experts)} listed under experts"
            )
        if not self.prompted:
            return self
        if silent := [f"experts[{n}]" for n, expert in enumerate(self.experts) if not expert.positive_prompts]:
            raise ValueError(
                f"gate_mode {self.gate_mode} needs positive_prompts for {', '.join(silent)}; "
                "give some, or choose gate_mode: random"
            )
        prompts = {(tuple(expert.positive_prompts), tuple(expert.negative_prompts)) for expert in self.experts}
        if len(prompts) == 1 < len(self.experts):
            raise ValueError("all experts have the same prompts, so no router could tell them apart; vary the prompts")
        return self
