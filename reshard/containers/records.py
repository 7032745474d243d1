"""Picking a pickle's records apart, where any structure but the expected one is bad input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reshard.errors import InputError
from reshard.tensors.boxes import Shape

MALFORMED = (TypeError, LookupError, ValueError, AttributeError, ArithmeticError)


@contextmanager
def expecting(what: str, shown: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise InputError(f"{shown} does not hold {what}: {error!r}") from None


def counts(numbers: Any) -> Shape:
    """Sizes or offsets."""
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("an impossible size or offset")
    return tuple(numbers)
