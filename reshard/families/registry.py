"""Finding a family by its name or by a config's `model_type`: among the built-in tables, then among entry points."""

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

from reshard.errors import InputError, suggestion
from reshard.families import tables
from reshard.families.config import text_config
from reshard.families.schema import Config, Family

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "reshard.families"
# Vision-language models that give their text model a type of its own, though its tensors are a known family's.
_TEXT_MODELS = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}


@functools.cache
def families() -> dict[str, Family]:
    """Every built-in family, under its name and under each of its model types."""
    modules = (importlib.import_module(f"{tables.__name__}.{m.name}") for m in pkgutil.iter_modules(tables.__path__))
    found = [family for module in modules for family in module.FAMILIES]
    return {name: family for family in found for name in (family.name, *family.model_types)}


def _entry_points() -> "list[EntryPoint]":
    """Looking through the installed packages takes time, so only a name that is not built in leads here."""
    from importlib.metadata import entry_points

    return list(entry_points(group=ENTRY_POINT_GROUP))


def _installed(name: str) -> Family | None:
    """Only the entry point of this name is imported, so a broken one harms no other model."""
    points = {point.value: point for point in _entry_points() if point.name.lower() == name}
    if len(points) > 1:
        raise InputError(f"the family {name!r} is installed twice, as {' and '.join(sorted(points))}; uninstall one")
    for value, point in points.items():
        try:
            family = point.load()
        except Exception as error:
            raise InputError(f"the family {name!r} cannot be loaded from {value}: {error!r}") from error
        if not isinstance(family, Family):
            raise InputError(f"the entry point of the family {name!r} must name a Family, and {value} is not one")
        return family
    return None


def _named(name: str) -> Family | None:
    name = name.lower()
    return families().get(_TEXT_MODELS.get(name.removesuffix("_text"), name)) or _installed(name)


def find_family(config: Config, name: str | None = None) -> Family | None:
    if name is None:
        model_type = text_config(config).get("model_type")
        return _named(model_type) if isinstance(model_type, str) else None
    if (family := _named(name)) is None:
        known = [*families(), *(point.name for point in _entry_points())]
        raise InputError(f"unknown family {name!r}{suggestion(name, known)}")
    return family
