"""The Python API. Each keyword is the command line's flag of the same name; `--from` is `from_`."""

from reshard.api.checkpoints import *  # noqa: F403
from reshard.api.loading import *  # noqa: F403
from reshard.api.operations import *  # noqa: F403
from reshard.api.upcycling import *  # noqa: F403
from reshard.service.reports import *  # noqa: F403
