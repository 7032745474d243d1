"""A family is a table of rows. With a config, the table unfolds into slots with named axes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from reshard.errors import InputError

Config = dict[str, Any]

MAX_SLOTS = 2_000_000


class Axis(NamedTuple):
    """`count` units, such as heads, of `unit` elements each. Layouts cut an axis by its name, between units.

    The names that they cut are heads, kv_heads, ffn, expert_ffn, vocab and stacked_experts.
    """

    name: str
    count: int  # type: ignore[assignment]
    unit: int = 1

    @property
    def size(self) -> int:
        return self.count * self.unit


Axes = tuple[Axis, ...]


class Slot(NamedTuple):
    """One unfused tensor of a model. Matrices are [out, in]."""

    role: str
    param: str = "weight"
    layer: int | None = None
    expert: int | None = None
    stack: str = ""


EMBED, HEAD = Slot("embed"), Slot("head")


class Settings:
    """A config, with the values that transformers assumes where it is silent."""

    def __init__(self, config: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.values = {**defaults, **config}

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if type(value) is str and value.lower() in ("true", "false"):  # Either would count as true.
            raise InputError(f"the config's {key} is the text {value!r}; write it without quotes")
        return default if value is None else value

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """The value of the first of these keys that is set."""
        key = next((key for key in keys if self.get(key) is not None), keys[0])
        value = self.get(key, default)
        if value is None:
            raise InputError(f"the config does not give {key}; --config names another")
        if type(value) is not int or not least <= value < 1 << 40:
            raise InputError(f"the config's {key} is {value!r}, not a whole number of at least {least}")
        return value


# True, false, a config key, or a function of the settings and the layer.
Condition = bool | str | Callable[[Settings, int], bool]


def _holds(condition: Condition, settings: Settings, layer: int | None) -> bool:
    if callable(condition):
        return condition(settings, layer or 0)
    return bool(settings.get(condition)) if isinstance(condition, str) else condition


@dataclass(frozen=True)
class Row:
    """A role, its Hugging Face name without `.weight`, and the keys of its axes in the family's `sizes`.

    `{layer}` and `{expert}` in the name repeat the row. Rows that share a name are fused, in their order.
    """

    role: str
    name: str
    axes: tuple[str, ...]
    bias: Condition = False
    when: Condition = True
    # The name takes no `.weight`.
    bare: bool = False
    # Hugging Face stores it as [in, out].
    transposed: bool = False
    # Fused unit by unit of the first axis, not end to end.
    interleaved: bool = False
    # Whether `--dtype fp8` quantises it, and whether every cast spares it.
    fp8: bool = False
    keep_f32: bool = False
    # The pipeline stage of a row outside the layers.
    stage: Literal["first", "last"] = "last"
    # "encoder" or "decoder", in a model that has both.
    stack: str = ""
    # A checkpoint may lack it.
    optional: bool = False

    @property
    def template(self) -> str:
        return self.name if self.bare else self.name + ".{param}"


@dataclass(frozen=True, eq=False)
class Family:
    """`sizes` gives each axis that the rows name, and `layers` (or `<stack>_layers`) and `experts` to repeat them."""

    name: str
    rows: Sequence[Row]
    sizes: Callable[[Settings], Mapping[str, Axis]]
    # The values of `model_type` besides the name.
    model_types: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The start of the names that a checkpoint of the bare base model lacks.
    prefix: str = "model."
    # Globs of buffers that old checkpoints hold and no loader needs.
    buffers: Sequence[str] = ()
    # Names that some checkpoints store, each a copy of another tensor.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Whether transformers fills the aliases only in a tied model, so that an untied one must store them.
    aliases_need_tying: bool = False
    # Other Hugging Face names that a role may be stored under, without `.weight`.
    other_names: Mapping[str, str] = field(default_factory=dict)
    # Makes the config agree with the stored names, and mean the same to transformers 4 and 5.
    adapt: Callable[[Config, Collection[str]], Config] = lambda config, names: config

    @cached_property
    def _by_role(self) -> dict[tuple[str, str], Row]:
        return {(row.role, row.stack): row for row in self.rows}

    @property
    def embedding(self) -> Row:
        if (EMBED.role, "") not in self._by_role:
            raise InputError(f"the {self.name} family has no row with the role {EMBED.role!r}")
        return self.row(EMBED)

    def row(self, slot: Slot) -> Row:
        return self._by_role[slot.role, slot.stack]

    def name_of(self, slot: Slot) -> str:
        """The Hugging Face name of the tensor that holds a slot."""
        return self.row(slot).template.format(layer=slot.layer, expert=slot.expert, param=slot.param)

    def slots(self, settings: Settings) -> dict[Slot, Axes]:
        sizes = self.sizes(settings)
        if len(self._by_role) < len(self.rows):
            raise InputError(f"two rows of the {self.name} family have the same role")
        for row in self.rows:
            repeats = [
                key for mark, key in (("{layer}", layers_key(row.stack)), ("{expert}", "experts")) if mark in row.name
            ]
            if absent := [key for key in repeats if key not in sizes]:
                raise InputError(f"the sizes of the {self.name} family lack {absent[0]!r}, which repeats {row.name}")
        return dict(slot for row in self.rows for slot in _unfold(row, settings, sizes))


def layers_key(stack: str) -> str:
    return f"{stack}_layers" if stack else "layers"


def _unfold(row: Row, settings: Settings, sizes: Mapping[str, Axis]) -> Iterator[tuple[Slot, Axes]]:
    layers: Sequence[int | None] = range(sizes[layers_key(row.stack)].count) if "{layer}" in row.name else [None]
    experts: Sequence[int | None] = range(sizes["experts"].count) if "{expert}" in row.name else [None]
    if len(layers) * len(experts) > MAX_SLOTS // 10:
        raise InputError(f"the config describes more than {MAX_SLOTS // 10:,} layers or experts in all")
    for layer in layers:
        if _holds(row.when, settings, layer):
            if absent := [key for key in row.axes if key not in sizes]:
                raise InputError(f"the family's sizes lack {absent[0]!r}, an axis of {row.name}")
            axes = tuple(sizes[key] for key in row.axes)
            params = {"weight": axes} | ({"bias": axes[:1]} if _holds(row.bias, settings, layer) else {})
            for expert in experts:
                for param, param_axes in params.items():
                    yield Slot(row.role, param, layer, expert, row.stack), param_axes
