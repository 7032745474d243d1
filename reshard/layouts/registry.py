"""Finding a layout by its name, or by what a folder holds."""

import functools
import importlib
import pkgutil
import re

from reshard.errors import InputError, suggestion
from reshard.layouts import formats
from reshard.layouts.base import Layout, holds, matching
from reshard.layouts.runs import tracker_hint
from reshard.storage.folder import Folder


@functools.cache
def layouts() -> dict[str, Layout]:
    modules = (importlib.import_module(f"{formats.__name__}.{m.name}") for m in pkgutil.iter_modules(formats.__path__))
    found: list[Layout] = [module.LAYOUT for module in modules if hasattr(module, "LAYOUT")]
    return {layout.name: layout for layout in sorted(found, key=lambda layout: (layout.priority, layout.name))}


def find_layout(name: str) -> Layout:
    if name.lower() not in layouts():
        raise InputError(f"unknown layout {name!r}{suggestion(name, layouts())}")
    return layouts()[name.lower()]


def detect(folder: Folder, file: str | None, name: str | None) -> list[tuple[Layout, Folder]]:
    """The layouts that a source is in, best first, each with the folder to read."""
    if name:
        layout = find_layout(name)
        return [(layout, (None if file else layout.found_in(folder)) or folder)]
    if file:
        owners = [layout for layout in layouts().values() if any(re.fullmatch(p, file) for p in layout.weights)]
        return [(owners[0] if owners else layouts()["hf"], folder)]
    found = [(layout, inner) for layout in layouts().values() if (inner := layout.found_in(folder))]
    if not found:
        names = [*folder.files, *(f"{name}/" for name in folder.folders)]
        raise InputError(
            f"{folder} holds no checkpoint that reshard knows, only {', '.join(names[:8])}{', ...' * (len(names) > 8)}. "
            f"{tracker_hint(folder)}"
            "Point at a checkpoint's folder or at one weights file; `reshard export` picks a training run's newest step"
        )
    return found


def checkpoint_files(folder: Folder) -> tuple[list[str], list[str]]:
    """The markers and the weight files of any checkpoint in a folder."""
    present = [layout for layout in layouts().values() if holds(folder, layout.weights)]
    markers = {path for layout in present for path in matching(folder, [*layout.markers, r"config\.json"])}
    return sorted(markers), sorted({path for layout in present for path in matching(folder, layout.weights)} - markers)
