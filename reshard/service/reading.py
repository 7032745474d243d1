"""A path to a model: detect the layout, read it, and apply what the options say about the source."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard.errors import InputError, StorageError, StoreUnavailableError
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.layouts.base import Layout
from reshard.layouts.registry import detect
from reshard.layouts.side_files import gather_side_files
from reshard.layouts.source import Source
from reshard.layouts.tying import settle_tying
from reshard.options import PathLike, Reading
from reshard.storage.base import File
from reshard.storage.folder import open_path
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


def open_model(path: PathLike, options: Reading, inputs: set[File] | None = None) -> Opened:
    """From headers alone. Every file that the model depends on is added to `inputs`."""
    given, file = open_path(path, options.src_option, inputs)
    (layout, folder), *others = detect(given, file, options.from_)
    if layout.read is None:
        raise InputError(f"reshard writes the {layout.name} layout but does not read it")
    source = Source(folder, file, options, homes=[folder] if folder is given else [folder, given])
    if others:
        also = " and ".join(other.name for other, _ in others)
        source.findings.note(f"the folder also holds a {also} checkpoint; took the {layout.name} one (--from chooses)")
    model = settle_tying(source, layout.read(source))
    if not model.every_tensor():
        raise InputError(f"{folder} holds no tensors, or none are left")
    if layout.name not in ("hf", "ranks") and (dtype := main_dtype(model.every_tensor())):
        model = model.but(config=with_dtype(model.config, dtype))
    replicated = {name for name in model.extras if source.matches("--replicate", options.replicate, name)}
    source.refuse_idle_patterns()
    return Opened(gather_side_files(source, model.but(replicated=model.replicated | replicated)), layout, source)
