"""A path to a model: detect the layout, read it, and apply what the options say about the source."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard.engine.record import GUARD
from reshard.errors import InputError, StorageError, StoreUnavailableError
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.layouts.base import Layout
from reshard.layouts.hf_names import with_adapter
from reshard.layouts.lora.folders import base_path, given_adapter, holds_checkpoint, is_adapter
from reshard.layouts.registry import detect
from reshard.layouts.side_files import gather_side_files
from reshard.layouts.source import Source
from reshard.layouts.tying import settle_tying
from reshard.options import PathLike, Reading
from reshard.storage.base import STAGING, File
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
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    except StoreUnavailableError:
        raise
    except StorageError as error:
        raise InputError(str(error)) from error
    finally:
        if collecting:
            gc.enable()


def _refuse_unfinished(folder: Folder) -> None:
    """A half-published output would otherwise read as a model with no config."""
    if GUARD in folder.files or (STAGING in folder.folders and not {"config.json", "reshard.json"} & set(folder.files)):
        raise InputError(f"{folder} is being written by reshard; run that job again, or `reshard clean {folder}`")


def _read(given: Folder, file: str | None, options: Reading, adapter: tuple[Folder, str | None] | None) -> Opened:
    _refuse_unfinished(given)
    (layout, folder), *others = detect(given, file, options.from_)
    if layout.read is None:
        raise InputError(f"reshard writes the {layout.name} layout but does not read it")
    source = Source(folder, file, options, homes=[folder] if folder is given else [folder, given])
    if adapter:
        source.given_adapter = adapter
        source.findings.note(f"the source is an adapter; its base model is {folder}")
    if others:
        also = " and ".join(other.name for other, _ in others)
        source.findings.note(f"the folder also holds a {also} checkpoint; took the {layout.name} one (--from chooses)")
    return Opened(settle_tying(source, layout.read(source)), layout, source)


def _base_of(adapter: Folder, options: Reading) -> tuple[Folder, str | None]:
    """The folder of `--config` if that holds weights, and otherwise what the adapter's config names."""
    if options.adapter is not None:
        raise InputError(f"{adapter} is an adapter, and --adapter names another; give the base model as SRC")
    beside = Source(adapter, None, options)
    if options.config is not None and holds_checkpoint(folder := beside.open_other(str(options.config))[0]):
        return folder, None
    try:
        return beside.open_other(base_path(adapter))
    except (InputError, StorageError) as error:
        if isinstance(error, StoreUnavailableError):
            raise
        raise InputError(
            f"{adapter} is an adapter, and its base model is not found: {error}\n"
            "--config BASE gives it; so does BASE as SRC, with --adapter"
        ) from error


def open_model(path: PathLike, options: Reading, inputs: set[File] | None = None) -> Opened:
    """From headers alone. Every file that the model depends on is added to `inputs`."""
    given, file = open_path(path, options.src_option, inputs)
    if is_adapter(given, file, options):
        model, layout, source = _read(*_base_of(given, options), options, (given, file))
    else:
        model, layout, source = _read(given, file, options, None)
    if adapter := given_adapter(source):
        model = with_adapter(source, model, adapter)
    if not model.every_tensor():
        raise InputError(f"{source.folder} holds no tensors, or none are left")
    if layout.name not in ("hf", "ranks") and (dtype := main_dtype(model.every_tensor())):
        model = model.but(config=with_dtype(model.config, dtype))
    replicated = {name for name in model.extras if source.matches("--replicate", options.replicate, name)}
    source.refuse_idle_options()
    return Opened(gather_side_files(source, model.but(replicated=model.replicated | replicated)), layout, source)
