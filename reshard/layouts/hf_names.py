"""Hugging Face names, both ways. Every layout that stores whole models under them goes through here."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reshard.errors import InputError
from reshard.families.model import OPTIMIZER_STATE, REBUILT_BUFFER, Model
from reshard.families.parts import LAYER
from reshard.families.schema import HEAD, Family, Row, Slot
from reshard.layouts.base import Named, Target
from reshard.layouts.derive import read_whole, skeleton
from reshard.layouts.lora.adapter import Adapter, embedded_adapter
from reshard.layouts.lora.merge import merge
from reshard.layouts.rules import Rule, arrange, end_to_end
from reshard.layouts.scales import opaque_quantisation, with_scales
from reshard.layouts.source import Source
from reshard.layouts.tying import is_language_model, with_no_head_stored
from reshard.layouts.wrappers import ends_of, find_prefixes, is_around, is_wrapper, ways_in
from reshard.tensors.tensor import Tensor, interleave

FUSED_EXPERTS = (
    Rule(LAYER + "mlp.experts.gate_up_proj", ("expert.gate", "expert.up")),
    Rule(LAYER + "mlp.experts.down_proj", "expert.down"),
)


class Naming(NamedTuple):
    """The ways in which checkpoints of one family differ in their names."""

    # Tensors fused end to end are held as `<name>.q`, `<name>.k` and so on.
    segments: bool = False
    # All of a layer's experts are in two tensors.
    fused_experts: bool = False
    # The roles that go by the family's other name for them.
    renamed: frozenset[str] = frozenset()


def _unit_by_unit(model: Model, slots: Sequence[Slot], parts: Sequence[Tensor]) -> Tensor:
    return interleave(parts, parts[0].shape[0] // model.axes[slots[0]][0].unit)


def hf_rules(model: Model, naming: Naming = Naming()) -> list[Rule]:  # noqa: B008
    if model.family is None:
        return []
    fused: dict[str, list[Row]] = {}
    for row in model.family.rows:
        template = model.family.other_names[row.role] + ".{param}" if row.role in naming.renamed else row.template
        fused.setdefault(model.as_stored(template), []).append(row)
    rules = [Rule(model.as_stored(rule.name), rule.roles) for rule in FUSED_EXPERTS if naming.fused_experts]
    for name, rows in fused.items():
        first, roles = rows[0], [row.role for row in rows]
        apart = naming.segments and len(rows) > 1 and not first.interleaved
        groups = {f"{name}.{role.rpartition('.')[2]}": [role] for role in roles} if apart else {name: roles}
        join = _unit_by_unit if first.interleaved else end_to_end
        rules += [Rule(key, group, join, first.transposed, stack=first.stack) for key, group in groups.items()]
    return rules


def to_named(model: Model, naming: Naming = Naming()) -> Named:  # noqa: B008
    """The whole model under its Hugging Face names. Quantised tensors still carry their scales."""
    return arrange(model, hf_rules(model, naming), model.tensors) | dict(model.extras)


def with_aliases(model: Model, named: Named) -> Named:
    """With the copies that transformers would otherwise leave at random values."""
    if not (model.family and model.family.aliases_need_tying) or model.settings.get("tie_word_embeddings"):
        return named
    return named | {
        model.as_stored(alias): named[model.as_stored(name)] for alias, name in model.family.aliases.items()
    }


def from_named(source: Source, stored: Mapping[str, Tensor]) -> Model:
    """The model that whole tensors under Hugging Face names make up, of any architecture.

    A LoRA adapter among them is merged.
    """
    config = source.config()
    tensors = source.sift(stored)
    is_opaque = opaque_quantisation(config)
    model = Model(None, config, findings=source.findings) if is_opaque else source.model(config, tensors)
    adapter, tensors = embedded_adapter(source, model, tensors)
    if not is_opaque:
        tensors = with_scales(tensors, config)
    if model.family:
        model, tensors = _located(source, model, tensors)
    return _filled(source, *(merge(source, model, tensors, adapter) if adapter else (model, tensors)))


def with_adapter(source: Source, model: Model, adapter: Adapter) -> Model:
    """A model from any layout, with an adapter merged."""
    model = model.without_companions(f"{OPTIMIZER_STATE} of the base model")
    return _filled(source, *merge(source, model, to_named(model), adapter))


def _located(source: Source, model: Model, tensors: Named) -> tuple[Model, Named]:
    """The model with its prefixes and tying settled, and the tensors without old buffers and second names."""
    family = model.family
    assert family is not None
    if (prefixes := find_prefixes(model, tensors)) is None and not source.options.family:
        source.findings.note(f"found no single {family.name} model inside the wrapper, so it counts as unknown")
        return Model(None, model.config, findings=source.findings), tensors
    model = model.but(prefixes=prefixes or {})
    buffers = re.compile("|".join(map(fnmatch.translate, [*family.buffers, "*.position_ids"])))
    tensors = source.discard(tensors, lambda name: buffers.match(name) and not is_around(model, name), REBUILT_BUFFER)
    for alias, name in family.aliases.items():
        if copy := tensors.pop(model.as_stored(alias), None):
            name = model.as_stored(name)
            tensors[name] = source.combine(name, [tensors[name], copy]) if name in tensors else copy
    embed, head = ends_of(model, tensors)
    if embed not in tensors and (flags := ways_in(family, tensors)):
        raise InputError(
            f"{source.folder} has no {embed}, and holds the model under another name; add {' or '.join(flags)}"
        )
    if embed not in tensors and head in tensors and model.settings.get("tie_word_embeddings"):
        tensors[embed] = tensors.pop(head)
    return model if head in tensors or not head else with_no_head_stored(model), tensors


def _filled(source: Source, model: Model, tensors: Named) -> Model:
    if (family := model.family) is None:
        return model.but(extras=tensors)
    model = model.but(extras={})
    naming, is_stored = _naming(model, family, tensors), ends_of(model, tensors)[1] in tensors
    if is_stored or is_language_model(model.config):
        outline = skeleton(model, is_stored or not model.settings.get("tie_word_embeddings"))
    else:
        outline = skeleton(model, False)
        outline = outline.but(tensors={slot: t for slot, t in outline.tensors.items() if slot.role != HEAD.role})
    model = read_whole(source, outline, lambda slots: to_named(slots, naming), tensors)
    around = {name for name in model.extras if is_around(model, name)}
    if is_wrapper(model.config) and not around:
        model.findings.note("only the text model is left, but the config is the wrapper's; --config gives another")
    return model.but(replicated=model.replicated | around)


def _naming(model: Model, family: Family, tensors: Mapping[str, Tensor]) -> Naming:
    """The variant that the names show. Each is tried on the first slot that it would rename."""
    first = {slot.role: slot for slot in reversed(model.axes)}

    def is_stored(template: str, role: str) -> bool:
        slot = first.get(role)
        return slot is not None and template.format(layer=slot.layer, expert=slot.expert, param=slot.param) in tensors

    segments = {(rule.name, rule.roles[0]) for rule in hf_rules(model, Naming(segments=True))}
    segments -= {(rule.name, role) for rule in hf_rules(model) for role in rule.roles}
    return Naming(
        segments=any(is_stored(*segment) for segment in segments),
        fused_experts=is_stored(model.as_stored(FUSED_EXPERTS[1].name), "expert.down"),
        renamed=frozenset(
            role for role, name in family.other_names.items() if is_stored(model.as_stored(name) + ".{param}", role)
        ),
    )


def chosen_naming(model: Model, target: Target) -> Naming:
    """`--set experts=fused` gives the names that transformers 5 has in memory."""
    fused = target.choice("experts", "separate", "fused") == "fused"
    renamed = frozenset({"router"} & set(model.family.other_names)) if fused and model.family else frozenset()
    return Naming(fused_experts=fused, renamed=renamed)
