"""Finding an adapter's files, and the base model that it was trained on."""

import os
import re

from reshard.errors import InputError, StorageError, StoreUnavailableError
from reshard.layouts.lora.adapter import CONFIG, Adapter, saved_adapter
from reshard.layouts.lora.settings import read_settings
from reshard.layouts.registry import layouts
from reshard.layouts.source import Source
from reshard.layouts.surgery import operate
from reshard.layouts.weight_files import read_tensors
from reshard.options import Reading
from reshard.storage.base import File
from reshard.storage.folder import Folder, read_json

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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


def _named_base(config: File | None) -> str:
    """The base that an adapter's config names: a Hub model, or for a local adapter also a local folder."""
    values = read_json(config) if config else {}
    name, revision = values.get("base_model_name_or_path"), values.get("revision")
    if not (config and name and isinstance(name, str)):
        raise InputError("no config names it")
    if not config.location.scheme and os.path.isdir(name):
        return name
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"its config names {name!r}, which is not a folder here or a Hub model")
    return f"hf://{name}@{revision}" if revision else f"hf://{name}"


def find_base(adapter: Source, config: File | None) -> tuple[Folder, str | None]:
    """The folder of `--config` if that holds weights, and otherwise what the adapter's config names."""
    if adapter.given_config and any(layout.found_in(adapter.given_config[0]) for layout in layouts().values()):
        return adapter.given_config[0], None
    try:
        return adapter.open_other(_named_base(config))
    except StoreUnavailableError:
        raise
    except (InputError, StorageError) as error:
        raise InputError(
            f"{adapter.folder} holds an adapter, and its base model is not found: {error}\n"
            "--config BASE gives it, where BASE is the folder of its config and weights"
        ) from error


def given_adapter(source: Source) -> Adapter | None:
    """The adapter that `--adapter` names. None if that only gives the config of one that the source holds."""
    if source.given_adapter is None:
        return None
    folder, name = source.given_adapter
    config = name if name and name.endswith(".json") else None
    weights = name if name != config else next((name for name in _WEIGHTS if name in folder.files), None)
    if source.holds_adapter and (config or not weights):
        return None
    if source.holds_adapter:
        raise InputError(
            f"{source.folder} holds adapter tensors of its own, and {folder} holds more; "
            f"--adapter {folder}/{CONFIG} takes only the config from there"
        )
    if weights is None:
        raise InputError(f"{folder} is not an adapter's folder: it holds no {' or '.join(_WEIGHTS)}")
    settings = read_settings(folder.find(config or CONFIG), source.options.lora_alpha)
    file, source.adapter_homes = folder.need(weights), [folder]
    # Patterns in the config mean the names as they were trained, so only the search for a base tensor renames.
    options = source.options.model_copy(update={"select": None, "rename": {}})
    return saved_adapter(operate(read_tensors(file), options, source.matched, source.findings), settings, file.shown)
