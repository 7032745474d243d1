"""`reshard.json`: the last file of an output, naming its job and the size and CRC32C of every other file."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.storage.base import File, WritableStore
from reshard.storage.folder import inside

MANIFEST = "reshard.json"
FORMAT_VERSION = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Job(NamedTuple):
    """What fixes an output's bytes: the options that change them, and the version of every input."""

    options: Mapping[str, Any]
    inputs: tuple[File, ...]
    # What the manifest also tells: the layout, what was dropped, and so on.
    facts: Mapping[str, Any]

    @classmethod
    def of(cls, options: Mapping[str, Any], inputs: Iterable[File], facts: Mapping[str, Any]) -> "Job":
        return cls(options, tuple(sorted({file.shown: file for file in inputs}.values(), key=lambda f: f.shown)), facts)

    def listed_inputs(self) -> list[dict[str, Any]]:
        return [{"url": file.shown, "size": file.size, "version": file.version} for file in self.inputs]

    @property
    def identity(self) -> str:
        return digest([self.options, self.listed_inputs()])

    def manifest(self, files: Mapping[str, tuple[int, int]]) -> bytes:
        """`files` gives the size and the CRC32C by name."""
        listed = {name: {"size": size, "crc32c": f"{crc:08x}"} for name, (size, crc) in sorted(files.items())}
        content = {"format_version": FORMAT_VERSION, "identity": self.identity, "job": self.options}
        return (
            json.dumps({**content, **self.facts, "inputs": self.listed_inputs(), "files": listed}, indent=1) + "\n"
        ).encode()


class Manifest(NamedTuple):
    identity: str
    options: Mapping[str, Any]
    # The size and the CRC32C of each file.
    files: Mapping[str, tuple[int, int]]

    @classmethod
    def parse(cls, data: bytes, shown: str) -> "Manifest":
        try:
            content = json.loads(data.decode("utf-8-sig"))
            if content["format_version"] != FORMAT_VERSION:
                raise InputError(f"{shown} has format version {content['format_version']!r}; upgrade reshard to use it")
            files = {
                inside(name, shown): (int(f["size"]), int(f["crc32c"], 16)) for name, f in content["files"].items()
            }
            return cls(str(content["identity"]), dict(content["job"]), files)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{shown} is damaged: {error!r}") from None


def read_manifest(store: WritableStore) -> Manifest | None:
    """The folder's manifest, if it has one that can be read."""
    found = store.get(MANIFEST)
    try:
        return Manifest.parse(found[0], found[1].shown) if found else None
    except InputError:
        return None
