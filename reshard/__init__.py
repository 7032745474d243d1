"""Convert model checkpoints between parallel layouts, formats and dtypes."""

import importlib
from typing import TYPE_CHECKING, Any

from reshard.errors import *  # noqa: F403
from reshard.version import __version__ as __version__

if TYPE_CHECKING:
    from reshard.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The API loads when it is first used, so that workers and `--help` start quickly."""
    if name.startswith("_") or name == "api":
        raise AttributeError(name)
    return getattr(importlib.import_module("reshard.api"), name)
