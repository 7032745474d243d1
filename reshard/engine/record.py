"""The record of the one job that may write to a destination. It changes only by conditional writes."""

import json
from typing import Any, Literal, NamedTuple

from reshard.errors import InputError
from reshard.storage.base import STAGING, ConflictError, File, Upload, WritableStore
from reshard.storage.folder import inside

RECORD = f"{STAGING}/job.json"
# An unreadable file that stops PyTorch's readers, which accept any subset of rank files, while files change.
GUARD = "INCOMPLETE.safetensors"

State = Literal["writing", "clearing", "publishing", "closing"]


class Record(NamedTuple):
    id: str
    state: State
    # The job's identity, and its options.
    identity: str
    options: dict[str, Any]
    # What else must be equal for a run to join: library versions, and the boundaries of the parts.
    versions: dict[str, str]
    boundaries: str
    task_memory: int
    # The files in the order in which they appear: weights and side files, then markers, then the manifest.
    waves: list[list[str]]
    tokens: dict[str, str] | None = None
    # From clearing on: each file's size and CRC32C, and the old files in the order in which they go.
    files: dict[str, list[int]] | None = None
    old: list[list[str]] | None = None
    # Whether closing must take back what was published.
    undo: bool = False

    @property
    def staging(self) -> str:
        return f"{STAGING}/{self.id}"

    @property
    def names(self) -> list[str]:
        return [GUARD, *(name for wave in self.waves for name in wave)]

    def upload(self, name: str) -> Upload:
        assert self.tokens is not None
        return Upload(name, self.tokens[name])


class Held(NamedTuple):
    """A record as it was read or written, with that version of its file."""

    record: Record
    file: File

    def check(self, store: WritableStore) -> None:
        if (now := store.stat(RECORD)) is None or now.version != self.file.version:
            raise ConflictError(f"{self.file.shown} was changed by another process")


def load(store: WritableStore) -> Held | None:
    if (found := store.get(RECORD)) is None:
        return None
    try:
        record = Record(**json.loads(found[0]))
        paths = [record.id, *record.names, *(name for wave in record.old or () for name in wave)]
        for path in paths + ([] if store.remote else list((record.tokens or {}).values())):
            inside(path, store.location.shown)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{found[1].shown} is damaged ({error}); remove the folder {STAGING}") from None
    return Held(record, found[1])


def save(store: WritableStore, record: Record, replacing: Held | None) -> Held:
    data = json.dumps(record._asdict()).encode()
    return Held(record, store.put(RECORD, data, replacing.file if replacing else None))
