"""Sizes and durations, as users type and read them."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Arrays start at a cache line in every buffer.
ALIGNMENT = 64

_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_DURATION_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _quantity(text: str, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in units or not float(match[1]):
        raise ValueError(f"{text!r} is not {example}")
    return float(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    return round(_quantity(text, _SIZE_UNITS, "a size such as 5GB or 256MiB"))


def parse_duration(text: str) -> float:
    return _quantity(text, _DURATION_UNITS, "a duration such as 90m, 36h or 7d")


def show_size(nbytes: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.1f} {unit}"
    return f"{nbytes:.0f} B"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
