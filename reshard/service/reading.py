"""A path to a model: detect the layout, read it, and apply what the options say about the source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard.collector import collector_paused
from reshard.errors import InputError, StorageError, StoreUnavailableError
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.layouts.base import Layout
from reshard.layouts.hf_names import with_adapter
from reshard.layouts.lora.adapter import CONFIG, AdapterAloneError
from reshard.layouts.lora.folders import find_base, given_adapter, is_adapter
from reshard.layouts.registry import detect
from reshard.layouts.side_files import gather_side_files
from reshard.layouts.source import Source
from reshard.layouts.tying import settle_tying
from reshard.options import PathLike, Reading
from reshard.service.mistakes import meant_source, refuse_broken_links, refuse_false_config
from reshard.storage.base import File
from reshard.storage.folder import Folder, open_path
from reshard.transforms.cast import main_dtype


class Opened(NamedTuple):
    model: Model
    layout: Layout
    source: Source

    @property
    def inputs(self) -> set[File]:
        return self.source.folder.inputs


@contextmanager
def planning() -> Iterator[None]:
    """Nothing is written yet, so a store's refusal is bad input. Planning makes many objects and no garbage."""
    try:
        with collector_paused():
            yield
    except StoreUnavailableError:
        raise
    except StorageError as error:
        raise InputError(str(error)) from error


def _source(given: Folder, file: str | None, options: Reading) -> tuple[Layout, Source]:
    (layout, folder), *others = detect(given, file, options.from_)
    source = Source(folder, file, options, homes=[folder] if folder is given else [folder, given])
    if others:
        also = " and ".join(other.name for other, _ in others)
        source.findings.note(f"the folder also holds a {also} checkpoint; took the {layout.name} one (--from chooses)")
    return layout, source


def _read(layout: Layout, source: Source) -> Model:
    if layout.read is None:
        raise InputError(f"reshard writes the {layout.name} layout but does not read it")
    return settle_tying(source, layout.read(source))


def _base_of(adapter: Source, config: File | None, options: Reading) -> tuple[Layout, Source]:
    layout, source = _source(*meant_source(*find_base(adapter, config)), options)
    source.matched, source.adapter_homes = adapter.matched, adapter.homes
    source.findings.dropped |= adapter.findings.dropped
    source.findings.note(f"the source is an adapter; its base model is {source.folder}")
    return layout, source


def _adapted(given: Folder, file: str | None, options: Reading) -> Opened:
    """The model, with an adapter merged: one that is the source, that lies within it, or that `--adapter` names."""
    if is_adapter(given, file, options):
        if options.adapter is not None:
            raise InputError(f"{given} is an adapter, and --adapter names another; give the base model as SRC")
        layout, source = _base_of(Source(given, file, options), given.find(CONFIG), options)
        source.given_adapter = given, file
    else:
        layout, source = _source(given, file, options)
    try:
        model, adapter = _read(layout, source), given_adapter(source)
    except AdapterAloneError as alone:
        given_adapter(source)  # Refuses a second adapter.
        of_base = options.model_copy(update={"from_": None, "select": None, "adapter": None})
        layout, source = _base_of(alone.source, alone.config, of_base)
        model, adapter = _read(layout, source), alone.adapter
    return Opened(with_adapter(source, model, adapter) if adapter else model, layout, source)


def open_model(path: PathLike, options: Reading, inputs: set[File] | None = None) -> Opened:
    """From headers alone. Every file that the model depends on is added to `inputs`."""
    model, layout, source = _adapted(*meant_source(*open_path(path, options.src_option, inputs)), options)
    for home in (*source.homes, *source.adapter_homes):
        refuse_broken_links(home)
    refuse_false_config(source, model)
    if not model.every_tensor():
        raise InputError(f"{source.folder} holds no tensors, or none are left")
    if layout.name not in ("hf", "ranks") and (dtype := main_dtype(model.every_tensor())):
        model = model.but(config=with_dtype(model.config, dtype))
    replicated = {name for name in model.extras if source.matches("--replicate", options.replicate, name)}
    source.refuse_idle_options()
    return Opened(gather_side_files(source, model.but(replicated=model.replicated | replicated)), layout, source)
