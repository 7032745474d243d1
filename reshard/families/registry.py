"""Finding a family by its name or by a config's `model_type`."""

import functools
import importlib
import pkgutil

from reshard.errors import InputError, suggestion
from reshard.families import tables
from reshard.families.config import text_config
from reshard.families.schema import Config, Family


@functools.cache
def families() -> dict[str, Family]:
    """Every family, under its name and under each of its model types."""
    modules = (importlib.import_module(f"{tables.__name__}.{m.name}") for m in pkgutil.iter_modules(tables.__path__))
    found = [family for module in modules for family in module.FAMILIES]
    return {name: family for family in found for name in (family.name, *family.model_types)}


def find_family(config: Config, name: str | None = None) -> Family | None:
    if name is None:
        return families().get(str(text_config(config).get("model_type")))
    if name.lower() not in families():
        raise InputError(f"unknown family {name!r}{suggestion(name, families())}")
    return families()[name.lower()]
