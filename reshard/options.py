"""A job's options. These models are the one definition of the flags, the job file's keys and the API's keywords."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from reshard.errors import InputError, suggestion
from reshard.storage.location import refuse_secrets
from reshard.tensors.dtypes import parse_dtype
from reshard.units import GIB, parse_duration, parse_size

M = TypeVar("M", bound=BaseModel)

PathLike = str | os.PathLike[str]
MAX_RANKS = 4096


def _from_text(parse: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _dtype_name(text: str) -> str | None:
    if text.lower() == "keep":
        return None
    try:
        return {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F8_E4M3": "fp8"}[parse_dtype(text).name]
    except InputError as error:
        raise ValueError(error) from None


def _ray_mode(value: Any) -> Any:
    if value is False:  # YAML reads a bare `off` so.
        return "off"
    if not isinstance(value, str) or ":" in value:
        return value
    if value.lower() not in ("auto", "off", "local"):
        raise ValueError(f"expected auto, off, local or a cluster's host:port, not {value!r}")
    return value.lower()


def _dashboard(value: Any) -> Any:
    if not value:
        raise ValueError("give the URL of the cluster's dashboard, such as http://head:8265")
    return value


def _pairs(value: Any) -> Any:
    """`KEY=VALUE` texts, as flags give them, to a mapping."""
    if not isinstance(value, str | list | tuple):
        return value
    pairs = [str(item).partition("=") for item in ([value] if isinstance(value, str) else value)]
    if not all(key and sign for key, sign, _ in pairs):
        raise ValueError("expected KEY=VALUE")
    return {key: text for key, _, text in pairs}


def _flags(value: Any) -> Any:
    pairs = _pairs(value)
    if not isinstance(pairs, Mapping):
        return pairs
    refuse_secrets({str(key): item for key, item in pairs.items()})
    return {key: {"true": True, "false": False}.get(str(item).lower(), item) for key, item in pairs.items()}


def _path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | None):
        raise ValueError("expected a path or a URL")
    return None if value is None else os.fspath(value)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Path = Annotated[Any, BeforeValidator(_path), Field(json_schema_extra={"type": "string"})]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1, le=MAX_RANKS)]
# Both are numbers once checked.
Size = Annotated[int | str, BeforeValidator(lambda value: parse_size(str(value)))]
Duration = Annotated[
    float | str, BeforeValidator(lambda value: value if type(value) is float else parse_duration(str(value)))
]
Globs = Annotated[list[str], _from_text(lambda text: [text])]
StorageOptions = Annotated[dict[str, str | bool | int | float], BeforeValidator(_flags)]


def _option(default: Any, metavar: str | None, description: str) -> Any:
    return Field(default=default, description=description, title=metavar)


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
        alias_generator=lambda name: name.removesuffix("_"),
    )


class Reading(Strict):
    """How to read the source."""

    from_: str | None = _option(None, "LAYOUT", "The source's layout. Default: detected.")
    config: Path = _option(None, "PATH", "The model's config.json or its folder, or the trainer's own config.")
    family: str | None = _option(None, "NAME", "Treat the source as this family. Default: from model_type.")
    select: str | None = _option(None, "PREFIX", "Take only the tensors under this prefix, and strip it.")
    drop: Globs = _option([], "GLOB", "Leave these tensors out.")
    rename: Annotated[dict[str, str], BeforeValidator(_pairs)] = _option({}, "OLD=NEW", "Change a name prefix.")
    replicate: Globs = _option([], "GLOB", "Copy these tensors, which the family does not know, to every rank.")
    include: Globs = _option([], "GLOB", "Let these side files travel too.")
    trust_first_copy: Globs = _option([], "GLOB", "Take the first copy of these tensors, and compare no others.")
    adapter: Path = _option(None, "PATH", "Merge this LoRA adapter.")
    lora_alpha: float | None = _option(None, "N", "The adapter's alpha, where no adapter config gives it.")
    src_option: StorageOptions = _option({}, "K=V", "A storage option of the source, such as profile or anon.")


class Shaping(Strict):
    """What to make of the model."""

    to: str | None = _option(
        None, "LAYOUT", "The target layout. Default: ranks if a parallel size is above 1, else hf."
    )
    tp: Count = _option(1, "N", "Tensor-parallel size.")
    pp: Count = _option(1, "N", "Pipeline-parallel size.")
    ep: Count = _option(1, "N", "Expert-parallel size. It divides --tp.")
    dtype: Annotated[str | None, _from_text(_dtype_name)] = _option(
        None, "D", "bf16, fp16, fp32 or fp8. Default: keep."
    )
    set: Annotated[dict[str, str | bool | int | float], BeforeValidator(_pairs)] = _option(
        {}, "KEY=VALUE", "An option of the target layout."
    )
    resize: Annotated[dict[str, Annotated[int | str, Field(union_mode="left_to_right")]], BeforeValidator(_pairs)] = (
        _option({}, "KEY=N", "A new size, by its config key.")
    )
    random_seed: Annotated[int, Field(ge=0, lt=1 << 63)] = _option(0, "N", "The seed of noise and random routers.")
    max_shard_size: Size = _option(
        5 * 10**9, "SIZE", "The largest file, where the layout lets us choose. Default: 5GB."
    )


class Storing(Strict):
    """How to treat the destination."""

    dst_option: StorageOptions = _option({}, "K=V", "A storage option of the destination, such as endpoint_url.")
    overwrite: bool = _option(False, None, "Replace another checkpoint or unfinished job at the destination.")


class Computing(Strict):
    """What one process may use."""

    workers: Count | None = _option(None, "N", "Actors or threads. Default: fits the machine or cluster.")
    memory: Size = _option(2 * GIB, "SIZE", "The buffer budget of each process that moves data. Default: up to 2GiB.")
    device: Annotated[Literal["auto", "cpu", "cuda"], _from_text(str.lower)] = _option(
        "auto", "D", "Where computations run: auto, cpu or cuda."
    )


class Running(Computing):
    """Where the job runs. None of this changes the output."""

    ray: Annotated[str, BeforeValidator(_ray_mode)] = _option(
        "auto", "MODE", "auto, off (threads), local (an embedded Ray) or a cluster's address."
    )
    dry_run: bool = _option(False, None, "Print the plan and write nothing.")


class Options(Running, Storing, Shaping, Reading):
    """Everything that `convert` takes."""


class Loading(Computing, Shaping, Reading):
    """Everything that `load` takes."""

    rank: int | None = _option(None, "N", "pp_rank * tp + tp_rank. Needed where there are several.")


class Retention(Strict):
    """What an export keeps and expects."""

    keep: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)] | None = _option(
        None, "N", "Keep this many exports, counting down from LATEST. Default: all."
    )
    max_age: Duration | None = _option(None, "AGE", "Exit 3 if the newest complete step is older, such as 36h.")


class ExportOptions(Retention, Options):
    """Everything that `export` takes."""


class Overrides(Running):
    """What `run` takes besides the job file."""

    overwrite: bool = Storing.model_fields["overwrite"]  # type: ignore[assignment]


class Submitting(Strict):
    """What `submit` takes besides the command."""

    address: Annotated[str, BeforeValidator(_dashboard)] = _option(
        ..., "URL", "The cluster's dashboard, such as http://head:8265. Default: RAY_API_SERVER_ADDRESS."
    )
    no_wait: bool = _option(False, None, "Return once the job is submitted.")
    install: bool = _option(
        False, None, "Have pip install reshard's dependencies, but for Ray and torch, on the cluster."
    )


class Checking(Strict):
    """What `verify` and `clean` take."""

    dst_option: StorageOptions = _option({}, "K=V", "A storage option of the folder, such as endpoint_url.")
    workers: Count | None = _option(None, "N", "Threads. Default: fits the machine.")


class Comparing(Strict):
    """What `diff` takes."""

    config: Path = _option(None, "PATH", "The model's config, used for both sides.")
    family: str | None = _option(None, "NAME", "Treat both sides as this family.")
    src_option: StorageOptions = _option({}, "K=V", "A storage option of A.")
    dst_option: StorageOptions = _option({}, "K=V", "A storage option of B.")
    workers: Count | None = _option(None, "N", "Threads. Default: fits the machine.")


def keys_of(model: type[BaseModel]) -> list[str]:
    return [name.removesuffix("_") for name in model.model_fields]


def validated(model: type[M], values: Mapping[str, Any]) -> M:
    """Options from keywords or flags, with each fault named by its flag. None stands for the default."""
    known = {*model.model_fields, *keys_of(model)}
    try:
        return model.model_validate({k: v for k, v in values.items() if v is not None or k not in known})
    except ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors():
            key = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                faults[key] = f"unknown option {key!r}{suggestion(key, keys_of(model))}"
            else:
                flag = key.removesuffix("_").replace("_", "-")
                faults.setdefault(key, f"--{flag}: {fault['msg'].removeprefix('Value error, ')}")
        raise InputError("\n".join(faults.values())) from None
