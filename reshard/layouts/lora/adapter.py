"""An adapter's tensors, sorted by what they do: from its own file, or from among a training checkpoint's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.layouts.base import Named
from reshard.layouts.lora.settings import LoraSettings, read_settings
from reshard.layouts.source import Source
from reshard.storage.base import File
from reshard.tensors.tensor import Tensor

CONFIG = "adapter_config.json"

# A trainer's state dict has the adapter's name, such as `default`, where peft's own file has none.
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight|(?P<bias>\.bias))?"
)
_COPY = re.compile(r"\.modules_to_save(?:\.(?P<adapter>[^.]+))?(?=\.)")
_WRAPPED = re.compile(r"\.(?:base_layer|original_module)(?=\.)")
_ANY_ADAPTER = re.compile(r"\.(?:lora_(?:[ABEab]|embedding_[AB]|magnitude_vector)|base_layer|modules_to_save)(?:\.|$)")
_PAIRS = ({"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"})
_ADDITIONS = {"lora_B.bias", "lora_magnitude_vector"}


@dataclass
class Adapter:
    """Names are those of the model in memory, which need not be the stored ones."""

    settings: LoraSettings
    # For each module, its `lora_A`, `lora_B` and so on.
    modules: dict[str, Named] = field(default_factory=dict)
    # Tensors that take the place of the base's; and those of them that were trained as copies, tied to nothing.
    replacements: Named = field(default_factory=dict)
    copies: set[str] = field(default_factory=set)


class AdapterAloneError(InputError):
    """A checkpoint turned out to hold an adapter and no base, which the caller may find elsewhere."""

    def __init__(self, source: Source, adapter: Adapter, config: File | None) -> None:
        super().__init__(f"{source.folder} holds an adapter, and not the weights that it adapts")
        self.source, self.adapter, self.config = source, adapter, config


def _sorted_out(tensors: Mapping[str, Tensor], settings: LoraSettings) -> tuple[Adapter, Named]:
    """The adapter, and the other tensors under their plain names."""
    adapter, names = Adapter(settings), set()
    others: Named = {}
    unused = []
    for name, tensor in tensors.items():
        if part := _PART.fullmatch(name):
            names.add(part["adapter"])
            home, key = adapter.modules.setdefault(part["module"], {}), part["part"] + (part["bias"] or "")
        elif copy := _COPY.search(name):
            names.add(copy["adapter"])
            home, key = adapter.replacements, _COPY.sub("", name)
            adapter.copies.add(key)
        elif ".original_module." in name and name.replace(".original_module.", ".") in tensors:
            continue  # With a resized embedding, peft saves the untrained original beside the trained copy.
        else:
            home, key = others, _WRAPPED.sub("", name)
        if key in home or _ANY_ADAPTER.search(key):
            unused.append(name)
        home[key] = tensor
    if len(names) > 1:
        first, *_ = found = sorted(name or "one with no name" for name in names)
        raise InputError(f"there are several adapters ({', '.join(found)}); leave all but one out: --drop '*.{first}*'")
    wrapped = {name.partition(".base_layer.")[0] for name in tensors if ".base_layer." in name}
    unused += [f"{module}.base_layer" for module in wrapped - adapter.modules.keys()]
    unused += [name for name in others if _is_inside(name, adapter.modules)]
    if unused:
        raise InputError(
            f"these adapter tensors are not plain LoRA's or DoRA's, so they cannot be merged:{listed(unused)}"
        )
    _check_whole(adapter)
    return adapter, others


def _is_inside(name: str, modules: Collection[str]) -> bool:
    """Whether a tensor lies deeper within an adapted module than the module's own weight does."""
    parts = name.split(".")
    return any(".".join(parts[:depth]) in modules for depth in range(1, len(parts) - 1))


def _check_whole(adapter: Adapter) -> None:
    faults = []
    for module, parts in adapter.modules.items():
        if parts.keys() - _ADDITIONS not in _PAIRS:
            faults.append(f"{module} has only {', '.join(sorted(parts))}")
        elif adapter.settings.use_dora and "lora_magnitude_vector" not in parts:
            faults.append(f"{module} has no lora_magnitude_vector, though the config sets use_dora")
    if faults:
        raise InputError(f"the adapter is incomplete:{listed(faults)}")


def saved_adapter(tensors: Mapping[str, Tensor], settings: LoraSettings, shown: str) -> Adapter:
    """From an adapter's own file, where every plain tensor replaces one of the base's."""
    adapter, others = _sorted_out(tensors, settings)
    if not adapter.modules:
        raise InputError(f"{shown} holds no LoRA tensors, so the result would be the base model")
    for name, tensor in others.items():
        if name not in adapter.copies:
            adapter.replacements[name] = tensor
    adapter.copies |= {name for name in others if settings.saves_a_copy_of(name.rpartition(".")[0])}
    return adapter


def _config_beside(source: Source) -> File | None:
    """Hugging Face's Trainer saves it beside the checkpoint, and verl in a folder within."""
    if source.given_adapter:
        folder, name = source.given_adapter
        return folder.find(name if name and name.endswith(".json") else CONFIG)
    paths = (CONFIG, f"lora_adapter/{CONFIG}")
    return next((file for home in source.homes for path in paths if (file := home.find(path))), None)


def embedded_adapter(source: Source, model: Model, tensors: Named) -> tuple[Adapter | None, Named]:
    """The adapter among a checkpoint's tensors, if there is one, and the base model's tensors."""
    if not any(map(_ANY_ADAPTER.search, tensors)):
        return None, tensors
    config, alpha = _config_beside(source), source.options.lora_alpha
    if model.family is None and model.config.get("auto_map") and config is None and alpha is None:
        source.findings.note("kept the LoRA tensors, which the model's own code may use; --lora-alpha N merges them")
        return None, tensors
    source.holds_adapter = True
    adapter, base = _sorted_out(tensors, read_settings(config, alpha))
    if not any(f"{module}.weight" in base for module in adapter.modules):
        raise AdapterAloneError(source, saved_adapter(tensors, adapter.settings, str(source.folder)), config)
    return adapter, base
