"""Convert model checkpoints between parallel layouts, formats and dtypes."""

import importlib
from typing import TYPE_CHECKING, Any

from reshard.errors import DoesNotFitError as DoesNotFitError
from reshard.errors import InputError as InputError
from reshard.errors import OccupiedError as OccupiedError
from reshard.errors import ReshardError as ReshardError
from reshard.errors import RunError as RunError
from reshard.errors import SourceChangedError as SourceChangedError
from reshard.errors import StaleError as StaleError
from reshard.errors import StorageError as StorageError
from reshard.errors import StoreUnavailableError as StoreUnavailableError
from reshard.errors import ValuesError as ValuesError
from reshard.errors import WorkersLostError as WorkersLostError
from reshard.version import __version__ as __version__

if TYPE_CHECKING:
    from reshard.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """The API loads when it is first used, so that workers and `--help` start quickly."""
        if name == "__all__":
            return __dir__()
        if name.startswith("_") or name == "api" or name not in __dir__():
            raise AttributeError(f"module 'reshard' has no attribute {name!r}")
        return getattr(importlib.import_module("reshard.api"), name)

    def __dir__() -> list[str]:
        exceptions = [name for name in globals() if name.endswith("Error")]
        return [*importlib.import_module("reshard.api").__all__, *exceptions, "__version__"]
