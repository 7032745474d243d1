"""A source folder as planning sees it: listed once, and remembering which files the job depends on."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from reshard.errors import InputError
from reshard.storage.base import File, Listing
from reshard.storage.location import Location, Option
from reshard.storage.stores import concurrently, open_store, read
from reshard.units import MIB, show_size

R = TypeVar("R")

MAX_TEXT_NBYTES = 256 * MIB


class Folder:
    """Files are fetched by `need` or `find`, which add them to `inputs`; `files` only looks."""

    def __init__(self, location: Location, inputs: set[File] | None = None) -> None:
        self.location = location
        self.inputs = set() if inputs is None else inputs
        self._children: dict[str, Folder] = {}
        self._listed: Listing | None = None

    def __str__(self) -> str:
        return self.location.shown

    @property
    def _listing(self) -> Listing:
        # Not a `cached_property`, whose lock in Python 3.11 would let only one folder be listed at a time.
        if self._listed is None:
            self._listed = open_store(self.location).listing()
        return self._listed

    @property
    def files(self) -> dict[str, File]:
        return self._listing.files

    @property
    def folders(self) -> list[str]:
        return self._listing.folders

    def sub(self, path: str) -> "Folder":
        first, _, rest = inside(path, self).partition("/")
        if first not in self._children:
            self._children[first] = Folder(self.location.child(first), self.inputs)
        return self._children[first].sub(rest) if rest else self._children[first]

    @functools.cached_property
    def parent(self) -> "Folder | None":
        location = self.location.parent()
        return location and Folder(location, self.inputs)

    def peek(self, path: str) -> File | None:
        """A file that the output does not depend on, such as a tracker that a running job rewrites."""
        folder, _, name = inside(path, self).rpartition("/")
        if folder and folder.partition("/")[0] not in self.folders:
            return None
        return (self.sub(folder) if folder else self).files.get(name)

    def find(self, path: str) -> File | None:
        if file := self.peek(path):
            self.inputs.add(file)
        return file

    def need(self, path: str) -> File:
        if file := self.find(path):
            return file
        raise InputError(f"{self}/{path} is missing")

    def read_each(self, paths: Iterable[str], reader: Callable[[File], R]) -> dict[str, R]:
        """Read the headers of many files at once, and report every bad one together."""

        def attempt(path: str) -> R | InputError:
            try:
                return reader(self.need(path))
            except InputError as error:
                return error

        paths, _ = list(paths), self._listing
        results = dict(zip(paths, concurrently(attempt, paths, open_store(self.location).remote)))
        if faults := [str(result) for result in results.values() if isinstance(result, InputError)]:
            more = [f"and {len(faults) - 20} more files"] if len(faults) > 20 else []
            raise InputError("\n".join(faults[:20] + more))
        return {path: result for path, result in results.items() if not isinstance(result, InputError)}


def inside(path: str, folder: object) -> str:
    """A relative path that came out of a checkpoint, and must not lead out of its folder."""
    parts = [part for part in path.split("/") if part != "."]
    if not parts or any(part in ("", "..") or "\\" in part or "\0" in part for part in parts):
        raise InputError(f"the file name {path!r} leads outside {folder}")
    return "/".join(parts)


def open_path(
    path: str | os.PathLike[str], options: Mapping[str, Option] | None = None, inputs: set[File] | None = None
) -> tuple[Folder, str | None]:
    """The folder that a user's path names; or the folder around the file that it names, and that file's name."""
    location = Location.parse(path, options)
    if location.scheme == "hf":
        from reshard.storage.urls import pin_hub

        location = pin_hub(location)
    folder = Folder(location, inputs)
    is_web = location.scheme in ("http", "https")
    if not is_web and (folder.files or folder.folders):
        return folder, None
    if folder.parent and (file := open_store(folder.parent.location).stat(location.name)):
        folder.parent.files[location.name] = file
        return folder.parent, location.name
    if is_web and folder.files:
        return folder, None
    raise InputError(f"{location.shown} does not exist, or is empty{_hint(os.fspath(path), location)}")


def _hint(typed: str, location: Location) -> str:
    if location.scheme or os.path.exists(location.url):
        return ""
    if os.path.islink(location.url):
        return f": it is a link to {os.readlink(location.url)}, which is not there"
    if typed != typed.strip():
        return f"; mind the white space in {typed!r}"
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", typed) and not os.path.exists(typed.partition("/")[0])
    return f"; a model on the Hugging Face Hub is given as hf://{typed}" if is_hub_id else ""


def read_text(file: File) -> str:
    if file.size > MAX_TEXT_NBYTES:
        raise InputError(f"{file.shown} is larger than the limit of {show_size(MAX_TEXT_NBYTES)} for a text file")
    try:
        return read(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file.shown} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_json(file: File) -> dict[str, Any]:
    return parse_json(file, read_text(file))


def parse_json(file: File, text: str) -> dict[str, Any]:
    if not text.strip():
        raise InputError(f"{file.shown} is empty, and so not valid JSON")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{file.shown} is a Git LFS pointer; `git lfs pull` fetches the file")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.shown} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{file.shown} must hold a JSON object")
    return value
