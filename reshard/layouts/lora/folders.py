"""Finding an adapter's files, and the base model that it was trained on."""

import os
import re

from reshard.errors import InputError
from reshard.layouts.formats.hf import read_tensors
from reshard.layouts.lora.adapter import CONFIG, Adapter, saved_adapter
from reshard.layouts.lora.settings import read_settings
from reshard.layouts.registry import layouts
from reshard.layouts.source import Source
from reshard.layouts.surgery import operate
from reshard.options import Reading
from reshard.storage.folder import Folder, read_json

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def holds_checkpoint(folder: Folder) -> bool:
    return any(layout.found_in(folder) for layout in layouts().values())


def is_adapter(folder: Folder, file: str | None, options: Reading) -> bool:
    """Whether SRC is an adapter, to be merged into a base that lies elsewhere."""
    if file or options.from_ or not any(name in folder.files for name in _WEIGHTS):
        return file in (*_WEIGHTS, CONFIG)
    if not layouts()["hf"].found_in(folder):
        return True
    if options.adapter is None:
        raise InputError(
            f"{folder} holds both a model and an adapter, which may be merged into it already; "
            f"--adapter {folder} merges it, and --from hf takes the model alone"
        )
    return False


def base_path(folder: Folder) -> str:
    """The base that an adapter's config names: a Hub model, or for a local adapter also a local folder."""
    config = read_json(file) if (file := folder.find(CONFIG)) else {}
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if isinstance(name, str) and "://" not in name and not folder.location.scheme and os.path.isdir(name):
        return name
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return f"hf://{name}@{revision}" if revision else f"hf://{name}"
    raise InputError(
        f"its config names {name!r}, which is not a folder here or a Hub model" if name else "no config names it"
    )


def given_adapter(source: Source) -> Adapter | None:
    """The adapter that `--adapter` names. None if that only gives the config of one that the source holds."""
    if source.given_adapter is None:
        return None
    folder, name = source.given_adapter
    config = name if name and name.endswith(".json") else None
    weights = name if name != config else next((name for name in _WEIGHTS if name in folder.files), None)
    if source.merged and (config or not weights):
        return None
    if weights is None:
        raise InputError(f"{folder} is not an adapter's folder: it holds no {' or '.join(_WEIGHTS)}")
    settings = read_settings(folder.find(config or CONFIG), source.options.lora_alpha)
    file = folder.need(weights)
    # Patterns in the config mean the names as they were trained, so only the search for a base tensor renames.
    options = source.options.model_copy(update={"select": None, "rename": {}})
    return saved_adapter(operate(read_tensors(file), options, source.matched, source.findings), settings, file.shown)
