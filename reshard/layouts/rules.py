"""Naming, fusing and stacking slots. A layout's table of rules is written once, in the writing direction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.families.schema import Slot
from reshard.layouts.base import Named
from reshard.tensors.tensor import Tensor, concat, stack

# Makes one stored tensor of a rank's parts of some slots, given in the order of the rule's roles.
Join = Callable[[Model, Sequence[Slot], Sequence[Tensor]], Tensor]


def end_to_end(model: Model, slots: Sequence[Slot], parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else concat(parts)


@dataclass(frozen=True)
class Rule:
    """The name under which some roles are stored, joined.

    The name may hold `{param}` ("weight" or "bias"), `{layer}`, `{expert}` and `{stack}`. Without `{param}` the rule
    is for `param` alone. Without `{expert}` or `{layer}`, experts and then layers are stacked on new leading axes.
    """

    name: str
    roles: str | Sequence[str]
    join: Join = end_to_end
    transposed: bool = False
    param: str = "weight"
    # The only stack that the rule is for.
    stack: str | None = None


# For each stored name its rule and its groups of slots to join: one group, or one per stacked layer and expert.
Members = dict[str, tuple[Rule, list[list[Slot]]]]


def members(model: Model, rules: Iterable[Rule], slots: Iterable[Slot]) -> Members:
    """Of several rules for a role, the first that fits is taken. A slot with none is refused."""
    by_role: dict[str, list[tuple[Rule, Sequence[str]]]] = {}
    for rule in rules:
        roles = [rule.roles] if isinstance(rule.roles, str) else rule.roles
        for role in roles:
            by_role.setdefault(role, []).append((rule, roles))
    present = dict.fromkeys(slots)
    chosen: dict[tuple[str, str, str], tuple[Rule, Sequence[str]] | None] = {}
    found: Members = {}
    homeless = []
    for slot in present:
        role, param, layer, expert, which = slot
        if (role, param, which) not in chosen:
            fits = (
                (rule, roles)
                for rule, roles in by_role.get(role, ())
                if rule.stack in (None, which) and ("{param}" in rule.name or rule.param == param)
            )
            chosen[role, param, which] = next(fits, None)
        if (choice := chosen[role, param, which]) is None:
            homeless.append(slot)
            continue
        rule, roles = choice
        group = [slot] if len(roles) == 1 else [slot._replace(role=other) for other in roles]
        if len(group) > 1 and not all(member in present for member in group):
            homeless.append(slot)
        elif role == roles[0]:
            name = rule.name.format(param=param, layer=layer, expert=expert, stack=which)
            found.setdefault(name, (rule, []))[1].append(group)
    if homeless:
        raise InputError(f"the layout has no place for these tensors:{listed(map(model.name_of, homeless))}")
    return found


def arrange(model: Model, rules: Iterable[Rule], parts: Mapping[Slot, Tensor]) -> Named:
    """One rank's stored tensors, from its parts of the slots."""
    return arranged(model, members(model, rules, parts), parts)


def arranged(model: Model, found: Members, parts: Mapping[Slot, Tensor]) -> Named:
    return {name: _stacked(model, rule, groups, parts) for name, (rule, groups) in found.items()}


def _stacked(model: Model, rule: Rule, groups: list[list[Slot]], parts: Mapping[Slot, Tensor]) -> Tensor:
    def joined(group: list[Slot]) -> Tensor:
        tensor = rule.join(model, group, [parts[slot] for slot in group])
        return tensor.transposed() if rule.transposed else tensor

    over_experts = groups[0][0].expert is not None and "{expert}" not in rule.name
    over_layers = groups[0][0].layer is not None and "{layer}" not in rule.name
    if not (over_experts or over_layers):
        assert len(groups) == 1, f"{rule.name} names several tensors alike"
        return joined(groups[0])
    by_layer: dict[int, list[Tensor]] = {}
    for group in sorted(groups, key=lambda group: (group[0].layer or 0, group[0].expert or 0)):
        by_layer.setdefault(group[0].layer or 0, []).append(joined(group))
    layers = [stack(experts) if over_experts else experts[0] for experts in by_layer.values()]
    return stack(layers) if over_layers else layers[0]
