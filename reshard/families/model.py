"""A model, apart from any layout."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reshard.errors import InputError
from reshard.families.config import rope_of, text_config
from reshard.families.schema import EMBED, HEAD, Axes, Axis, Config, Family, Settings, Slot
from reshard.storage.base import File
from reshard.tensors.tensor import Tensor

# The rules by which several layouts drop tensors.
OPTIMIZER_STATE, TRAINER_STATE = "optimizer state", "trainer state"
REBUILT_BUFFER = "a buffer that loaders rebuild"
MTP_LAYER = "a multi-token-prediction layer"


@dataclass
class Findings:
    """What the report says besides its figures."""

    dropped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)

    def drop(self, names: Iterable[str], rule: str) -> None:
        self.dropped |= dict.fromkeys(names, rule)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Model:
    """With no family, every tensor is one of the `extras`. A tied model has no head slot."""

    family: Family | None
    config: Config
    tensors: Mapping[Slot, Tensor] = field(default_factory=dict)
    # Tensors that no slot claims, under their Hugging Face names; and those of them that every rank may get.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    replicated: frozenset[str] = frozenset()
    # How the source's names began, where that is not as the family's do.
    prefixes: Mapping[str, str] = field(default_factory=dict)
    # Tensors shaped like the weights, by kind, such as Adam's "exp_avg"; and a trainer's counters and settings.
    companions: Mapping[str, Mapping[Slot, Tensor]] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    side_files: Mapping[str, File | bytes] = field(default_factory=dict)
    # The source's parallel sizes, where it records them.
    parallel: Mapping[str, int] = field(default_factory=dict)
    # Why it cannot be written unless `--dtype` dequantises it, if it cannot.
    needs_dtype: str = ""
    findings: Findings = field(default_factory=Findings)

    def but(self, **changes: Any) -> "Model":
        changed = replace(self, **changes)
        if changed.family is self.family and changed.config is self.config and "axes" in vars(self):
            vars(changed)["axes"] = self.axes
        return changed

    def need_family(self, why: str) -> Family:
        if self.family is None:
            model_type = text_config(self.config).get("model_type")
            cause = f"the model type {model_type!r} is not a known family" if model_type else "there is no config"
            way_out = "--family NAME treats it as a known one" if model_type else "give one with --config"
            raise InputError(f"{why} needs the model's axes, and {cause}; {way_out} (docs/families.md adds one)")
        return self.family

    def need_family_among(self, names: Sequence[str], why: str) -> Family:
        if (family := self.need_family(why)).name not in names:
            raise InputError(f"{why} holds {', '.join(names)}, and not {family.name}")
        return family

    @cached_property
    def settings(self) -> Settings:
        # The head belongs to a wrapper, so the wrapper's word on tying comes first.
        outer = {key: self.config[key] for key in ["tie_word_embeddings"] if self.config.get(key) is not None}
        return Settings(text_config(self.config) | outer, self.family.defaults if self.family else {})

    @cached_property
    def sizes(self) -> Mapping[str, Axis]:
        return self.family.sizes(self.settings) if self.family else {}

    @cached_property
    def axes(self) -> dict[Slot, Axes]:
        """The axes of every slot that the config allows, the head included."""
        return self.family.slots(self.settings) if self.family else {}

    @cached_property
    def rope_scaling(self) -> Config:
        """The text model's, with its kind under `rope_type`; empty for none."""
        scaling = dict(rope_of(text_config(self.config))[1] or {})
        kind = scaling.setdefault("rope_type", scaling.pop("type", "default"))
        return {} if kind == "default" else scaling

    @property
    def tied(self) -> bool:
        return HEAD not in self.tensors and bool(self.settings.get("tie_word_embeddings"))

    def with_head(self) -> "Model":
        """With a head slot, for layouts that always store one."""
        if HEAD not in self.tensors and not self.tied:
            raise InputError("the model has no language-model head, and the target layout needs one")
        return self if HEAD in self.tensors else self.but(tensors={**self.tensors, HEAD: self.tensors[EMBED]})

    def without_companions(self, rule: str = OPTIMIZER_STATE) -> "Model":
        for kind, tensors in self.companions.items():
            self.findings.drop((f"{kind}.{self.name_of(slot)}" for slot in tensors), rule)
        return self.but(companions={})

    def as_stored(self, name: str) -> str:
        """One of the family's names, begun as the source began it."""
        for ours, theirs in self.prefixes.items():
            if name.startswith(ours):
                return theirs + name[len(ours) :]
        return name

    def name_of(self, slot: Slot) -> str:
        assert self.family is not None
        return self.as_stored(self.family.name_of(slot))

    def every_tensor(self) -> list[Tensor]:
        return [*self.tensors.values(), *self.extras.values()]
