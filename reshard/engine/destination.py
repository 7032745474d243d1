"""What a destination holds, and whether a job may write there."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reshard.engine.commit import look_up
from reshard.engine.manifest import MANIFEST, Job, Manifest, read_manifest
from reshard.engine.record import GUARD
from reshard.errors import InputError, OccupiedError, listed
from reshard.storage.base import STAGING, File, WritableStore
from reshard.storage.folder import Folder
from reshard.storage.location import Location
from reshard.storage.stores import concurrently, open_store

# The markers and the weight files of whatever checkpoint lies in a folder.
Recogniser = Callable[[Folder], tuple[list[str], list[str]]]


class Contents(NamedTuple):
    manifest: Manifest | None
    # The files that a new output replaces, in the order in which they go: the manifest, the markers, the rest.
    old: list[list[str]]
    # Whether every file that the manifest lists is there, at its size.
    whole: bool

    @property
    def names(self) -> list[str]:
        return [name for wave in self.old for name in wave]


def survey(store: WritableStore, names: Sequence[str], recognise: Recogniser) -> Contents:
    """What is in the way of a job that writes these names."""
    folder = Folder(store.location)
    if not folder.files and not set(folder.folders) - {STAGING}:
        return Contents(None, [[], [], []], False)
    markers, weights = recognise(folder)
    manifest = read_manifest(store) if MANIFEST in folder.files else None
    listed_files = manifest.files if manifest else {}
    present = look_up(store, {MANIFEST, *markers, *weights, *names, *listed_files} - {GUARD})
    first = [name for name in present if name == MANIFEST]
    second = sorted(name for name in present if name in markers or name.rpartition("/")[2] == "config.json")
    whole = all(name in present and present[name].size == size for name, (size, _) in listed_files.items())
    return Contents(manifest, [first, second, sorted(present.keys() - {*first, *second})], whole)


def refuse_occupied(store: WritableStore, contents: Contents, job: Job) -> None:
    where = store.location.shown
    if contents.manifest is None:
        raise OccupiedError(
            f"{where} holds another checkpoint, or files that this job writes; --overwrite replaces:{listed(contents.names, 6)}"
        )
    raise OccupiedError(
        f"{where} holds the output of {other_job(contents.manifest.options, job)}; --overwrite replaces it"
    )


def other_job(options: object, job: Job) -> str:
    if options == job.options:
        return "this job from other source bytes (an input has changed since)"
    return f"another job ({json.dumps(options)})"


def refuse_own_inputs(store: WritableStore, names: Sequence[str], inputs: Sequence[File]) -> None:
    """By resolved path, so that a link or another spelling hides nothing."""
    touched = {store.resolve(name, follow=False) for name in names}
    for file in inputs:
        source = open_store(file.location)
        if not touched.isdisjoint((source.resolve(file.name), source.resolve(file.name, follow=False))):
            raise InputError(f"the job would replace or delete its own input {file.shown}; choose another destination")


def check_unchanged(inputs: Sequence[File]) -> None:
    by_folder: dict[Location, list[File]] = {}
    for file in inputs:
        by_folder.setdefault(file.location, []).append(file)

    def check(location: Location) -> None:
        store, files = open_store(location), by_folder[location]
        listing = store.listing().files if len(files) > 1 else {}
        for file in files:
            now = listing.get(file.name) or store.stat(file.name)
            if now is None or (now.size, now.version) != (file.size, file.version):
                raise file.changed()

    concurrently(check, by_folder, any(location.scheme for location in by_folder))
