"""Merging an adapter into tensors under Hugging Face names, of any architecture. Nothing is computed yet."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from reshard.containers.fetch import materialise
from reshard.errors import InputError, listed
from reshard.families.config import with_text
from reshard.families.model import Model
from reshard.families.schema import EMBED
from reshard.layouts.base import Named
from reshard.layouts.lora.adapter import Adapter
from reshard.layouts.scales import opaque_quantisation
from reshard.layouts.source import Source
from reshard.layouts.surgery import renamed
from reshard.layouts.tying import look_equal, may_be_tied, with_tying
from reshard.layouts.wrappers import ends_of
from reshard.tensors.dtypes import BF16, F32, FLOATS
from reshard.tensors.fp8 import dequantise
from reshard.tensors.lora import Adapted, Lengths, Update
from reshard.tensors.ops import full
from reshard.tensors.quantised import is_scaled
from reshard.tensors.tensor import Tensor

# Modules that only hold the model. transformers nests them differently on disk, in memory and from version to version.
_CONTAINERS = frozenset({"model", "language_model", "text_model", "vision_model", "transformer", "gpt_neox"})


def _essence(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _CONTAINERS)


class _Names:
    """Finds the stored tensor that a name in memory means."""

    def __init__(self, source: Source, model: Model, stored: Iterable[str]) -> None:
        self.source, self.known = source, {name: name for name in stored}
        if family := model.family:
            others = {model.as_stored(alias): model.as_stored(name) for alias, name in family.aliases.items()}
            for slot in (slot for slot in model.axes if slot.role in family.other_names):
                other = family.other_names[slot.role].format(layer=slot.layer, expert=slot.expert)
                other, usual = model.as_stored(f"{other}.{slot.param}"), model.name_of(slot)
                others |= {other: usual, usual: other}
            self.known = {other: name for other, name in others.items() if name in self.known} | self.known
        self.by_essence: dict[tuple[str, ...], set[str]] = {}
        for name, meant in self.known.items():
            self.by_essence.setdefault(_essence(name), set()).add(meant)

    def find(self, name: str) -> str | None:
        if found := self._find(name):
            return found
        if change := renamed(name, self.source.options.rename):
            self.source.matched.add(("--rename", change[0]))
        return change and self._find(change[1])

    def _find(self, name: str) -> str | None:
        alike = self.by_essence.get(_essence(name), ())
        return self.known.get(name) or (next(iter(alike)) if len(alike) == 1 else None)


@dataclass
class _Change:
    updates: list[Update] = field(default_factory=list)
    lengths: Lengths | None = None


class _Merge:
    def __init__(self, source: Source, model: Model, tensors: Named, adapter: Adapter) -> None:
        self.source, self.model, self.adapter, self.tensors = source, model, adapter, dict(tensors)
        self.stored = set(tensors)
        self.embed, self.head = ends_of(model, tensors)
        self.tied = self.embed in tensors and may_be_tied(model)
        if self.tied:
            self.tensors.setdefault(self.head, tensors[self.embed])
        # FP8 weights take the type of the model's plain ones, until `--dtype` gives another.
        plain = tensors[self.embed].dtype if self.embed in tensors and tensors[self.embed].dtype in FLOATS else BF16
        self.dtypes = {name: plain if is_scaled(tensor) else tensor.dtype for name, tensor in self.tensors.items()}
        self.names = _Names(source, model, self.tensors)
        rows = model.family.rows if model.family else ()
        roles = {row.role for row in rows if row.transposed}
        self.transposed = {model.name_of(slot) for slot in model.axes if slot.role in roles}
        self.changes: dict[str, _Change] = {}
        self.unused: list[str] = []
        self.misfits: list[str] = []

    def result(self) -> tuple[Model, Named]:
        replaced = self._replace()
        if self.tied:
            self._settle_tying(replaced)
        for module, parts in self.adapter.modules.items():
            self._add(module, parts)
        self._refuse_faults()
        self.model.findings.drop(
            (f"{name} of the base" for name in replaced if name in self.stored), "replaced by the adapter"
        )
        self._settle_vocabulary(replaced)
        return self.model, self.tensors | {name: self._changed(name, change) for name, change in self.changes.items()}

    def _replace(self) -> list[str]:
        replaced, grown = [], (self.embed, self.head, self.head.removesuffix("weight") + "bias")
        for key, tensor in self.adapter.replacements.items():
            if (name := self.names.find(key)) is None:
                self.unused.append(key)
            elif tensor.shape[name in grown :] != (shape := self.tensors[name].shape)[name in grown :]:
                self.misfits.append(f"{key} is {list(tensor.shape)}, and the base's is {list(shape)}")
            else:
                self.tensors[name] = self.source.combine(name, [self.tensors[name]] * (name in replaced) + [tensor])
                replaced.append(name)
                if tensor.dtype != self.dtypes[name] and {tensor.dtype, self.dtypes[name]} <= FLOATS:
                    self.changes[name] = _Change()
        return replaced

    def _settle_tying(self, replaced: list[str]) -> None:
        """A trained copy of either end unties them. Otherwise they stay one tensor, which takes the updates of both."""
        ends = (self.embed, self.head)
        copied = any(self.names.find(key) in ends for key in self.adapter.copies)
        given = list(dict.fromkeys(self.tensors[name] for name in [name for name in ends if name in replaced] or ends))
        self.tied = (self.adapter.settings.ensure_weight_tying or not copied) and look_equal(given[0], given[-1])
        if not self.tied:
            self.model.findings.note("the adapter makes the head differ from the embedding, so the config is untied")
            self.model = self.model.but(config=with_tying(self.model.config, False))
            return
        self.tensors[self.embed] = self.source.combine(self.embed, given)
        del self.tensors[self.head]
        if self.head in self.changes:
            self.changes[self.embed] = self.changes.pop(self.head)

    def _add(self, module: str, parts: Named) -> None:
        if (name := self.names.find(f"{module}.weight")) is None:
            self.unused += [f"{module}.{part}" for part in parts]
            return
        is_table = "lora_embedding_A" in parts
        a, b = (parts[f"lora_{'embedding_' * is_table}{x}"] for x in "AB")
        stored_in_out = name in self.transposed if self.model.family else self.adapter.settings.fan_in_fan_out
        flipped = is_table or (stored_in_out and name != self.head)
        target = self.embed if self.tied and name == self.head else name
        weight = self.tensors[target].transposed() if flipped else self.tensors[target]
        rank = a.shape[0] if a.ndim == weight.ndim == 2 else 0
        fitting = dict.fromkeys(parts, weight.shape[:1]) | {
            part: (rank, *weight.shape[1:]) if tensor is a else (*weight.shape[:1], rank)
            for part, tensor in parts.items()
            if tensor is a or tensor is b
        }
        wrong = [p for p, tensor in parts.items() if tensor.shape != fitting[p] or tensor.dtype not in FLOATS]
        if wrong or not rank or self.dtypes[target] not in FLOATS:
            found = " and ".join(f"{part} {parts[part]!r}" for part in wrong or parts)
            self.misfits.append(f"{module} has {found}, and the base's weight is {self.tensors[target]!r}")
            return
        scale = self.adapter.settings.scale(module, rank)
        if bias := parts.get("lora_B.bias"):
            self._add_bias(
                module, name.removesuffix("weight") + "bias", Update(bias.unsqueeze(1), full(1, F32, (1, 1)), scale)
            )
        update = Update(a.transposed(), b.transposed(), scale) if flipped else Update(b, a, scale)
        wanted = parts.get("lora_magnitude_vector")
        self._update(target, update, Lengths(wanted, int(flipped)) if wanted else None)

    def _add_bias(self, module: str, name: str, update: Update) -> None:
        if name in self.tensors:
            self._update(name, update, None)
        else:
            self.unused.append(f"{module}.lora_B.bias")

    def _update(self, name: str, update: Update, lengths: Lengths | None) -> None:
        change = self.changes.setdefault(name, _Change())
        shared = self.tied and name == self.embed
        if change.updates and shared and self.adapter.settings.ensure_weight_tying:
            return  # The head's factors are the embedding's, transposed: one update, saved twice.
        if change.updates and (not shared or lengths or change.lengths):
            raise InputError(f"two of the adapter's modules change {name}, and they cannot be merged into one tensor")
        if shared and not self.adapter.settings.ensure_weight_tying:
            self.model.findings.note(
                "the head is tied to the embedding, so an update to either changes both, as in peft"
            )
        change.updates.append(update)
        change.lengths = lengths

    def _refuse_faults(self) -> None:
        faults = []
        if self.unused:
            faults.append(f"The base has no tensor for these; --drop GLOB leaves them out:{listed(self.unused)}")
        if self.misfits:
            faults.append(f"These have shapes or types that do not fit:{listed(self.misfits)}")
        if faults:
            raise InputError("\n".join([f"the adapter does not fit the base model at {self.source.folder}.", *faults]))

    def _settle_vocabulary(self, replaced: list[str]) -> None:
        """A family's config must give the embedding's rows. Another's may differ from them, unless they are new."""
        if not (embed := self.tensors.get(self.embed)) or not (
            self.model.family or {self.embed, self.head} & {*replaced}
        ):
            return
        if (head := self.tensors.get(self.head)) and replaced and head.shape[:1] != embed.shape[:1]:
            raise InputError(
                f"the adapter leaves {self.embed} with {embed.shape[0]} rows, and {self.head} with {head.shape[0]}"
            )
        old = self.model.axes[EMBED][0].size if EMBED in self.model.axes else self.model.settings.get("vocab_size")
        if old not in (None, rows := embed.shape[0]):
            self.model.findings.note(f"the adapter changes the vocabulary from {old} to {rows} entries")
            self.model = self.model.but(config=with_text(self.model.config, {"vocab_size": rows}))

    def _changed(self, name: str, change: _Change) -> Tensor:
        base = self.tensors[name]
        base = dequantise(name, base, F32) if is_scaled(base) else base
        if is_bias := bool(base.ndim == 1 and change.updates):
            base = base.unsqueeze(1)
        tensor = Tensor.of(Adapted(name, base, self.dtypes[name], change.updates, change.lengths))
        return tensor.select(1, 0) if is_bias else tensor


def _is_untrained(adapter: Adapter) -> bool:
    """peft starts one factor of each pair at zero. In a trained adapter, the first that is read settles it."""
    starts = ("lora_B", "lora_embedding_A")
    return not any(materialise(parts[p]).any() for parts in adapter.modules.values() for p in starts if p in parts)


def merge(source: Source, model: Model, tensors: Named, adapter: Adapter) -> tuple[Model, Named]:
    """The merged tensors, and `model` with a config that is true of them."""
    if method := opaque_quantisation(model.config):
        raise InputError(
            f"the base model at {source.folder} is quantised with {method}, which an adapter cannot be merged into; "
            "give the unquantised base as SRC, and the adapter with --adapter"
        )
    if any(map(is_scaled, tensors.values())):
        model = model.but(needs_dtype="an adapter cannot be merged into FP8 codes; --dtype bf16 dequantises the base")
    model, tensors = _Merge(source, model, tensors, adapter).result()
    count = len(adapter.modules)
    model.findings.note(f"merged a LoRA adapter into {count} module{'s' * (count != 1)}")
    if adapter.settings.r is None:
        model.findings.note("no adapter config was found, so each update is scaled by alpha / r, as without rsLoRA")
    if _is_untrained(adapter):
        model.findings.note("the adapter is untrained: each of its low-rank updates is zero")
    return model, tensors
