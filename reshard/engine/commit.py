"""Taking a record from its commit point to its end. Any driver may do this, and several may at once.

Before each delete or abort a driver looks its target up, checks that the record is unchanged, and then acts on exactly
that version. A publish replaces nothing, so the check is enough. A driver that stalls and wakes in a later job's time
can therefore do no harm.
"""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from reshard.engine.record import GUARD, RECORD, Held, load, save
from reshard.storage.base import STAGING, ConflictError, File, UploadGoneError, WritableStore
from reshard.storage.stores import concurrently, side_by_side

T = TypeVar("T")


def look_up(store: WritableStore, names: Iterable[str]) -> dict[str, File]:
    """Those of the names that exist, with one listing for each folder."""
    wanted = set(names)
    listings = concurrently(store.listing, {posixpath.dirname(name) for name in wanted}, store.remote)
    return {file.name: file for listing in listings for file in listing.files.values() if file.name in wanted}


class _Step:
    def __init__(self, store: WritableStore, held: Held) -> None:
        self.store, self.held, self.record = store, held, held.record

    def _checked(self, act: Callable[[T], None], targets: Sequence[T]) -> None:
        if targets:
            self.held.check(self.store)
            concurrently(act, targets, self.store.remote)

    def _delete(self, names: Sequence[str]) -> None:
        if found := look_up(self.store, names):
            self._checked(self.store.delete, list(found.values()))
            self.store.settle({posixpath.dirname(name) for name in found})

    def _publish(self, names: Sequence[str]) -> None:
        def publish(name: str) -> None:
            assert self.record.files is not None
            size, crc = self.record.files[name]
            try:
                self.store.publish(self.record.upload(name), size, crc)
            except (ConflictError, UploadGoneError):
                # It was published before: by another driver, or by our own attempt whose answer was lost.
                if (file := self.store.stat(name)) is None or file.size != size:
                    raise UploadGoneError(f"the uploaded parts of {name} are gone") from None

        self._checked(publish, names)
        self.store.settle({posixpath.dirname(name) for name in names})

    def _abort_uploads(self) -> None:
        uploads = concurrently(self.store.open_uploads, self.record.names, self.store.remote)
        self._checked(self.store.abort, [upload for found in uploads for upload in found])

    def _move(self, **changes: object) -> Held:
        return save(self.store, self.record._replace(**changes), self.held)  # type: ignore[arg-type]

    def writing(self) -> Held:
        return self._move(state="closing")

    def clearing(self) -> Held:
        try:
            self._publish([GUARD])
        except UploadGoneError:
            return self._move(state="closing")
        for wave in self.record.old or ():
            self._delete(wave)
        return self._move(state="publishing")

    def publishing(self) -> Held:
        try:
            for number, wave in enumerate(self.record.waves):
                self._publish(wave)
                if number == 0:
                    self._delete([GUARD])
        except UploadGoneError:
            return self._move(state="closing", undo=True)
        return self._move(state="closing")

    def closing(self) -> None:
        store, record = self.store, self.record
        # Uploads and staging go first: without them, a stalled driver can publish nothing more.
        side_by_side(store.remote, self._abort_uploads, lambda: sweep(store, record.staging))
        for wave in reversed(record.waves) if record.undo else ():
            self._delete(wave)
        self._delete([GUARD])
        store.delete(self.held.file)
        store.settle([STAGING])


def sweep(store: WritableStore, folder: str) -> None:
    """Delete the staging of a job that has ended."""
    files = store.walk(folder)
    concurrently(store.delete, files, store.remote)
    store.settle({folder, *(posixpath.dirname(file.name) for file in files)})


def finish(store: WritableStore, held: Held, cancel: bool = False) -> None:
    """Bring a record to its end. One that is still writing is closed if `cancel`, and otherwise left."""
    current: Held | None = held
    while current and current.record.id == held.record.id and (cancel or current.record.state != "writing"):
        try:
            current = getattr(_Step(store, current), current.record.state)()
        except ConflictError:
            current = load(store)


def clean(store: WritableStore) -> str:
    """Cancel an unfinished job or finish a begun commit, and sweep staging that no job owns. Says which it did."""
    outcome = "nothing"
    if held := load(store):
        outcome = "cancelled" if held.record.state == "writing" else "finished"
        finish(store, held, cancel=True)
    # Listed before the record is read: a job makes its record before anything else, so these are not a newer job's.
    files, folders = store.listing(STAGING)
    owner = load(store)
    strays = [file for file in files.values() if file.name != RECORD]
    ownerless = [f"{STAGING}/{name}" for name in folders if not owner or name != owner.record.id]
    for folder in ownerless:
        sweep(store, folder)
    concurrently(store.delete, strays, store.remote)
    store.settle([STAGING])
    return "swept" if outcome == "nothing" and (strays or ownerless) else outcome
