"""The keywords of `reshard.load`, which has no command of its own."""

from pydantic import Field

from reshard.options import Computing, Reading, Shaping


class Loading(Computing, Shaping, Reading):
    """Everything that `load` takes."""

    rank: int | None = Field(default=None, description="pp_rank * tp + tp_rank. Needed where there are several.")
