"""Hugging Face names, both ways. Every layout that stores whole models under them goes through here."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from reshard.families.config import with_text
from reshard.families.model import Model
from reshard.families.parts import LAYER
from reshard.families.schema import EMBED, HEAD, Config, Family, Row, Slot
from reshard.layouts.base import Named
from reshard.layouts.derive import read_back, skeleton
from reshard.layouts.rules import Rule, arrange, end_to_end
from reshard.layouts.scales import opaque_quantisation, with_scales
from reshard.layouts.source import Source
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


def from_named(source: Source, stored: Mapping[str, Tensor], config: Config | None = None) -> Model:
    """The model that whole tensors under Hugging Face names make up, of any architecture."""
    config = source.config() if config is None else config
    tensors = source.sift(stored)
    if opaque_quantisation(config):
        return Model(None, config, extras=tensors, findings=source.findings)
    tensors = with_scales(tensors, config)
    model = source.model(config, tensors)
    if (family := model.family) is None:
        return model.but(extras=tensors)
    model = model.but(prefixes=_prefixes(family, tensors))
    tensors = source.discard(
        tensors, lambda name: any(fnmatchcase(name, glob) for glob in family.buffers), "a buffer that loaders rebuild"
    )
    naming = _naming(model, family, tensors)
    names = {
        rule.roles[0]: rule.name.format(param="weight") for rule in hf_rules(model, naming) if "{l" not in rule.name
    }
    embed, head = names[EMBED.role], names[HEAD.role]
    for alias, name in family.aliases.items():
        if copy := tensors.pop(model.as_stored(alias), None):
            name = model.as_stored(name)
            tensors[name] = source.combine(name, [tensors[name], copy]) if name in tensors else copy
    if embed not in tensors and head in tensors and model.settings.get("tie_word_embeddings"):
        tensors[embed] = tensors.pop(head)
    has_head = head in tensors or (_is_language_model(config) and model.settings.get("tie_word_embeddings") is False)
    if not has_head and _is_language_model(config) and not model.settings.get("tie_word_embeddings"):
        model = model.but(config=with_text(model.config, {"tie_word_embeddings": True}))
        source.findings.note("the model stores no head, so its config now says that it is tied")
    outline = skeleton(model, has_head)
    if not has_head and not _is_language_model(config):
        outline = outline.but(tensors={slot: t for slot, t in outline.tensors.items() if slot.role != HEAD.role})
    return read_back(source, outline, lambda slots: {"": to_named(slots, naming)}, {"": tensors})


def _is_language_model(config: Config) -> bool:
    """Whether the architecture has a head over the vocabulary, as a classifier or a bare base model has not."""
    names = config.get("architectures") or ["LM"]
    return any("LM" in str(name) or "Generation" in str(name) for name in names)


def _prefixes(family: Family, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """A checkpoint of the bare base model lacks the family's prefix."""
    bare = family.name_of(EMBED).removeprefix(family.prefix)
    is_bare = family.prefix and bare in tensors and not any(name.startswith(family.prefix) for name in tensors)
    return {family.prefix: ""} if is_bare else {}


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
