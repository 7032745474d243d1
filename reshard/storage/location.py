"""Where a folder is, and the options that open it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from reshard.errors import InputError

Option = str | int | float | bool

_SECRET = re.compile(r"^key$|secret|passw|passphrase|token|credential|auth|header|(access|account|api|customer)_?key")
# Values of gcsfs's `token` that name a way to sign in, and hold no credential.
_SIGN_IN_METHODS = ("anon", "google_default", "cloud", "cache")
_MANGLED_URL = re.compile(r"(?i)(s3a?|gs|gcs|hf|https?|file):(?!//)[/\\]+")


def _absolute(path: str) -> str:
    """Links stay as they are typed, except that `..` after one means what it does to every other program."""
    climbed, dots, rest = f"{path}/".rpartition("/../")
    return os.path.abspath(f"{os.path.realpath(climbed + dots).rstrip('/')}/{rest}" if dots else path)


class Location(NamedTuple):
    """An absolute local path or a URL, with no trailing slash."""

    url: str
    options: tuple[tuple[str, Option], ...] = ()

    @classmethod
    def parse(cls, text: str | os.PathLike[str], options: Mapping[str, Option] | None = None) -> "Location":
        url = os.fspath(text) if isinstance(text, os.PathLike) else text
        if not isinstance(url, str) or "\0" in url:
            raise InputError(f"expected a path or a URL, not {url!r}")
        if not url:
            raise InputError("a path is empty")
        if mangled := _MANGLED_URL.match(url):
            raise InputError(
                f"a path begins with {mangled[0]!r}, and a URL with '{mangled[1]}://'. "
                "Python's pathlib drops one of the slashes, so give a URL as a string"
            )
        scheme, separator, rest = url.partition("://")
        if separator and scheme.lower() != "file":
            scheme = {"gcs": "gs", "s3a": "s3"}.get(scheme.lower(), scheme.lower())
            url = f"{scheme}://{rest.rstrip('/')}"
        else:
            url = _absolute(os.path.expanduser(unquote(rest) if separator else url))
        return cls(url, tuple(sorted((options or {}).items())))

    @property
    def scheme(self) -> str:
        return "" if self.url.startswith("/") else self.url.partition("://")[0]

    @property
    def shown(self) -> str:
        """The URL as it may be logged or stored."""
        return without_secrets(self.url)

    @property
    def name(self) -> str:
        return self.split_query()[0].rpartition("/")[2]

    def split_query(self) -> tuple[str, str]:
        path, mark, query = self.url.partition("?") if self.scheme in ("http", "https") else (self.url, "", "")
        return path, mark + query

    def child(self, name: str) -> "Location":
        path, query = self.split_query()
        return self._replace(url=f"{path.rstrip('/')}/{name}{query}")

    def parent(self) -> "Location | None":
        path, query = self.split_query()
        if "/" not in path.partition("://")[2] and self.scheme:
            return None
        return self._replace(url=(path.rpartition("/")[0] or "/") + query)


def without_secrets(text: str) -> str:
    """Text with the user info and the query taken out of every URL in it."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def refuse_secrets(options: Mapping[str, Option]) -> None:
    for key, value in options.items():
        named = _SECRET.search(key.lower()) and not (key == "token" and value in _SIGN_IN_METHODS)
        if named or without_secrets(str(value)) != str(value):
            raise InputError(
                f"the storage option {key!r} holds a secret, which would reach logs and job records; "
                "give credentials through the client's environment, or name a profile"
            )
