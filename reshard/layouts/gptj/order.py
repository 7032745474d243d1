"""The order of a GPT-J's parameters, which both layouts take from JAX."""

from collections.abc import Sequence

from reshard.layouts.rules import Rule


def in_jax_order(rules: Sequence[Rule], layers: int) -> list[str]:
    """The names in all layers. JAX sorts those as text: 0, 1, 10, 11, 2."""
    return [rule.name.format(layer=layer) for layer in sorted(range(layers), key=str) for rule in rules]
