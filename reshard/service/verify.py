"""Checking an output against its `reshard.json`."""

from reshard.engine.manifest import MANIFEST, Manifest
from reshard.engine.progress import Progress
from reshard.engine.record import GUARD
from reshard.engine.verify import damaged_files
from reshard.errors import InputError
from reshard.layouts.registry import checkpoint_files
from reshard.options import Checking, PathLike
from reshard.service.mistakes import refuse_collection
from reshard.service.reading import planning
from reshard.service.reports import Verification
from reshard.storage.base import STAGING
from reshard.storage.folder import open_path
from reshard.storage.stores import open_store, read


def verify(destination: PathLike, options: Checking) -> Verification:
    with planning():
        folder, _ = open_path(destination, options.dst_option)
        if MANIFEST not in folder.files:
            refuse_collection(folder)
            cause = (
                "a job there is unfinished; run it again" if STAGING in folder.folders else "reshard did not write it"
            )
            raise InputError(f"{folder} has no {MANIFEST}: {cause}")
        manifest = Manifest.parse(read(folder.files[MANIFEST]), folder.files[MANIFEST].shown)
    progress = Progress("Checked", sum(size for size, _ in manifest.files.values()))
    faults = damaged_files(open_store(folder.location), manifest, options.workers, progress.advance)
    markers, weights = checkpoint_files(folder)
    for name in {*markers, *weights, *({GUARD} & folder.files.keys())} - manifest.files.keys():
        faults[name] = "is not part of this output, and a loader may take it for one"
    if not folder.location.scheme:
        for name in [name for name in manifest.files if name.endswith(".safetensors") and name not in faults]:
            faults |= _refused_by_library(name, f"{folder.location.url}/{name}")
    return Verification("damaged" if faults else "ok", str(folder), len(manifest.files), progress.done, faults)


def _refused_by_library(name: str, path: str) -> dict[str, str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            return {}
    except SafetensorError as error:
        return {name: f"is refused by the safetensors library: {error}"}
